"""A run of bytes in host or device memory, and the digests that need nothing but its address."""

from collections.abc import Mapping
from typing import Protocol

from xxhash import xxh3_64_intdigest

from rfork.memory import host_view

HOST = -1


class Segment(Protocol):
    """Bytes that move as one piece. Holding a segment keeps its memory alive."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def device_index(self) -> int:
        """The CUDA device, or HOST."""


Segments = Mapping[int, Segment]
"""By their place in the manifest."""


def digest_on_host(segment: Segment, start: int, length: int) -> int:
    """The `xxh3` digest of a part of a segment in host memory."""
    return xxh3_64_intdigest(host_view(segment.address + start, length))
