"""A run of bytes in host or device memory, and the digests that need nothing but its address."""

import mmap
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from rfork.errors import ForkError, Reason
from rfork.payload.chunks import Digests
from rfork.payload.regions import Integers
from rfork.util.log import format_bytes
from rfork.util.memory import HostRanges, host_view, prefer_huge_pages

HOST = -1


class Segment(Protocol):
    """A segment is a run of bytes that move as one piece. Holding a segment keeps its memory alive."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def device_index(self) -> int:
        """Return the CUDA device, or HOST."""

    @property
    def padding(self) -> int:
        """Return the bytes after it that nothing else will ever use."""


Segments = Mapping[int, Segment]
"""By their place in the manifest."""


def ranges_of(segments: Collection[Segment]) -> Integers:
    """Return a row for each segment, with its address, its size and its device."""
    columns = (map(attrgetter(name), segments) for name in ("address", "nbytes", "device_index"))
    return np.stack([np.fromiter(column, np.int64, len(segments)) for column in columns], axis=1)


class HostBuffer:
    """`HostBuffer` is a segment of zeroed host memory, which takes pages only as it is filled."""

    device_index = HOST
    padding = 0

    def __init__(self, nbytes: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        except OSError as error:
            detail = f"cannot allocate {format_bytes(nbytes)} of host memory ({error.strerror})"
            raise ForkError(Reason.OUT_OF_MEMORY, detail) from error
        self.view = memoryview(self._mapping)
        self.nbytes = nbytes
        self.address: int = np.frombuffer(self.view, np.uint8).ctypes.data
        prefer_huge_pages([(self.address, self.address + nbytes)])

    def release(self) -> None:
        """Give the pages back now. The addresses stay valid, and read as zeros."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def digest_on_host(segment: Segment, start: int, length: int) -> int:
    """Return the `xxh3` digest of a part of a segment in host memory."""
    return xxh3_64_intdigest(host_view(segment.address + start, length))


def digests_on_host(addresses: Integers, lengths: Integers) -> Digests:
    """Return the `xxh3` digests of many ranges of host memory."""
    return np.fromiter(
        map(xxh3_64_intdigest, HostRanges(addresses, lengths).views()), np.uint64, len(lengths)
    )
