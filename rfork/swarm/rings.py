"""Which relays a replica reads from. Pure, so that seeds and readers reach the same answer by themselves.

In a swarm every link must send as much as it receives. With relays picked at random, some would have twice the
usual number of readers and others none. So replicas stand in a few rings, ordered by digests of their URLs, and
each reads from the one before it. A replica that comes or goes changes only its neighbours' choice.
"""

from bisect import bisect_left
from collections.abc import Collection
from functools import lru_cache

from xxhash import xxh3_64_intdigest

RINGS = 4
"""More would share a link among more requests, so each chunk would take longer over every hop."""
MAX_MESH = 8
"""Up to this many replicas all read from each other."""


class Rings:
    """The relays that are known, in each ring's order."""

    def __init__(self, relays: Collection[str]) -> None:
        self._rings = [sorted((_place(url, ring), url) for url in relays) for ring in range(RINGS)]

    def suppliers_of(self, reader: str) -> list[str]:
        """The same, whichever other relays are known besides, as long as they are too many for a mesh."""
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
