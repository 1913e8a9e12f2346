"""Transfers with a NIXL peer over TCP, paced so that the peer survives this process's death.

UCX answers a TCP read from software. If a connection fails while answers are queued on it, UCX aborts or
segfaults the process that was answering. So a connection is asked for one segment at a time, which leaves
nothing queued, and several connections make up for the waiting.
"""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from rfork.transfer.nixl.engine import Batch, NixlEngine
from rfork.transfer.nixl.metadata import Metadata
from rfork.transfer.types import TransferError

_LANES = 4


@dataclass
class Ticket:
    """`Ticket` is one transfer's place in a peer's queue: how many of its batches are left."""

    left: int


class Lanes:
    """`Lanes` is one peer's queue.

    Whoever waits advances all of it, so a transfer that nobody waits for blocks no other.
    """

    def __init__(self, engine: NixlEngine, metadata: Metadata) -> None:
        self._engine = engine
        self._metadata = metadata
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Batch, Ticket]] = deque()
        self._busy: dict[str, tuple[int, Ticket]] = {}
        self._failure: str | None = None
        self._proven: set[str] = set()
        # Each load of the peer is a connection of its own.
        self.names = [engine.load(metadata)]

    def add(self, batches: Iterable[Batch]) -> Ticket:
        """Queue a transfer's batches. Each batch is one row, of at most a segment."""
        pieces = list(batches)
        ticket = Ticket(len(pieces))
        self._waiting.extend([(piece, ticket) for piece in pieces])
        return ticket

    def advance(self, ticket: Ticket) -> int:
        """Move the queue on, and give the ticket's batches left. It raises TransferError if they cannot finish."""
        with self._lock:
            try:
                if ticket.left and self._failure is None:
                    self._step()
            except TransferError as error:
                self._failure = error.detail
            if ticket.left and self._failure is not None:
                raise TransferError(self._failure)
            return ticket.left

    def _step(self) -> None:
        for name, (handle, ticket) in list(self._busy.items()):
            if self._engine.is_done(handle):
                del self._busy[name]
                self._finish(name, ticket)
        while self._waiting and (lane := self._free_lane()):
            batch, ticket = self._waiting.popleft()
            if (started := self._engine.start(batch, lane)) is None:
                self._finish(lane, ticket)
            else:
                self._busy[lane] = (started, ticket)

    def _finish(self, name: str, ticket: Ticket) -> None:
        self._proven.add(name)
        ticket.left -= 1

    def _free_lane(self) -> str | None:
        # One new connection at a time: UCX pairs them by order of arrival, and crossed ones are not safe.
        if len(self._busy) == len(self._proven) == len(self.names) < _LANES:
            self.names.append(self._engine.load(self._metadata))
        return next((name for name in self.names if name not in self._busy), None)

    def close(self) -> None:
        """Fail what is still queued, and unload the peer."""
        with self._lock:
            self._failure = "the transfer was cancelled"
            for name in self.names:
                self._engine.unload(name)
