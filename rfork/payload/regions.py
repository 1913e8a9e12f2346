"""Addresses of equal blocks in a paged pool: KV-cache blocks, or the chunks of storages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class RegionGroup:
    """`RegionGroup` holds the addresses of some blocks, and their common size."""

    ptrs: Integers
    bytes_per_region: int


@dataclass(frozen=True)
class RegionExtractor:
    """`RegionExtractor` maps block ids to `base + id * bytes_per_region`."""

    base: int | Integers
    """One pool's address, or one address for each id that `extract` is given."""
    bytes_per_region: int
    num_regions: int | None = None

    def __post_init__(self) -> None:
        if self.bytes_per_region <= 0:
            raise ValueError("bytes_per_region must be positive")

    def extract(self, block_ids: Sequence[int] | Integers) -> RegionGroup:
        """Return the blocks' addresses. It raises ValueError for one outside the pool."""
        ids = np.asarray(block_ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise ValueError(f"block ids must be integers, not {ids.dtype}")
        ids = ids.astype(np.int64)
        if ids.size and (ids.min() < 0 or (self.num_regions is not None and ids.max() >= self.num_regions)):
            raise ValueError(f"block ids {ids.min()} to {ids.max()} do not all lie in the pool")
        return RegionGroup(self.base + ids * self.bytes_per_region, self.bytes_per_region)
