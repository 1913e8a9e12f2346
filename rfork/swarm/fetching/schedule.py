"""Which chunk to ask of which seed, and which relays to read from. This is pure: no clock, network or threads."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from xxhash import xxh3_64_intdigest

from rfork.payload import Chunks, Integers
from rfork.payload.chunks import Mask

_REQUEST_SECONDS = 0.05
_MAX_CHUNK_SIZES_A_REQUEST = 32
_MAX_CHUNKS_A_REQUEST = 1024
_OVERDUE_FACTOR = 4
_LEAST_OVERDUE_SECONDS = 1
_NOTHING: Integers = np.empty(0, np.int64)


@dataclass
class _Supplier:
    has: Mask | None
    """None once it has everything."""
    stripe: tuple[int, int] = (0, 1)
    rate: float | None = None
    """Bytes a second of one request."""
    max_rate: float = math.inf
    requests: int = 0
    recalled: bool = False
    """It gives way to the others until its requests have ended and their chunks have been shared out."""


class Schedule:
    """A schedule decides which chunk to ask of which seed.

    Each seed is asked for more as soon as it has delivered, so a slow one ends up with less.
    """

    def __init__(self, chunks: Chunks, lanes: int, random: np.random.Generator) -> None:
        """`lanes` requests run at a time, though every seed may always have one."""
        self._chunks = chunks
        self._lanes = lanes
        self._suppliers: dict[str, _Supplier] = {}
        self._unassigned: Mask = np.zeros(len(chunks), bool)
        self._relays_having = np.zeros(len(chunks), np.int32)
        self._shuffle = random.random(len(chunks))
        self._order = np.arange(len(chunks)) / max(len(chunks), 1)

    def want(self, ids: Integers) -> None:
        """Mark these chunks as ones to fetch."""
        self._unassigned[ids] = True

    def add(self, seed: str) -> None:
        """Add a seed that is not yet known to have any chunk, unless it has been added."""
        if seed not in self._suppliers:
            self._suppliers[seed] = _Supplier(np.zeros(len(self._chunks), bool))

    def drop(self, seed: str) -> None:
        """Ask no more of a seed."""
        if seed in self._suppliers:
            self.has_everything(seed)
            del self._suppliers[seed]

    def has(self, seed: str, ids: Sequence[int]) -> None:
        """Record that a relay has these chunks."""
        if (has := self._suppliers[seed].has) is not None:
            index = np.asarray(ids, np.int64)
            new = index[~has[index]]
            has[new] = True
            self._relays_having[new] += 1

    def has_everything(self, seed: str) -> None:
        """Record that a seed is complete."""
        supplier = self._suppliers[seed]
        if supplier.has is not None:
            self._relays_having -= supplier.has
            supplier.has = None

    def set_stripe(self, seed: str, place: int, readers: int) -> None:
        """Set this reader's place among those of a complete seed."""
        self._suppliers[seed].stripe = (place, max(readers, 1))

    def set_max_rate(self, seed: str, rate: float) -> None:
        """Set the rate that a seed allows this reader.

        Its first chunks may come in a burst, which says nothing of the rest.
        """
        self._suppliers[seed].max_rate = rate

    def assign(self) -> list[tuple[str, Integers]]:
        """Return the requests to start now. Relays go first, which spares the complete seeds."""
        requests = []
        ready = {seed: s for seed, s in self._suppliers.items() if not (s.recalled and s.requests)}
        eager = sorted(ready, key=lambda seed: (ready[seed].recalled, ready[seed].has is None))
        for supplier in ready.values():
            supplier.recalled = False
        while eager:
            taken = [(seed, ids) for seed in eager if len(ids := self._take(self._suppliers[seed]))]
            requests += taken
            eager = [seed for seed, _ in taken]
        return requests

    def recalls(self, seed: str, asked: Integers, seconds: float) -> bool:
        """Return whether to cancel a request that has run for so long, since an idle seed would be far quicker.

        Asking both at once would let the loser write over bytes that have been verified.
        """
        if seconds < _LEAST_OVERDUE_SECONDS:
            return False
        slowest = float(self._chunks.length[asked].sum()) / seconds
        if not any(
            not (other.requests or other.recalled)
            and (other.rate is None or other.rate > _OVERDUE_FACTOR * slowest)
            and (other.has is None or other.has[asked].all())
            for other in self._suppliers.values()
        ):
            return False
        if supplier := self._suppliers.get(seed):
            supplier.rate, supplier.recalled = min(supplier.rate or slowest, slowest), True
        return True

    def settle(self, seed: str, asked: Integers, failed: Integers, seconds: float) -> None:
        """Record that a request has ended, and that nothing more can land from it."""
        self._unassigned[failed] = True
        if (supplier := self._suppliers.get(seed)) is None:
            return
        supplier.requests -= 1
        if not len(failed):
            rate = float(self._chunks.length[asked].sum()) / max(seconds, 1e-6)
            # The harmonic mean forgets a burst at once, so a slow seed is not given long requests.
            supplier.rate = 2 / (1 / (supplier.rate or rate) + 1 / rate)

    def _take(self, supplier: _Supplier) -> Integers:
        if supplier.requests and not self._deserves_another_lane(supplier):
            return _NOTHING
        ids = np.flatnonzero(self._unassigned if supplier.has is None else self._unassigned & supplier.has)
        if not len(ids) or self._would_finish_last(supplier):
            return _NOTHING
        ids = self._best_first(ids, supplier)
        rate = min(supplier.rate or 0, supplier.max_rate)
        budget = min(max(rate * _REQUEST_SECONDS / self._chunks.size, 1), _MAX_CHUNK_SIZES_A_REQUEST)
        count = np.searchsorted(np.cumsum(self._chunks.length[ids]), budget * self._chunks.size, "right")
        ids = np.sort(ids[: max(count, 1)])
        self._unassigned[ids] = False
        supplier.requests += 1
        return ids

    def _deserves_another_lane(self, supplier: _Supplier) -> bool:
        if supplier.rate is None and supplier.max_rate < math.inf:
            # Its requests would share the limit: all would end late, and no faster seed would have their lanes.
            return False
        everyone = self._suppliers.values()
        fastest = max(other.rate or 0 for other in everyone)
        return sum(other.requests for other in everyone) < self._lanes and (supplier.rate or 0) >= fastest / 2

    def _would_finish_last(self, supplier: _Supplier) -> bool:
        """Whether much faster seeds would fetch all that is left before this one delivered a chunk."""
        if supplier.rate is None:
            return False
        faster = [
            s.rate
            for s in self._suppliers.values()
            if s.has is None and s.rate and s.rate > 3 * supplier.rate
        ]
        if not faster:
            return False
        left = float(self._chunks.length[self._unassigned].sum())
        return self._chunks.size / supplier.rate > left / sum(faster) + self._chunks.size / max(faster)

    def _best_first(self, ids: Integers, supplier: _Supplier) -> Integers:
        """Rarest first. A complete seed's readers each begin with a stripe of their own, so it repeats little."""
        if supplier.has is None and supplier.stripe == (0, 1) and not self._relays_having.any():
            return ids[:_MAX_CHUNKS_A_REQUEST]  # What the ranking below comes to for a lone reader.
        rank = self._shuffle[ids] + 1
        if supplier.has is None:
            place, readers = supplier.stripe
            order = self._order[ids]
            rank = np.where((order * readers).astype(np.int64) == place, order, rank)
        rank += 2 * self._relays_having[ids]
        if len(ids) > _MAX_CHUNKS_A_REQUEST:
            best = np.argpartition(rank, _MAX_CHUNKS_A_REQUEST)[:_MAX_CHUNKS_A_REQUEST]
            ids, rank = ids[best], rank[best]
        return ids[np.argsort(rank)]


