"""Dividing time among activities that nest and overlap, so that the parts add up."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Each moment counts once: for the activity begun last, on any thread, or else for the background."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._background: str | None = None
        self._running: dict[object, str] = {}
        self._counted_until = time.monotonic()
        self._lock = threading.Lock()

    def switch(self, background: str) -> None:
        """From now on, time in which no activity runs counts for this one."""
        with self._lock:
            self._count()
            self._background = background

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Run an activity."""
        with self._lock:
            self._count()
            self._running[token := object()] = name
        try:
            yield
        finally:
            with self._lock:
                self._count()
                del self._running[token]

    def read(self) -> dict[str, float]:
        """The seconds of each activity so far, in the order in which they first ran."""
        with self._lock:
            self._count()
            return dict(self._seconds)

    def current(self) -> str | None:
        """The activity for which this moment counts."""
        with self._lock:
            return self._current()

    def _current(self) -> str | None:
        return next(reversed(self._running.values()), self._background)

    def _count(self) -> None:
        now = time.monotonic()
        if (name := self._current()) is not None:
            self._seconds[name] = self._seconds.get(name, 0) + now - self._counted_until
        self._counted_until = now
