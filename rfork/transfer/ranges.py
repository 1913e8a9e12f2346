"""Sets of address ranges, and the regions in which an engine registers them."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from rfork.transfer import cuda
from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType
from rfork.util.memory import Span, merge_spans


class RangeSet:
    """Answers whether descriptors lie inside registered memory."""

    def __init__(self, spans: Mapping[MemoryType, Iterable[Span]]) -> None:
        self.spans = {kind: merge_spans(found) for kind, found in spans.items()}
        self._starts = {kind: [start for start, _ in found] for kind, found in self.spans.items()}

    @classmethod
    def of(cls, registered: Iterable[MemoryDescs]) -> "RangeSet":
        """The set of all the memory in `registered`."""
        spans: dict[MemoryType, list[Span]] = {}
        for descs in registered:
            spans.setdefault(descs.type, []).extend((addr, addr + size) for addr, size, _ in descs.descs)
        return cls(spans)

    def covers(self, descs: MemoryDescs) -> bool:
        """Whether every descriptor lies wholly inside the set."""
        starts, spans = self._starts.get(descs.type, []), self.spans.get(descs.type, [])
        for address, length, _ in descs.descs:
            index = bisect_right(starts, address) - 1
            if length < 0 or (length and (index < 0 or address + length > spans[index][1])):
                return False
        return True

    def touches(self, kind: MemoryType, region: MemoryDesc) -> bool:
        """Whether any byte of the region is in the set."""
        index = bisect_right(self._starts.get(kind, []), region.addr + region.len - 1)
        return bool(index) and self.spans[kind][index - 1][1] > region.addr

    def outside(self, descs: MemoryDescs) -> MemoryDescs:
        """The parts of `descs` that are not in the set."""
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
