"""Memory of either type, filled with bytes that two processes can work out alike."""

import functools
import mmap

import numpy as np
import xxhash

from rfork.transfer.types import MemoryDescs, MemoryType

MIB = 1 << 20


@functools.cache
def _period(seed: int) -> np.ndarray:
    # No zeros, so an untouched byte shows. A prime length, so a misplaced block does.
    return np.random.default_rng(seed).integers(1, 256, 1_000_003, np.uint8)


def pattern(size: int, seed: int) -> np.ndarray:
    return np.resize(_period(seed), size)


def digest(data: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class Buffer:
    """Zeros, or the pattern of `seed`. Host memory is a mapping of its own, so touching it once freed faults."""

    def __init__(self, kind: MemoryType, size: int, seed: int | None = None) -> None:
        self.kind, self.size = kind, size
        if kind is MemoryType.VRAM:
            import torch

            self._data = torch.zeros(size, dtype=torch.uint8, device="cuda:0")
            if seed is not None:
                self._data.copy_(torch.from_numpy(pattern(size, seed)))
            torch.cuda.synchronize()
            self.address = self._data.data_ptr()
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            self._data = np.frombuffer(mapping, np.uint8)
            if seed is not None:
                self._data[:] = pattern(size, seed)
            self.address = self._data.ctypes.data
        self.descs = MemoryDescs(kind, [(self.address, size, 0)])

    def read(self) -> np.ndarray:
        return self._data.cpu().numpy() if self.kind is MemoryType.VRAM else self._data

    def clear(self) -> None:
        self._data[:] = 0
        self.read()  # Waits for the device.
