"""Host memory for versions. A tensor that has not changed is shared between them, and all of it between ranks."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rfork.errors import ForkError, Reason
from rfork.weights.extent import ALIGNMENT, Extent, PackedExtent

_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE, with FALLOC_FL_KEEP_SIZE

_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Place(NamedTuple):
    """`Place` says where a block lies, for any process of this user on this host."""

    path: str
    offset: int
    nbytes: int


class Region:
    """`Region` is a file in memory that grows at its end.

    It counts against the container's memory, not against /dev/shm.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("rfork-version")
        self.owner = os.getpid()
        self._size = 0
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def reserve(self, nbytes: int) -> "Block":
        """Return a block that takes memory as it is filled."""
        offset = -(-self._size // ALIGNMENT) * ALIGNMENT
        self._size = offset + nbytes
        os.ftruncate(self.descriptor, self._size)
        return Block(self, Place(f"/proc/{self.owner}/fd/{self.descriptor}", offset, nbytes))

    def write(self, data: memoryview) -> "Block":
        """Return a block that holds these bytes."""
        block, done = self.reserve(len(data)), 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], block.place.offset + done)
        return block

    def empty(self) -> None:
        """Give all its pages back now. Its blocks then read as zeros."""
        _fallocate(self.descriptor, _PUNCH_HOLE, 0, self._size + mmap.PAGESIZE)


class Block:
    """`Block` is one tensor's bytes in a region. Its pages are given back once no version refers to it."""

    def __init__(self, region: Region, place: Place) -> None:
        self.place = place
        weakref.finalize(self, _give_back, region, place).atexit = False


@dataclass(slots=True)
class MappedBlock(PackedExtent):
    """`MappedBlock` is a block as a segment."""

    block: Block

    def let_go(self) -> None:
        """Stop keeping the block's pages. Its addresses stay mapped, and may read as zeros."""
        del self.block


def map_blocks(blocks: Sequence[Block]) -> list[MappedBlock]:
    """Map blocks so that they can be filled and offered. It raises ForkError."""
    files = _map((block.place for block in blocks), shared=True)
    return [MappedBlock(files[b.place.path], b.place.offset, b.place.nbytes, b) for b in blocks]


def map_privately(places: Sequence[Place]) -> list[Extent]:
    """Map blocks for `load_weights`, which may change what it is given.

    A write then reaches no one else. It raises ForkError.
    """
    files = _map(places, shared=False)
    return [Extent(files[place.path], place.offset, place.nbytes) for place in places]


def _map(places: Iterable[Place], *, shared: bool) -> dict[str, torch.UntypedStorage]:
    sizes: dict[str, int] = {}
    for path, offset, nbytes in places:
        sizes[path] = max(sizes.get(path, 0), offset + nbytes)
    try:
        return {
            path: torch.from_file(path, shared, size, dtype=torch.uint8, device="cpu").untyped_storage()
            for path, size in sizes.items()
        }
    except RuntimeError as error:
        raise ForkError(Reason.OUT_OF_MEMORY, f"cannot map a version's memory: {error}") from None


def _give_back(region: Region, place: Place) -> None:
    start = -(-place.offset // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (place.offset + place.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    # A forked child, such as a data loader, shares the file with its parent.
    if end > start and os.getpid() == region.owner:
        _fallocate(region.descriptor, _PUNCH_HOLE, start, end - start)
