"""The regions that an engine has registered. Registrations share them, so no byte is registered twice."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from rfork.transfer.ranges import RangeSet, engine_regions
from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType, TransferError


class StaleRegion(TransferError):
    """Memory lies in a region that was registered for other memory, so the engine may hold its earlier pages."""


class Regions:
    """Regions of one type of memory. An engine wants each range of a transfer inside one."""

    def __init__(self, regions: Iterable[MemoryDesc] = ()) -> None:
        self.all = sorted(regions)
        self.largest = max(self.all, key=lambda region: region.len, default=MemoryDesc(0, 0))
        self._starts = [region.addr for region in self.all]

    def overlap(self) -> bool:
        """Whether any two do."""
        return any(low.addr + low.len > high.addr for low, high in pairwise(self.all))

    def seams(self) -> list[int]:
        """The addresses at which one region ends and the next begins."""
        return [high.addr for low, high in pairwise(self.all) if low.addr + low.len == high.addr]

    def locate(self, address: int) -> tuple[int, int]:
        """The bytes from `address` to the end of its region, and the region's device."""
        if index := bisect_right(self._starts, address):
            start, length, device = self.all[index - 1]
            if address < start + length:
                return start + length - address, device
        raise TransferError("a range is not registered")


class RegionTable:
    """One engine's regions. `in_use` is the memory of the registrations that stand."""

    def __init__(self) -> None:
        self._regions: dict[MemoryType, Regions] = {}

    def __getitem__(self, kind: MemoryType) -> Regions:
        return self._regions.get(kind) or Regions()

    def __len__(self) -> int:
        return sum(len(regions.all) for regions in self._regions.values())

    def missing(self, descs: MemoryDescs, in_use: RangeSet) -> list[MemoryDesc]:
        """The regions to add for `descs`. Raises StaleRegion."""
        present = self[descs.type].all
        # While any of a device's allocation is in use, all of it keeps its pages.
        is_on_device = descs.type is MemoryType.VRAM
        current = RangeSet.of([MemoryDescs(descs.type, present)]) if is_on_device else in_use
        regions = engine_regions(current.outside(descs))
        if Regions([*present, *regions]).overlap():
            raise StaleRegion("the memory overlaps a region that was registered for other memory")
        return regions

    def unused(self, kind: MemoryType, in_use: RangeSet) -> list[MemoryDesc]:
        """The regions that no registration needs."""
        return [region for region in self[kind].all if not in_use.touches(kind, region)]

    def exceeds(self, in_use: RangeSet) -> bool:
        """Whether a region has bytes that no registration needs."""
        return not all(in_use.covers(MemoryDescs(kind, found.all)) for kind, found in self._regions.items())

    def add(self, kind: MemoryType, regions: Iterable[MemoryDesc]) -> None:
        """The engine has registered these."""
        self._regions[kind] = Regions([*self[kind].all, *regions])

    def remove(self, kind: MemoryType, regions: Iterable[MemoryDesc]) -> None:
        """The engine has deregistered these."""
        self._regions[kind] = Regions(set(self[kind].all).difference(regions))
