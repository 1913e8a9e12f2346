"""Weights as they were at one moment, while something else goes on to change them."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.payload import HOST
from rfork.util.memory import fault_in, prefer_huge_pages
from rfork.util.threads import map_parallel, worker_count
from rfork.weights.digests import digest_in_parallel
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.manifest import AfterProcessing, TensorManifest

CHANGED = ForkError(Reason.WEIGHTS_CHANGED, "that happened after loading")
"""Why there is no copy, where none was expected to be needed."""
# Post-processing often changes a scale before it replaces it, and copying those costs nothing.
_LEAST_BORROWED_BYTES = 1 << 16


class Snapshot:
    """A snapshot holds weights as they were at one moment. It refers to the live storages weakly, so they can
    be freed.
    """

    def __init__(
        self,
        manifest: TensorManifest,
        extents: Sequence[Extent],
        no_copy: ForkError | None,
        buffers: Sequence[Extent] = (),
        expected: AfterProcessing | None = None,
    ) -> None:
        """Take a host copy, unless `no_copy` says why not. `settle` raises that error if one was needed.

        Args:
            buffers: They are ready for the copies of the first extents.
            expected: Only these segments are kept. Host memory that would be freed is taken over and not copied,
                so call `take_over_freed` after post-processing.
        """
        self.manifest = manifest
        self._live = {index: (StorageWeakRef(e.storage), e.offset) for index, e in enumerate(extents)}
        self._no_copy = no_copy or ForkError(Reason.WEIGHTS_CHANGED, "the weights have changed")
        freed, overwritten = (set(expected.freed), set(expected.overwritten)) if expected else (set(), set())
        kept = {
            index: extent
            for index, extent in enumerate(() if no_copy else extents)
            if expected is None or index in freed or index in overwritten
        }
        self._borrowed = {
            index: extent
            for index, extent in kept.items()
            if index in freed and extent.device_index == HOST and extent.nbytes >= _LEAST_BORROWED_BYTES
        }
        copied = {index: extent for index, extent in kept.items() if index not in self._borrowed}
        self._copies = (
            dict(zip(copied, _host_copies(list(copied.values()), buffers), strict=True)) if copied else {}
        )

    @property
    def has_borrowed(self) -> bool:
        """Return whether it holds memory that the model may still use."""
        return bool(self._borrowed)

    def take_over_freed(self, in_use: Collection[int | None]) -> None:
        """Keep the borrowed memory that the model has let go of. `in_use` has the `memory_of` each of its tensors."""
        borrowed, self._borrowed = self._borrowed, {}
        freed = {index: extent for index, extent in borrowed.items() if extent.storage._cdata not in in_use}
        self._copies |= self._intact(freed)
        for index in freed:
            del self._live[index]

    @property
    def retained_bytes(self) -> int:
        """Return the size of the host copies."""
        return sum(copy.nbytes for copy in self._copies.values())

    def settle(self) -> list[Extent]:
        """Return an extent for each storage: the live one where it is unchanged. Copies not needed are freed."""
        storages = self.manifest.storages
        alive = self._alive()
        kept = {(storages[i].nbytes, storages[i].digests): e for i, e in self._intact(alive).items()}
        extents = []
        for index, storage in enumerate(storages):
            # By content, so that a head which was re-tied is served from the embedding.
            extent = kept.get((storage.nbytes, storage.digests))
            if extent is not None:
                self._copies.pop(index, None)
            elif (extent := self._copies.get(index)) is None:
                name = self.manifest.name_of(index)
                raise self._no_copy.reworded(f"{name} was changed or freed: {self._no_copy.detail}")
            extents.append(extent)
        if self.manifest.layout == "loaded" and self.manifest.after_processing is None:
            seen = AfterProcessing(
                freed=sorted(self._copies.keys() - alive.keys()),
                overwritten=sorted(self._copies.keys() & alive.keys()),
            )
            self.manifest = self.manifest.replaced(after_processing=seen)
        return extents

    def is_intact(self) -> bool:
        """Return whether `settle` would succeed."""
        try:
            self.settle()
        except ForkError:
            return False
        return True

    def live_extents(self) -> dict[int, Extent]:
        """Return the model's own memory for the segments that have no copy, whatever bytes it now holds."""
        return {index: extent for index, extent in self._alive().items() if index not in self._copies}

    @property
    def copies(self) -> dict[int, Extent]:
        """Return the host copies, by their place in the manifest."""
        return dict(self._copies)

    def _alive(self) -> dict[int, Extent]:
        alive = {}
        for index, (reference, offset) in self._live.items():
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            nbytes = self.manifest.storages[index].nbytes
            if storage is not None and storage.nbytes() >= offset + nbytes:
                alive[index] = Extent(storage, offset, nbytes)
        return alive

    def _intact(self, extents: dict[int, Extent]) -> dict[int, Extent]:
        alive = dict(extents)
        # Being alive is not enough: some kernels repack in place.
        finish_device_work(alive.values())
        chunks = self.manifest.chunks
        ids = chunks.of_storages(list(alive))
        differs = (
            digest_in_parallel(alive, chunks, ids, self.manifest.algorithm)
            != self.manifest.digests.values[ids]
        )
        for index in np.unique(chunks.storage[ids[differs]]).tolist():
            del alive[index]
        return alive


def host_buffers(sizes: Sequence[int]) -> list[Extent]:
    """Memory for copies, backed with pages, which costs more than the copying."""
    buffers = [Extent.allocate(size) for size in sizes]
    spans = [(buffer.address, buffer.address + buffer.nbytes) for buffer in buffers]
    prefer_huge_pages(spans)
    map_parallel("copy", lambda span: fault_in([span]), spans, worker_count())
    return buffers


def _host_copies(extents: Sequence[Extent], buffers: Sequence[Extent]) -> list[Extent]:
    copies = [*buffers, *host_buffers([extent.nbytes for extent in extents[len(buffers) :]])]
    pairs = zip(copies, extents, strict=True)
    map_parallel("copy", lambda pair: pair[0].as_bytes().copy_(pair[1].as_bytes()), pairs, worker_count())
    return copies
