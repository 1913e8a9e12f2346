"""Ports, environments and waits, for whatever starts a process."""

import functools
import itertools
import os
import random
import signal
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

PATIENCE = 60


@functools.cache
def _ports_in_turn():
    """A port may be bound a minute after it is chosen, so each of pytest's workers goes round a share of its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = range(20000, 32000, 8)[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
    return itertools.cycle(random.SystemRandom().sample(share, len(share)))


def free_port():
    """With the next ones, which a seed takes too. Below the range that outgoing connections draw from."""
    for first in itertools.islice(_ports_in_turn(), 100):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + 8):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no free ports")


def eventually(condition, seconds=10):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {seconds} s")
        time.sleep(0.02)
    return value


def clean_environment(extra=None):
    return {name: value for name, value in os.environ.items() if not name.startswith("RFORK_")} | (
        extra or {}
    )


def freeze(pid):
    """Returns once every thread has stopped: the signal alone leaves them running for a moment."""
    os.kill(pid, signal.SIGSTOP)

    def stopped(thread):
        try:
            return (thread / "stat").read_text().rpartition(") ")[2][0] in "TZX"
        except OSError:
            return True

    eventually(lambda: all(map(stopped, Path(f"/proc/{pid}/task").iterdir())), PATIENCE)
