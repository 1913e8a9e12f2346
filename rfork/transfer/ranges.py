"""Sets of address ranges, and the regions in which a transfer engine has registered them."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import numpy.typing as npt

from rfork.transfer import cuda
from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType, Rows, TransferError
from rfork.util.memory import Span, merge_spans

_NO_BOUNDS: Rows = np.empty((2, 0), np.int64)


class RangeSet:
    """`RangeSet` answers whether descriptors lie inside registered memory."""

    def __init__(self, spans: Mapping[MemoryType, Sequence[Span] | Rows]) -> None:
        self._bounds = {kind: _merged(found) for kind, found in spans.items() if len(found)}

    @classmethod
    def of(cls, registered: Iterable[MemoryDescs]) -> "RangeSet":
        """Return the set of all the memory in `registered`."""
        rows: dict[MemoryType, list[Rows]] = {}
        for descs in registered:
            rows.setdefault(descs.type, []).append(descs.rows[:, :2])
        return cls({kind: np.concatenate(found).cumsum(axis=1) for kind, found in rows.items()})

    @cached_property
    def spans(self) -> dict[MemoryType, list[Span]]:
        """Return the set as sorted spans that do not touch."""
        return {kind: list(zip(*bounds.tolist(), strict=True)) for kind, bounds in self._bounds.items()}

    def holds(self, kind: MemoryType, addresses: Rows, lengths: Rows) -> npt.NDArray[np.bool_]:
        """Return which of these ranges lie wholly inside the set."""
        starts, ends = self._bounds.get(kind, _NO_BOUNDS)
        is_empty: npt.NDArray[np.bool_] = lengths == 0
        if not len(starts):
            return is_empty
        index = starts.searchsorted(addresses, "right") - 1
        # A peer may send any numbers, and this difference cannot overflow where `index` counts.
        is_inside: npt.NDArray[np.bool_] = (index >= 0) & (lengths > 0) & (lengths <= ends[index] - addresses)
        return is_empty | is_inside

    def covers(self, descs: MemoryDescs) -> bool:
        """Return whether every descriptor lies wholly inside the set."""
        return bool(self.holds(descs.type, descs.rows[:, 0], descs.rows[:, 1]).all())

    def touches(self, kind: MemoryType, region: MemoryDesc) -> bool:
        """Return whether any byte of the region is in the set."""
        starts, ends = self._bounds.get(kind, _NO_BOUNDS)
        index = starts.searchsorted(region.addr + region.len - 1, "right")
        return bool(index and ends[index - 1] > region.addr)

    def outside(self, descs: MemoryDescs) -> MemoryDescs:
        """Return the parts of `descs` that are not in the set."""
        if not (spans := self.spans.get(descs.type)):
            return descs
        starts, parts = [start for start, _ in spans], []
        for address, length, device in descs.descs:
            end, index = address + length, max(bisect_right(starts, address) - 1, 0)
            while address < end:
                low, high = spans[index] if index < len(spans) else (end, end)
                if address < low:
                    parts.append(MemoryDesc(address, min(low, end) - address, device))
                address, index = max(address, high), index + 1
        return MemoryDescs(descs.type, parts)


def _merged(spans: Sequence[Span] | Rows) -> Rows:
    """Return the starts and the ends of the spans, in order, without the empty ones, and joined where they touch."""
    if not isinstance(spans, np.ndarray):
        spans = np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(spans)).reshape(-1, 2)
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return _NO_BOUNDS
    starts, ends = np.sort(spans.T)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.stack([starts[np.append(0, gaps + 1)], ends[np.append(gaps, -1)]])


def engine_regions(descs: MemoryDescs) -> list[MemoryDesc]:
    """Disjoint, non-empty regions that hold the bytes of `descs` and no others, as an engine needs them."""
    if descs.type is MemoryType.VRAM:
        return _cut_at_allocations(descs)
    spans = merge_spans((address, address + length) for address, length, _ in descs.descs)
    return [MemoryDesc(start, end - start) for start, end in spans]


def _cut_at_allocations(descs: MemoryDescs) -> list[MemoryDesc]:
    """Mooncake exports a DMA-BUF for one of the driver's allocations at a time, so no region spans two.

    They are the segments of torch's allocator, or with `expandable_segments` each piece that it has mapped.
    """
    regions: list[MemoryDesc] = []
    for device in sorted({desc.device_id for desc in descs.descs if desc.len}):
        with cuda.on_device(device):
            for start, end in merge_spans((at, at + size) for at, size, on in descs.descs if on == device):
                while start < end:
                    length = min(sum(cuda.allocation_at(start)), end) - start
                    regions.append(MemoryDesc(start, length, device))
                    start += length
    return regions


class StaleRegion(TransferError):
    """This error means that memory lies in a region which was registered for other memory, so the transfer engine may
    hold its earlier pages.
    """


class Regions:
    """`Regions` holds regions of one type of memory. An engine wants each range of a transfer inside one."""

    def __init__(self, regions: Iterable[MemoryDesc] = ()) -> None:
        self.all = sorted(regions)
        self.largest = max(self.all, key=lambda region: region.len, default=MemoryDesc(0, 0))
        self._starts = [region.addr for region in self.all]

    def overlap(self) -> bool:
        """Return whether any two do."""
        return any(low.addr + low.len > high.addr for low, high in pairwise(self.all))

    def seams(self) -> list[int]:
        """Return the addresses at which one region ends and the next begins."""
        return [high.addr for low, high in pairwise(self.all) if low.addr + low.len == high.addr]

    def locate(self, address: int) -> tuple[int, int]:
        """Return the bytes from `address` to the end of its region, and the region's device."""
        if index := bisect_right(self._starts, address):
            start, length, device = self.all[index - 1]
            if address < start + length:
                return start + length - address, device
        raise TransferError("a range is not registered")


