"""Chunks: the unit that is scheduled, verified and relayed. They are numbered across all storages."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from rfork.payload.regions import Integers, RegionExtractor

Mask = npt.NDArray[np.bool_]


def chunk_size_for(total_bytes: int) -> int:
    """Small enough to pass through a swarm quickly, large enough for Python to keep up with RDMA."""
    return 1 << min(max(total_bytes.bit_length() - 12, 20), 24)


class Chunks:
    def __init__(self, storage_sizes: Sequence[int], size: int) -> None:
        sizes = np.asarray(storage_sizes, np.int64)
        counts = -(-sizes // size)
        self.size = size
        self.first: Integers = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        """Each storage's first chunk, and one more entry for the end."""
        self.storage: Integers = np.repeat(np.arange(len(sizes)), counts)
        self.position: Integers = np.arange(len(self.storage)) - self.first[self.storage]
        """Each chunk's number within its storage."""
        self.length: Integers = np.minimum(sizes[self.storage] - self.position * size, size)

    def __len__(self) -> int:
        return len(self.storage)

    def addresses(self, storage_addresses: Sequence[int] | Integers) -> Integers:
        """Every chunk's address, given every storage's."""
        bases = np.asarray(storage_addresses, np.int64)[self.storage]
        return RegionExtractor(bases, self.size).extract(self.position).ptrs

    def of_storages(self, storages: Sequence[int]) -> Integers:
        return np.flatnonzero(np.isin(self.storage, storages))
