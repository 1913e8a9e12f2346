"""Who reads a publication now, and who queues."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rfork.swarm.fetching.schedule import Rings

MAX_READERS_AND_QUEUED = 1024


@dataclass
class Reader:
    """A replica that reads a publication, or queues for it."""

    id: str
    relay_url: str | None
    renewed_at: float | None = None
    """None while queued."""


class Readers:
    """First come, first served. A reader that stops renewing loses its place, so a frozen one blocks nobody."""

    def __init__(self, limit: int, on_change: Callable[[], None]) -> None:
        self.limit = limit
        self.admitted: list[Reader] = []
        self.queued: list[Reader] = []
        self.ever_admitted = False
        self.revision = 0
        self.changed_at = 0.0
        """When a reader last came or went."""
        self._rings = -1, Rings(())
        self._on_change = on_change
        self._changed = threading.Condition()

    def join(self, reader: Reader) -> None:
        """Queue a reader, and admit it if there is room."""
        with self._changed:
            self.queued = [*self.queued, reader]
            self._admit()
        self._on_change()

    def leave(self, reader: Reader) -> None:
        """Free a reader's place."""
        with self._changed:
            self.admitted = [other for other in self.admitted if other is not reader]
            self.queued = [other for other in self.queued if other is not reader]
            self._admit()
        self._on_change()

    def renew(self, reader_id: str) -> bool:
        """Extend a reader's lease. False if it has no place."""
        found = [reader for reader in self.admitted if reader.id == reader_id]
        for reader in found:
            reader.renewed_at = time.monotonic()
        return bool(found)

    def relays(self) -> set[str]:
        """The URLs of the readers that pass on what they have."""
        return {reader.relay_url for reader in self.admitted + self.queued if reader.relay_url}

    def rings(self) -> Rings:
        """Of those relays."""
        if self._rings[0] != (revision := self.revision):
            self._rings = revision, Rings(self.relays())
        return self._rings[1]

    def wait_until_gone(self, timeout: float) -> bool:
        """Whether all admitted readers left in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.admitted, timeout)

    def _admit(self) -> None:
        # The lists are replaced, never changed, so that other threads can read them without the lock.
        room = max(0, self.limit - len(self.admitted))
        for reader in self.queued[:room]:
            reader.renewed_at, self.ever_admitted = time.monotonic(), True
        self.admitted, self.queued = self.admitted + self.queued[:room], self.queued[room:]
        self.revision += 1
        self.changed_at = time.monotonic()
        self._changed.notify_all()
