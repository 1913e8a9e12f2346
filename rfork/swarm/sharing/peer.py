"""Another process that a shared reading takes chunks from: a fellow reader, or a seed that has them all."""

import math
import time

import numpy as np

from rfork.errors import ForkError, Reason
from rfork.payload import Integers
from rfork.payload.chunks import Mask
from rfork.protocol.messages import Event, Position
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.sharing.turns import ReaderState
from rfork.swarm.sharing.window import Window

_REQUEST_SECONDS = 0.05
_MOST_REQUEST_BYTES = 64 << 20


def packed(needs: Mask) -> str:
    """A bit for each chunk, as an event holds them."""
    return np.packbits(needs).tobytes().hex()


class Peer:
    """What a peer has told us, and how long it has kept us waiting."""

    def __init__(self, source: SeedConnection, name: str, host: str, window: Window) -> None:
        self.source, self.name, self.host = source, name, host
        self.is_seed = source.complete
        self.heard = False
        self.position: Position | None = None
        """Only a fellow reader has one."""
        self.fellows: set[str] = set()
        """Those that it takes turns with."""
        self.rate: float | None = None
        """Bytes a second of one request."""
        self.awaited_since: float | None = None
        """Since when it has shown no progress, though we wait for it."""
        self.delay = 0.0
        """Seconds that we have spent on nothing but waiting for it."""
        self.stalled = self.too_slow = False
        self._window = window
        self._needs, self._had, self._lost, self._claims, self._refused = np.zeros(
            (5, len(window.needs)), bool
        )
        self._offsets = self._common = np.zeros(1, np.int64)

    @property
    def counts(self) -> bool:
        """Whether turns are left to it, and chunks kept for it."""
        return self.position is not None and not (self.stalled or self.too_slow)

    @property
    def is_done(self) -> bool:
        """Whether it needs nothing more, and stays only for the others."""
        return self.position is not None and self.position.chunk == len(self._needs)

    @property
    def claimed_bytes(self) -> int:
        """What it is fetching from the origin, or from another host."""
        return int(self._window.manifest.chunks.length[self._claims].sum())

    @property
    def request_bytes(self) -> int:
        """How much to ask of it at once."""
        # The first chunks may come in a burst, above the rate that it allows.
        rate = min(self.rate or 0, self.source.pacer.rate or math.inf)
        by_rate = min(int(rate * _REQUEST_SECONDS), _MOST_REQUEST_BYTES)
        return max(by_rate, self._window.manifest.chunk_size)

    def hear(self, event: Event) -> None:
        """Raises ForkError if the event does not fit the manifest."""
        count, position = len(self._needs), event.position
        listed = [*event.have, *(position.claims + position.refused if position else ())]
        if max(listed, default=-1) >= count or (position and position.chunk > count):
            raise ForkError(Reason.BAD_RESPONSE, "the peer names a chunk that its manifest lacks")
        if event.needs is not None:
            self._learn_needs(event.needs)
        if event.fellows is not None:
            self.fellows = set(event.fellows)
        self._had[event.have] = True
        if event.have or (position and self.position and position.chunk > self.position.chunk):
            self.awaited_since, self.stalled = None, False
        if position and not self.is_seed and len(self._offsets) > count:
            self.position = position
            for mask, ids in ((self._claims, position.claims), (self._refused, position.refused)):
                mask[:] = False
                mask[ids] = True
        self.heard = True

    def has(self, ids: Integers) -> Mask:
        """Which of these chunks can be asked of it now."""
        if self.is_seed:
            return self._window.manifest.digests.known[ids] & (self.source.placement is not None)
        kept_from = self.position.kept_from if self.position else len(self._had)
        has: Mask = self._had[ids] & ~self._lost[ids] & (ids >= kept_from)
        return has

    def lost(self, ids: Integers) -> None:
        """It overwrote these chunks before we had read them."""
        self._lost[ids] = True

    def forgive(self) -> None:
        """The time that we have waited for it was not its fault."""
        self.delay, self.stalled, self.too_slow = 0, False, False

    def standing(self, ids: Integers) -> ReaderState:
        """Its part in the turns for these chunks."""
        nothing = np.zeros(len(ids), bool)
        if not (self.counts and self.position):
            return ReaderState(self.name, self.host, self.has(ids), nothing, nothing, nothing)
        # Readers of one pack are within a window of each other.
        ahead = self._offsets[ids] - self._offsets[self.position.chunk]
        wants = self._needs[ids] & ~self._had[ids] & (ahead >= 0) & (ahead < 2 * self._window.span)
        reads = ~self._refused[ids] & self.position.reads
        return ReaderState(self.name, self.host, self.has(ids), self._claims[ids], wants, reads)

    def first_needed(self) -> int:
        """The next chunk that it needs of those that we do."""
        index = np.searchsorted(self._common, self.position.chunk if self.position else len(self._needs))
        return int(self._common[min(int(index), len(self._common) - 1)])

    def note_rate(self, nbytes: int, seconds: float) -> None:
        """A request has succeeded. The harmonic mean forgets a burst at once."""
        rate = nbytes / max(seconds, 1e-6)
        self.rate = 2 / (1 / (self.rate or rate) + 1 / rate)
        self.source.useful_at = time.monotonic()

    def _learn_needs(self, digits: str) -> None:
        count = len(self._needs)
        if len(digits) != 2 * -(-count // 8):
            raise ForkError(Reason.BAD_RESPONSE, "the peer's needs do not fit its manifest")
        self._needs = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), count=count).astype(bool)
        self._offsets = np.concatenate([[0], np.cumsum(self._window.manifest.chunks.length * self._needs)])
        self._common = np.append(np.flatnonzero(self._needs & self._window.needs), count)
