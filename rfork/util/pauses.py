"""Noticing that this process has not been running: it was stopped, swapped out or moved to another machine."""

import math
import threading
import time

from rfork.util import threads

_MAX_EXCUSED = 16


class Pauses:
    """`Pauses` notices when this process has not been running.

    A timeout that passes during a pause is no fault of the peer's. Until `watch`, none is noticed.
    """

    def __init__(self) -> None:
        self._shortest = math.inf
        self._ticked_at = self._resumed_at = 0.0
        self._count = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def watch(self, shortest: float) -> None:
        """Notice those that last this many seconds, until `close`."""
        self._ticked_at, self._shortest = time.monotonic(), shortest
        threads.start("pauses", self._tick)

    @property
    def resumed_at(self) -> float:
        """Return when the last pause ended, on the monotonic clock. Only the first few count, so that waiting ends."""
        with self._lock:
            now = time.monotonic()
            if now - self._ticked_at > self._shortest and self._count < _MAX_EXCUSED:
                self._resumed_at, self._count = now, self._count + 1
            self._ticked_at = now
            return self._resumed_at

    def since(self, moment: float) -> bool:
        """Return whether one has ended after that moment."""
        return self.resumed_at > moment

    def close(self) -> None:
        """Stop watching."""
        self._shortest = math.inf
        self._closed.set()

    def _tick(self) -> None:
        pause = min(self._shortest / 4, 1)
        while not self._closed.wait(pause):
            _ = self.resumed_at