RINGS = 4
"""More would share a link among more requests, so each chunk would take longer over every hop."""
MAX_MESH = 8
"""Up to this many replicas all read from each other."""


class Rings:
    """The rings decide which relays a replica reads from. Seeds and readers reach the same answer by themselves.

    In a swarm, every link must send as much as it receives. With relays picked at random, some would have twice
    the usual number of readers and others none. So replicas stand in a few rings, ordered by digests of their
    URLs, and each reads from the one before it. A replica that comes or goes changes only its neighbours' choice.
    """

    def __init__(self, relays: Collection[str]) -> None:
        self._rings = [sorted((_place(url, ring), url) for url in relays) for ring in range(RINGS)]

    def suppliers_of(self, reader: str) -> list[str]:
        """Return the relays that this reader reads from.

        They stay the same whichever other relays are known besides, as long as those are too many for a mesh.
        """
        if len(self._rings[0]) <= MAX_MESH:
            others = [url for _, url in self._rings[0] if url != reader]
            if len(others) < MAX_MESH:
                return others
        chosen = [reader]
        for number, ring in enumerate(self._rings):
            before = bisect_left(ring, (_place(reader, number), reader)) - 1
            while ring[before][1] in chosen:
                before -= 1
            chosen.append(ring[before][1])
        return chosen[1:]


@lru_cache(4096 * RINGS)
def _place(url: str, ring: int) -> int:
    return xxh3_64_intdigest(url.encode(), ring)
