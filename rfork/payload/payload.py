"""A payload: a manifest with the memory that holds its bytes, the names that it is offered under, and its check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from rfork.payload.chunks import Digests
from rfork.payload.manifest import Manifest
from rfork.payload.regions import Integers
from rfork.payload.segment import HOST, Segment, Segments, digests_on_host, ranges_of
from rfork.protocol.identity import ContentNames
from rfork.protocol.messages import Position, Sharing
from rfork.util import threads
from rfork.util.memory import HostRanges, collector_paused, fault_in, is_resident, prefer_huge_pages


class OfferedNames:
    """`OfferedNames` holds the `names` of one load's weights, and the work that completes them."""

    def __init__(
        self, names: ContentNames | None = None, complete: Callable[[], ContentNames] | None = None
    ) -> None:
        self.names = (names or ContentNames()).model_copy(update={"hashing": complete is not None})
        self._complete = complete

    def complete_in_background(self, on_change: Callable[[], None]) -> None:
        """Work out the costly names on another thread. Only the first call starts the work."""
        complete, self._complete = self._complete, None
        if complete is not None:
            threads.start("names", self._run, complete, on_change)

    def _run(self, complete: Callable[[], ContentNames], on_change: Callable[[], None]) -> None:
        names = self.names
        try:
            names = names.joined(complete())
        finally:
            self.names = names.model_copy(update={"hashing": False})
            on_change()


_RESIDENCE_SAMPLES = 64


@dataclass
class Notice:
    """`Notice` holds what a reader in a shared reading tells its peers. It replaces the fields as it goes."""

    needs: str
    sharing: Sharing
    position: Position
    co_readers: list[str] = field(default_factory=list)


class Payload:
    """A payload is a manifest with the memory for its bytes: what a seed offers, and what a transfer or an origin
    fills.

    It may cover only some of the segments.
    """

    notice: Notice | None = None

    @collector_paused()
    def __init__(
        self,
        manifest: Manifest,
        segments: Segments | Sequence[Segment],
        names: OfferedNames | None = None,
        *,
        filled: bool = True,
        retained_bytes: int = 0,
    ) -> None:
        """`retained_bytes` is the host memory that is held only in order to offer it."""
        self.manifest = manifest
        self.segments = segments if isinstance(segments, Mapping) else dict(enumerate(segments))
        self.names = names or OfferedNames()
        self.retained_bytes = retained_bytes
        self.ranges = ranges_of(self.segments.values())
        """A row for each segment, with its address, its size and its device."""
        self.arrived: list[int] = []
        """The chunks that have been verified here, in order."""
        self.missing = np.zeros(len(manifest.chunks), bool)
        self._resident = False
        if not filled:
            self.missing[
                slice(None) if self.is_whole else manifest.chunks.of_storages(list(self.segments))
            ] = True
            on_host = self.ranges[self.ranges[:, 2] == HOST]
            starts, ends = on_host[:, 0], on_host[:, 0] + on_host[:, 1]
            samples = (starts + ends)[:: len(on_host) // _RESIDENCE_SAMPLES + 1] // 2
            self._resident = all(map(is_resident, samples.tolist()))
            if not self._resident:
                prefer_huge_pages(zip(starts.tolist(), ends.tolist(), strict=True))
            if self.is_on_device:
                manifest.wait_for_device(self.segments)

    @property
    def is_whole(self) -> bool:
        """Return whether it has memory for every segment of its manifest."""
        return len(self.segments) == len(self.manifest.storages)

    @property
    def is_on_device(self) -> bool:
        """Return whether any of its memory is a device's."""
        return bool((self.ranges[:, 2] != HOST).any())

    @cached_property
    def locations(self) -> tuple[Integers, Integers]:
        """Return each chunk's address, and its device."""
        bases, devices = np.zeros((2, len(self.manifest.storages)), np.int64)
        indexes = np.fromiter(self.segments, np.int64, len(self.segments))
        bases[indexes], devices[indexes] = self.ranges[:, 0], self.ranges[:, 2]
        return self.manifest.chunks.addresses(bases), devices[self.manifest.chunks.storage]

    def fault_in(self, ids: Integers) -> None:
        """Back those of the chunks that lie on the host with pages, unless samples have found them backed."""
        if self._resident:
            return
        addresses, devices = self.locations
        ids = ids[devices[ids] == HOST]
        ends = addresses[ids] + self.manifest.chunks.length[ids]
        fault_in(zip(addresses[ids].tolist(), ends.tolist(), strict=True))

    def digests_by_address(self, ids: Integers) -> bool:
        """Return whether these chunks' digests are the `xxh3` of host memory."""
        return self.manifest.algorithm == "xxh3" and bool((self.locations[1][ids] == HOST).all())

    def digests_of(self, ids: Integers) -> Digests:
        """Return the digests of these chunks, as they are now."""
        if self.digests_by_address(ids):
            return digests_on_host(self.locations[0][ids], self.manifest.chunks.length[ids])
        return self.manifest.take_digests(self.segments, ids)

    def wrong_among(self, ids: Integers) -> Integers:
        """Return those of the chunks whose bytes do not match their digests."""
        wrong: Integers = ids[self.digests_of(ids) != self.manifest.digests.values[ids]]
        return wrong

    def make_room(self, last: int) -> None:
        """Prepare for chunks up to this one to be written. Only a payload that reuses its memory needs to."""

    def on_verified(self, ids: Integers) -> None:
        """Take in, on any thread, that these chunks are verified and will soon be accepted."""

    def accept(self, ids: Integers) -> None:
        """Mark these chunks as verified, so that they may be relayed."""
        self.missing[ids] = False
        self.arrived.extend(ids.tolist())


class Verification:
    """A verification checks some chunks of a payload against their digests.

    Host bytes digest several times as fast while they are in the CPU's cache.
    """

    def __init__(self, payload: Payload, ids: Integers) -> None:
        self._payload, self._ids = payload, ids
        self._digests: list[int | None] = [None] * len(ids)
        self._on_host: HostRanges | None = None
        if payload.digests_by_address(ids):
            self._on_host = HostRanges(payload.locations[0][ids], payload.manifest.chunks.length[ids])

    def on_filled(self, part: slice) -> None:
        """Take in that these of the chunks have their bytes. If they are written again, this must be called again."""
        if self._on_host:
            self._digests[part] = map(xxh3_64_intdigest, self._on_host.views(part))

    def wrong(self) -> Integers:
        """Return the chunks that do not match, once all have their bytes. On a device, that costs one wait."""
        if None in self._digests:
            return self._payload.wrong_among(self._ids)
        expected = self._payload.manifest.digests.values[self._ids]
        wrong: Integers = self._ids[np.array(self._digests, np.uint64) != expected]
        return wrong
