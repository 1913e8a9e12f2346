"""Weights that have lost their bytes and kept their memory, and which of a seed's segments would fill them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rfork.errors import ForkError, Reason
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.manifest import TensorManifest

Bytes = tuple[str, int, int, str]
"""Stands for the bytes of a segment: the algorithm, the chunk size, the length and the digests."""


def bytes_of(manifest: TensorManifest) -> Iterator[Bytes]:
    """Yield what stands for each of a manifest's segments, whatever its tensors are called."""
    return ((manifest.algorithm, manifest.chunk_size, s.nbytes, s.digests) for s in manifest.storages)


class Refill:
    """A refill matches live memory with a seed's segments by their digests, so only the same bytes can enter it."""

    def __init__(
        self, ours: TensorManifest, empty: Mapping[int, Extent], held: Mapping[Bytes, Extent]
    ) -> None:
        """Describe what is to be filled.

        Args:
            ours: Has the digests that the memory must end up with.
            empty: That memory, by its place in `ours`.
            held: Memory that is right already. With it, a replica can relay all of a seed's segments.
        """
        self._ours, self._held = ours, held
        self._empty: dict[Bytes, list[tuple[int, Extent]]] = defaultdict(list)
        for index, key in enumerate(bytes_of(ours)):
            if index in empty:
                self._empty[key].append((index, empty[index]))
        self._left_over: list[tuple[Extent, Extent]] = []

    def place(self, theirs: TensorManifest) -> dict[int, Extent]:
        """Return the memory for each of the seed's segments that has any here. Raise ForkError if it lacks one."""
        placed: dict[int, Extent] = {}
        taken: dict[Bytes, int] = defaultdict(int)
        for index, key in enumerate(bytes_of(theirs)):
            if equals := self._empty.get(key):
                placed[index] = equals[taken[key] % len(equals)][1]
                taken[key] += 1
            elif key in self._held:
                placed[index] = self._held[key]
        left_over = []
        for key, equals in self._empty.items():
            if not taken[key]:
                detail = f"it does not offer the bytes that {self._ours.name_of(equals[0][0])} had here"
                raise ForkError(Reason.TENSOR_MISMATCH, detail)
            left_over += [(extent, equals[0][1]) for _, extent in equals[taken[key] :]]
        self._left_over = left_over
        return placed

    def held_among(self, theirs: TensorManifest) -> list[int]:
        """Return the places of the seed's segments that need not be fetched."""
        return [i for i, key in enumerate(bytes_of(theirs)) if key in self._held and key not in self._empty]

    def finish(self) -> None:
        """Fill the tensors that the seed holds once and this model more often, such as an untied head."""
        for extent, equal in self._left_over:
            extent.as_bytes().copy_(equal.as_bytes())
        finish_device_work(extent for extent, _ in self._left_over)
