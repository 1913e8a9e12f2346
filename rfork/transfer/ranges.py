"""Sets of address ranges, and the regions in which a transfer engine has registered them."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise

from rfork.transfer import cuda
from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType, TransferError
from rfork.util.memory import Span, merge_spans


class RangeSet:
    """`RangeSet` answers whether descriptors lie inside registered memory."""

    def __init__(self, spans: Mapping[MemoryType, Iterable[Span]]) -> None:
        self.spans = {kind: merge_spans(found) for kind, found in spans.items()}
        self._starts = {kind: [start for start, _ in found] for kind, found in self.spans.items()}

    @classmethod
    def of(cls, registered: Iterable[MemoryDescs]) -> "RangeSet":
        """Return the set of all the memory in `registered`."""
        spans: dict[MemoryType, list[Span]] = {}
        for descs in registered:
            spans.setdefault(descs.type, []).extend((addr, addr + size) for addr, size, _ in descs.descs)
        return cls(spans)

    def covers(self, descs: MemoryDescs) -> bool:
        """Return whether every descriptor lies wholly inside the set."""
        starts, spans = self._starts.get(descs.type, []), self.spans.get(descs.type, [])
        for address, length, _ in descs.descs:
            index = bisect_right(starts, address) - 1
            if length < 0 or (length and (index < 0 or address + length > spans[index][1])):
                return False
        return True

    def touches(self, kind: MemoryType, region: MemoryDesc) -> bool:
        """Return whether any byte of the region is in the set."""
        index = bisect_right(self._starts.get(kind, []), region.addr + region.len - 1)
        return bool(index) and self.spans[kind][index - 1][1] > region.addr

    def outside(self, descs: MemoryDescs) -> MemoryDescs:
        """Return the parts of `descs` that are not in the set."""
        if not (spans := self.spans.get(descs.type)):
            return descs
        starts, parts = self._starts[descs.type], []
        for address, length, device in descs.descs:
            end, index = address + length, max(bisect_right(starts, address) - 1, 0)
            while address < end:
                low, high = spans[index] if index < len(spans) else (end, end)
                if address < low:
                    parts.append(MemoryDesc(address, min(low, end) - address, device))
                address, index = max(address, high), index + 1
        return MemoryDescs(descs.type, parts)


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
