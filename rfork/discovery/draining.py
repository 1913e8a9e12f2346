"""Withdrawing an instance's seeds from its front end. On SIGTERM, vLLM gives the workers no time to do it."""

from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from rfork.discovery.local import drain_seeds, local_records
from rfork.errors import ForkError
from rfork.net.security import Security
from rfork.util.log import logger


def drain_workers(engines: Iterable[BaseProcess], security: Security, seconds: float) -> None:
    """`engines` are processes. A worker is known by the seed's file that it holds open."""
    held = set()
    for engine in engines:
        with suppress(psutil.Error):
            if engine.is_alive():
                root = psutil.Process(engine.pid)
                held |= {Path(f.path) for p in (root, *root.children(recursive=True)) for f in p.open_files()}
    with suppress(ForkError):
        for record, answer in drain_seeds(local_records(among=held), security, seconds).items():
            logger.info("rfork: %s: %s", record.url, answer if isinstance(answer, ForkError) else "withdrawn")
