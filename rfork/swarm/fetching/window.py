"""The memory of a shared reading: the stretch of a payload that one reader holds at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Integers, Manifest, OfferedNames, Payload, Segment
from rfork.payload.chunks import Mask, chunk_size_for
from rfork.payload.segment import HostBuffer
from rfork.protocol.identity import digest_of

_LEAST_BYTES = 384 << 20
_MOST_BYTES = 1 << 30
_MOST_BLOCK_BYTES = 16 << 20


def window_bytes(total_bytes: int) -> int:
    """Return how much of a payload of this size a reader holds, at most."""
    return min(max(total_bytes // 16, _LEAST_BYTES), _MOST_BYTES)


def outline_of(manifest: Manifest) -> str:
    """Return a digest of a manifest's layout. Manifests that share it number their chunks alike."""
    sizes = manifest.storages.nbytes
    return digest_of([manifest.algorithm, manifest.chunk_size, sizes, list(manifest.arrays())])


class Window(Payload):
    """A window holds the chunks that a reader `needs` in a ring: each overwrites those that lie `span` bytes before it.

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
        self.keep: Callable[[Integers, Integers], None] = lambda _ids, _addresses: None
        """Is given verified chunks and their addresses, from any thread, while they are still there."""
        self.on_close: Callable[[bool], None] = lambda _complete: None
        if whole is None:
            ring = HostBuffer(max(min(self.span + chunks.size, self.nbytes), 1))
            super().__init__(manifest, [ring], names)
            addresses = ring.address + self.offsets[:-1] % self.span
        else:
            super().__init__(manifest, whole, names)
            addresses = chunks.addresses([segment.address for segment in whole])
        self.missing = needs.copy()
        self.locations = addresses, np.full(len(chunks), HOST)
        self.ranges = np.stack([addresses, lengths, self.locations[1]], axis=1)

    @property
    def nbytes(self) -> int:
        """Return the size of all the chunks that are needed."""
        return int(self.offsets[-1])

    def reach(self, floor: int) -> int:
        """Return the first chunk that cannot be fetched without overwriting `floor`, or a later one."""
        return int(np.searchsorted(self.offsets[1:], self.offsets[floor] + self.span, "right"))

    def make_room(self, last: int) -> None:
        if not self.keeps_everything:
            kept_from = np.searchsorted(self.offsets, self.offsets[last + 1] - self.span)
            self.kept_from = max(self.kept_from, int(kept_from))

    def on_verified(self, ids: Integers) -> None:
        self.keep(ids, self.locations[0][ids])

    def close(self) -> None:
        """Let go of the memory. Nothing may use the addresses afterwards."""
        self.segments = {}
        self.on_close(not self.missing.any())
