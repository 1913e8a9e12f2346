"""Between a device and a socket, through two pinned buffers: one is copied while the other is on the wire.

A thread needs the GIL once for each buffer. Beside a busy Python thread that takes 5 ms, so buffers are large.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

from rfork.errors import Reason
from rfork.transfer import cuda
from rfork.transfer.types import MemoryDesc, TransferError
from rfork.util.memory import host_view

# The small ones serve small requests, and everybody while slow or frozen peers hold the large ones.
_BUFFER_SIZES = [32 << 20] * 4 + [8 << 20] * 12 + [512 << 10] * 64

_by_size = attrgetter("size")


@dataclass(eq=False)
class _Buffer:
    address: int
    size: int
    copied: cuda.CudaEvent
    used: int = 0

    @property
    def view(self) -> memoryview:
        return host_view(self.address, self.used)


class _Pool:
    """One device's pinned buffers, which all of this process's transfers share."""

    def __init__(self, device: int) -> None:
        self.downloads = cuda.CopyStream(device, to_device=False)
        self.uploads = cuda.CopyStream(device, to_device=True)
        starts = itertools.accumulate(_BUFFER_SIZES, initial=cuda.allocate_pinned(sum(_BUFFER_SIZES), device))
        self._free = [
            _Buffer(start, size, cuda.CudaEvent(device))
            for start, size in zip(starts, _BUFFER_SIZES, strict=False)
        ]
        self._returned = threading.Condition()

    @property
    def is_short(self) -> bool:
        """Whether so many transfers run that each must make do with one buffer."""
        return len(self._free) < len(_BUFFER_SIZES) / 2

    def borrow(self, nbytes: int, timeout: float) -> _Buffer:
        """The smallest free buffer that holds `nbytes`, else the largest."""
        with self._returned:
            if not self._returned.wait_for(lambda: self._free, timeout):
                raise TransferError(f"no pinned buffer came free within {timeout:g} s", Reason.STALLED)
            fitting = [buffer for buffer in self._free if buffer.size >= nbytes]
            buffer = min(fitting, key=_by_size) if fitting else max(self._free, key=_by_size)
            self._free.remove(buffer)
            return buffer

    def give_back(self, buffer: _Buffer) -> None:
        """Once the device has finished with it."""
        try:
            buffer.copied.wait()
        finally:
            with self._returned:
                self._free.append(buffer)
                self._returned.notify()


class _DoubleBuffer:
    """Takes ranges of one device through the pool. Once it has exited, no copy of them is under way."""

    def __init__(self, pool: _Pool, ranges: Iterable[MemoryDesc], timeout: float) -> None:
        self.pool = pool
        self.held: deque[_Buffer] = deque()
        self._ranges = deque((address, length) for address, length, _ in ranges)
        self.bytes_left = sum(length for _, length in self._ranges)
        self._timeout = timeout

    @property
    def may_borrow(self) -> bool:
        return not self.held or (len(self.held) < 2 and not self.pool.is_short)

    def borrow(self, most: int = sys.maxsize) -> tuple[_Buffer, list[tuple[int, int, int]]]:
        """A buffer for the next bytes, and each piece's device address, pinned address and length."""
        wanted = min(most, self.bytes_left)
        self.held.append(buffer := self.pool.borrow(wanted, self._timeout))
        buffer.used = min(wanted, buffer.size)
        self.bytes_left -= buffer.used
        pieces, offset = [], 0
        while offset < buffer.used:
            address, length = self._ranges.popleft()
            if (count := min(length, buffer.used - offset)) < length:
                self._ranges.appendleft((address + count, length - count))
            pieces.append((address, buffer.address + offset, count))
            offset += count
        return buffer, pieces

    def give_back_oldest(self) -> None:
        self.pool.give_back(self.held.popleft())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as each:
            for buffer in self.held:
                each.callback(self.pool.give_back, buffer)


_pools: dict[int, _Pool] = {}
_pools_lock = threading.Lock()


def prepare(device: int) -> None:
    """Allocate the device's pinned buffers, unless it has them."""
    with _pools_lock:
        if device not in _pools:
            _pools[device] = _Pool(device)


def download(
    descs: Iterable[MemoryDesc], send: Callable[[memoryview], None], timeout: float, most: int
) -> None:
    """Pass the bytes of device memory to `send`, in order, and at `most` so many at a time."""
    for buffers in _for_each_device(descs, timeout):
        with buffers:
            while buffers.bytes_left or buffers.held:
                while buffers.bytes_left and buffers.may_borrow:
                    buffer, pieces = buffers.borrow(most)
                    copies = ((pinned, address, length) for address, pinned, length in pieces)
                    buffers.pool.downloads.enqueue(copies, buffer.copied)
                buffers.held[0].copied.wait()
                send(buffers.held[0].view)
                buffers.give_back_oldest()


def upload(descs: Iterable[MemoryDesc], receive: Callable[[memoryview], None], timeout: float) -> None:
    """Fill device memory, in order, with the bytes that `receive` puts into each view that it is given."""
    for buffers in _for_each_device(descs, timeout):
        with buffers:
            while buffers.bytes_left:
                while not buffers.may_borrow:
                    buffers.give_back_oldest()
                buffer, pieces = buffers.borrow()
                receive(buffer.view)
                buffers.pool.uploads.enqueue(pieces, buffer.copied)


def _for_each_device(descs: Iterable[MemoryDesc], timeout: float) -> Iterator[_DoubleBuffer]:
    for device, ranges in itertools.groupby((d for d in descs if d.len), attrgetter("device_id")):
        if device not in _pools:
            raise TransferError(f"no memory is registered on CUDA device {device}")
        yield _DoubleBuffer(_pools[device], ranges, timeout)
