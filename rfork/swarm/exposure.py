"""Which of a payload's memory a transfer engine is given.

A peer can read and write all that an engine has registered, so that is never more than the segments themselves.
Each region has a price, so small segments that lie apart are left to `stream`, which sends many in one request.
"""

from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from rfork.payload import HOST, Integers, Segments
from rfork.payload.chunks import Mask
from rfork.payload.segment import ranges_of
from rfork.transfer.ranges import RangeSet
from rfork.transfer.types import MemoryType

LEAST_BYTES = 64 << 10
"""Of a region, and of a chunk that an engine reads. UCX cannot read 64 bytes or fewer into a GPU at all."""
MAX_REGIONS = 4096
"""Every region travels in Mooncake's handshake."""
_MORE_BYTES_A_REGION = 512
"""Mooncake's registration is quadratic, so each further region must be this much larger to be worth it."""

Range = tuple[int, int, int]
"""Address, length and device."""


def exposed_ranges(segments: Segments) -> dict[int, Range]:
    """Return the memory to register, by segment: that of the largest runs of segments which follow each other."""
    if not segments:
        return {}
    ranges = ranges_of(segments.values())
    ranges[:, 1] += np.fromiter(map(attrgetter("padding"), segments.values()), np.int64, len(segments))
    starts, lengths, devices = ranges.T
    order = np.lexsort((starts, devices))
    starts, ends, devices = starts[order], (starts + lengths)[order], devices[order]
    begins_a_run = np.append(True, (starts[1:] > ends[:-1]) | (devices[1:] != devices[:-1]))
    firsts = np.flatnonzero(begins_a_run)
    sizes = np.maximum.reduceat(ends, firsts) - starts[firsts]
    # Equal runs go by their segments' order, which a seed and its reader share.
    largest = np.lexsort((np.minimum.reduceat(order, firsts), -sizes))[:MAX_REGIONS]
    is_chosen = np.zeros(len(sizes), bool)
    is_chosen[largest] = sizes[largest] >= LEAST_BYTES + _MORE_BYTES_A_REGION * np.arange(len(largest))
    indexes, chosen = list(segments), np.sort(order[is_chosen[np.cumsum(begins_a_run) - 1]])
    return {indexes[n]: tuple(row) for n, row in zip(chosen.tolist(), ranges[chosen].tolist(), strict=True)}


def within(registered: RangeSet, locations: Iterable[Integers], lengths: Integers) -> Mask:
    """Return which chunks lie wholly in registered memory, given their addresses and devices."""
    addresses, devices = locations
    on_host, on_device = (
        registered.holds(kind, addresses, lengths) for kind in (MemoryType.DRAM, MemoryType.VRAM)
    )
    return np.where(devices == HOST, on_host, on_device)
