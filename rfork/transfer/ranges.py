"""Sets of address ranges, and how to register many of them cheaply."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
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


def engine_regions(descs: MemoryDescs, limit: int = MAX_REGIONS) -> list[MemoryDesc]:
    """Disjoint, non-empty regions that cover `descs`, as an engine needs them.

    Beyond `limit` regions, the narrowest gaps are bridged. No region leaves its mapping or CUDA allocation.
    """
    groups: dict[tuple[int, int], list[Span]] = {}
    used = [desc for desc in descs.descs if desc.len]
    if descs.type is MemoryType.VRAM:
        for address, length, device in used:
            home = (device, cuda.allocation_base(address, device))
            groups.setdefault(home, []).append((address, address + length))
    else:
        starts = [start for start, _ in writable_mappings()] if len(used) > limit else []
        for span in merge_spans((address, address + length) for address, length, _ in used):
            groups.setdefault((0, bisect_right(starts, span[0])), []).append(span)
    groups = {home: merge_spans(spans) for home, spans in groups.items()}

    gaps = sorted((b[0] - a[1], a[1], home) for home, spans in groups.items() for a, b in pairwise(spans))
    excess = sum(map(len, groups.values())) - limit
    for width, start, home in gaps[: max(excess, 0)]:
        groups[home].append((start, start + width))
    return [
        MemoryDesc(start, end - start, device)
        for (device, _), spans in groups.items()
        for start, end in merge_spans(spans)
    ]
