"""Keeping the operator told of a load while it lasts, whatever it is waiting for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rfork.errors import printable
from rfork.report.journal import Journal
from rfork.swarm.node import SwarmNode
from rfork.util import threads
from rfork.util.log import logger

FIRST_NEWS_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 30


@contextmanager
def log_progress(journal: Journal, node: SwarmNode) -> Iterator[None]:
    """Show the load in the node's status, and now and then in the log and at the planner.

    So a pod that is killed for being slow has still said where its time went.
    """
    if not journal.is_kept:
        yield
        return
    journal.on_change, ended = node.share_report, threading.Event()

    def tell() -> None:
        pause = FIRST_NEWS_SECONDS
        while not ended.wait(pause):
            so_far = journal.progress().summary()
            logger.info("rfork: %s rank %d is loading: %s", printable(journal.model), journal.rank, so_far)
            journal.share_unfinished()
            pause = min(1.5 * pause, _LONGEST_SILENCE_SECONDS)

    if node.seeder:
        node.seeder.begin_load(journal)
    threads.start("progress", tell)
    try:
        yield
    finally:
        ended.set()
        if node.seeder:
            node.seeder.loads.remove(journal)
