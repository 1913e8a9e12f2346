"""The memory of one publication: a single anonymous mapping, so that it can be given back whole."""

import mmap
from collections.abc import Sequence
from itertools import accumulate

import torch

from rfork.errors import ForkError, Reason
from rfork.util.log import format_bytes
from rfork.util.memory import prefer_huge_pages
from rfork.weights.extent import ALIGNMENT, Extent, PackedExtent
from seed_server.seed.budget import Budget


class Arena:
    """Host memory that counts against the daemon's budget."""

    def __init__(self, budget: Budget, subject: str) -> None:
        self.nbytes = 0
        self._budget = budget
        self._subject = subject
        self._mapping: mmap.mmap | None = None

    def allocate(self, sizes: Sequence[int]) -> list[Extent]:
        """One extent for each size, in place of any earlier ones. Raises ForkError if there is no room."""
        self.release()
        self._budget.check(self._subject, sum(sizes))
        offsets = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        try:
            self._mapping = mmap.mmap(-1, max(offsets[-1], 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ForkError(
                Reason.OUT_OF_MEMORY,
                f"cannot allocate {format_bytes(offsets[-1])} for {self._subject} ({error.strerror}): "
                "give the seed more memory",
            ) from error
        self.nbytes = sum(sizes)
        self._budget.used += self.nbytes
        storage = torch.frombuffer(self._mapping, dtype=torch.uint8).untyped_storage()
        prefer_huge_pages([(storage.data_ptr(), storage.data_ptr() + offsets[-1])])
        return [PackedExtent(storage, offset, size) for offset, size in zip(offsets, sizes, strict=False)]

    def release(self) -> None:
        """The pages go now. The addresses stay valid for as long as anything still holds an extent."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        self._budget.used -= self.nbytes
        self._mapping, self.nbytes = None, 0
