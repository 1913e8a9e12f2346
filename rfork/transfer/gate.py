"""Lets many threads call into a native engine, and one destroy it once they have left."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rfork.transfer.types import TransferError

_HURRY_SECONDS = 0.05


class Gate:
    """`Gate` is a lock around a native engine: shared by its callers, and shut for good by whoever destroys it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._shut = False

    @contextmanager
    def passage(self) -> Iterator[None]:
        """Hold the gate open for one call. It raises TransferError once it is shut."""
        with self._changed:
            if self._shut:
                raise TransferError("the agent is closed")
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextmanager
    def shut(self, hurry: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Shut the gate for good. `hurry` is called again and again while a thread is still inside."""
        with self._changed:
            self._shut = True
            while not self._changed.wait_for(lambda: self._inside == 0, _HURRY_SECONDS):
                hurry()
            yield
