"""Sets of address ranges, and how to register many of them cheaply."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from rfork.memory import Span, merge_spans, writable_mappings
from rfork.transfer import cuda
from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType

# Mooncake's registration is quadratic, and every region travels in an engine's handshake.
MAX_REGIONS = 1024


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


def engine_regions(
    descs: MemoryDescs, limit: int = MAX_REGIONS, around: Sequence[MemoryDesc] = ()
) -> list[MemoryDesc]:
    """Disjoint, non-empty regions that cover `descs`, as an engine needs them.

    On a device they are whole allocations. On the host, beyond `limit` regions, the narrowest gaps are bridged,
    but none that leaves a mapping or holds one of the regions `around`.
    """
    if descs.type is MemoryType.VRAM:
        return _allocations(descs)
    spans = merge_spans((address, address + length) for address, length, _ in descs.descs)
    if (excess := len(spans) - limit) > 0:
        walls = sorted([*(start for start, _ in writable_mappings()), *(region.addr for region in around)])
        gaps = sorted(
            (high[0] - low[1], low[1])
            for low, high in pairwise(spans)
            if bisect_right(walls, low[0]) == bisect_right(walls, high[0])
        )
        spans = merge_spans([*spans, *((start, start + width) for width, start in gaps[:excess])])
    return [MemoryDesc(start, end - start) for start, end in spans]


def _allocations(descs: MemoryDescs) -> list[MemoryDesc]:
    """The segments of torch's allocator, or with `expandable_segments` each piece that it has mapped.

    Mooncake exports a DMA-BUF for one such piece at a time, so neighbours are never joined.
    """
    regions: list[MemoryDesc] = []
    for device in sorted({desc.device_id for desc in descs.descs if desc.len}):
        covered = 0
        with cuda.on_device(device):
            for start, end in merge_spans((at, at + size) for at, size, on in descs.descs if on == device):
                while covered < end:
                    base, size = cuda.allocation_at(max(start, covered))
                    regions.append(MemoryDesc(base, size, device))
                    covered = base + size
    return regions