class RegionTable:
    """`RegionTable` holds one engine's regions. `in_use` is the memory of the registrations that stand."""

    def __init__(self) -> None:
        self._regions: dict[MemoryType, Regions] = {}

    def __getitem__(self, kind: MemoryType) -> Regions:
        return self._regions.get(kind) or Regions()

    def __len__(self) -> int:
        return sum(len(regions.all) for regions in self._regions.values())

    def missing(self, descs: MemoryDescs, in_use: RangeSet) -> list[MemoryDesc]:
        """Return the regions to add for `descs`. It raises StaleRegion."""
        present = self[descs.type].all
        # While any of a device's allocation is in use, all of it keeps its pages.
        is_on_device = descs.type is MemoryType.VRAM
        current = RangeSet.of([MemoryDescs(descs.type, present)]) if is_on_device else in_use
        regions = engine_regions(current.outside(descs))
        if Regions([*present, *regions]).overlap():
            raise StaleRegion("the memory overlaps a region that was registered for other memory")
        return regions

    def unused(self, kind: MemoryType, in_use: RangeSet) -> list[MemoryDesc]:
        """Return the regions that no registration needs."""
        return [region for region in self[kind].all if not in_use.touches(kind, region)]

    def exceeds(self, in_use: RangeSet) -> bool:
        """Return whether a region has bytes that no registration needs."""
        return not all(in_use.covers(MemoryDescs(kind, found.all)) for kind, found in self._regions.items())

    def add(self, kind: MemoryType, regions: Iterable[MemoryDesc]) -> None:
        """Record that the transfer engine has registered these regions."""
        self._regions[kind] = Regions([*self[kind].all, *regions])

    def remove(self, kind: MemoryType, regions: Iterable[MemoryDesc]) -> None:
        """Record that the transfer engine has deregistered these regions."""
        self._regions[kind] = Regions(set(self[kind].all).difference(regions))
