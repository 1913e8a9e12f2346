"""Sets of address ranges."""

from bisect import bisect_right
from collections.abc import Iterable

from rfork.transfer.types import MemoryDescs, MemoryType

Span = tuple[int, int]
"""Start and end."""


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, join those that touch or overlap, and drop the empty."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif end > start:
            merged.append((start, end))
    return merged


class RangeSet:
    """Answers whether descriptors lie inside registered memory."""

    def __init__(self, registered: Iterable[MemoryDescs] = ()) -> None:
        spans: dict[MemoryType, list[Span]] = {}
        for descs in registered:
            spans.setdefault(descs.type, []).extend((d.addr, d.addr + d.len) for d in descs.descs)
        self.spans = {kind: merge_spans(found) for kind, found in spans.items()}
        self._starts = {kind: [start for start, _ in found] for kind, found in self.spans.items()}

    def holds(self, kind: MemoryType, address: int, length: int) -> bool:
        if length <= 0:
            return length == 0
        index = bisect_right(self._starts.get(kind, ()), address) - 1
        return index >= 0 and address + length <= self.spans[kind][index][1]

    def covers(self, descs: MemoryDescs) -> bool:
        return all(self.holds(descs.type, d.addr, d.len) for d in descs.descs)
