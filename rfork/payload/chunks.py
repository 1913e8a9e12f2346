"""Chunks: the unit that is scheduled, verified and relayed. They are numbered across all storages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from rfork.errors import ForkError, Reason
from rfork.payload.regions import Integers, RegionExtractor

Mask = npt.NDArray[np.bool_]
Digests = npt.NDArray[np.uint64]

_Segment = TypeVar("_Segment")


def chunk_size_for(total_bytes: int) -> int:
    """Small enough to pass through a swarm quickly, large enough for Python to keep up with RDMA."""
    return 1 << min(max(total_bytes.bit_length() - 12, 20), 24)


class Chunks:
    """`Chunks` cuts segments of these sizes into chunks of `size`. A chunk never spans two."""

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
        """Return every chunk's address, given every storage's."""
        bases = np.asarray(storage_addresses, np.int64)[self.storage]
        return RegionExtractor(bases, self.size).extract(self.position).ptrs

    def of_storages(self, storages: Sequence[int]) -> Integers:
        """Return the ids of these storages' chunks."""
        return np.flatnonzero(np.isin(self.storage, storages))

    def pieces(
        self, segments: Mapping[int, _Segment] | Sequence[_Segment], ids: Integers
    ) -> Iterator[tuple[_Segment, int, int]]:
        """Return each chunk's segment, its start in that, and its length."""
        owners = [segments[storage] for storage in self.storage[ids].tolist()]
        return zip(owners, (self.position[ids] * self.size).tolist(), self.length[ids].tolist(), strict=True)


class DigestTable:
    """`DigestTable` holds the digest that each chunk must have, where that is `known`."""

    def __init__(self, count: int) -> None:
        self.values: Digests = np.zeros(count, np.uint64)
        self.known: Mask = np.zeros(count, bool)

    def learn(self, ids: Integers, digits: str) -> None:
        """Add the digests of these chunks.

        It raises ForkError if they contradict what is known, so two origins' bytes are never mixed.
        """
        if len(digits) != 16 * len(ids):
            raise ForkError(Reason.BAD_RESPONSE, "the seed does not give one digest for each chunk")
        values = np.frombuffer(bytes.fromhex(digits), ">u8")
        if (self.known[ids] & (self.values[ids] != values)).any():
            raise ForkError(Reason.DIGEST_MISMATCH, "the seed's digests contradict another seed's")
        self.values[ids] = values
        self.known[ids] = True


def as_hex(digests: Digests) -> str:
    """Sixteen digits each, as manifests and events hold them."""
    return digests.astype(">u8").tobytes().hex()
