"""Checking a request's chunks against their digests, while they arrive where that is possible."""

from itertools import repeat

import numpy as np
from xxhash import xxh3_64_intdigest

from rfork.payload.payload import Payload
from rfork.payload.regions import Integers
from rfork.payload.segment import HOST
from rfork.util.memory import host_views


class Verification:
    """Of some chunks of a payload. Host bytes digest several times as fast while they are in the CPU's cache."""

    def __init__(self, payload: Payload, ids: Integers) -> None:
        self._payload, self._ids = payload, ids
        self._digests: list[int | None] = [None] * len(ids)
        self._views: list[memoryview] = []
        if payload.digests_by_address(ids):
            addresses, lengths = payload.locations[0][ids], payload.manifest.chunks.length[ids]
            self._views = host_views(zip(addresses.tolist(), lengths.tolist(), repeat(HOST)))

    def on_filled(self, part: slice) -> None:
        """These of the chunks have their bytes. If they are written again, this must be called again."""
        if self._views:
            self._digests[part] = map(xxh3_64_intdigest, self._views[part])

    def wrong(self) -> Integers:
        """Once all have their bytes: those that do not match. On a device, that costs one wait."""
        if None in self._digests:
            return self._payload.wrong_among(self._ids)
        expected = self._payload.manifest.digests.values[self._ids]
        wrong: Integers = self._ids[np.array(self._digests, np.uint64) != expected]
        return wrong
