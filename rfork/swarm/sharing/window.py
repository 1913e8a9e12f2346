"""The memory of a shared reading: the stretch of a payload that one reader holds at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Digests, Integers, Manifest, OfferedNames, Payload, Segment
from rfork.payload.chunks import Mask, chunk_size_for
from rfork.protocol.identity import digest_of
from rfork.util.log import format_bytes
from rfork.util.memory import host_view

_LEAST_BYTES = 384 << 20
_MOST_BYTES = 1 << 30
_MOST_BLOCK_BYTES = 16 << 20


def window_bytes(total_bytes: int) -> int:
    """How much of a payload of this size a reader holds, at most."""
    return min(max(total_bytes // 16, _LEAST_BYTES), _MOST_BYTES)


def outline_of(manifest: Manifest) -> str:
    """Manifests that share it number their chunks alike."""
    sizes = [storage.nbytes for storage in manifest.storages]
    return digest_of([manifest.algorithm, manifest.chunk_size, sizes, list(manifest.arrays())])


@dataclass(frozen=True)
class _Ring:
    memory: npt.NDArray[np.uint8]
    device_index = HOST
    padding = 0

    @property
    def address(self) -> int:
        return int(self.memory.ctypes.data)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes


class Window(Payload):
    """The chunks that a reader `needs`, in a ring: each overwrites those that lie `span` bytes before it.

    The ring is registered once, however large the payload is. Its `ranges` are one for each chunk.
    """

    def __init__(
        self, manifest: Manifest, needs: Mask, names: OfferedNames, whole: Sequence[Segment] | None = None
    ) -> None:
        """With `whole`, the chunks land in these segments and stay there. Raises ForkError."""
        if manifest.algorithm != "xxh3" or manifest.chunk_size != chunk_size_for(manifest.nbytes):
            raise ForkError(Reason.BAD_MANIFEST, "the manifest is not cut into chunks as a checkpoint's is")
        chunks = manifest.chunks
        lengths = np.where(needs, chunks.length, 0)
        self.needs = needs
        self.keeps_everything = whole is not None
        self.span = window_bytes(manifest.nbytes)
        self.offsets: Integers = np.concatenate([[0], np.cumsum(lengths)])
        """Of each chunk among the needed ones, and of the end."""
        self.block_bytes = min(max(manifest.nbytes // 256, chunks.size), _MOST_BLOCK_BYTES)
        self.blocks: Integers = (np.cumsum(chunks.length) - chunks.length) // self.block_bytes
        """Each chunk's block. Readers take turns by blocks, which are the same for all."""
        self.kept_from = 0
        """Chunks before this one may have been overwritten."""
        self.on_verified: Callable[[Integers, Integers], None] = lambda _ids, _addresses: None
        """Called from any thread, while the chunks are still there."""
        self.on_close: Callable[[bool], None] = lambda _complete: None
        if whole is None:
            ring = _allocate(min(self.span + chunks.size, self.nbytes))
            super().__init__(manifest, [ring], names)
            addresses = ring.address + self.offsets[:-1] % self.span
        else:
            super().__init__(manifest, whole, names)
            addresses = chunks.addresses([segment.address for segment in whole])
        self.missing = needs.copy()
        self.locations = addresses, np.full(len(chunks), HOST)
        self.ranges = [(*pair, HOST) for pair in zip(addresses.tolist(), lengths.tolist(), strict=True)]

    @property
    def nbytes(self) -> int:
        """Of all the chunks that are needed."""
        return int(self.offsets[-1])

    def reach(self, floor: int) -> int:
        """The first chunk that cannot be fetched without overwriting `floor`, or a later one."""
        return int(np.searchsorted(self.offsets[1:], self.offsets[floor] + self.span, "right"))

    def make_room(self, last: int) -> None:
        """Chunks up to this one are about to be written."""
        if not self.keeps_everything:
            kept_from = np.searchsorted(self.offsets, self.offsets[last + 1] - self.span)
            self.kept_from = max(self.kept_from, int(kept_from))

    def close(self) -> None:
        """Let go of the memory. Nothing may use the addresses afterwards."""
        self.segments = {}
        self.on_close(not self.missing.any())

    def digests_of(self, ids: Integers) -> Digests:
        """Of these chunks, as they are now."""
        views = (host_view(*self.ranges[chunk][:2]) for chunk in ids.tolist())
        return np.array([xxh3_64_intdigest(view) for view in views], np.uint64)

    def wrong_among(self, ids: Integers) -> Integers:
        wrong: Integers = ids[self.digests_of(ids) != self.manifest.digests.values[ids]]
        return wrong


def _allocate(nbytes: int) -> _Ring:
    try:
        return _Ring(np.empty(max(nbytes, 1), np.uint8))
    except MemoryError:
        raise ForkError(
            Reason.OUT_OF_MEMORY, f"cannot allocate {format_bytes(nbytes)} to read into"
        ) from None
