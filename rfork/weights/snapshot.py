"""Weights as they were at one moment, while something else goes on to change them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.util.memory import fault_in, prefer_huge_pages
from rfork.util.threads import map_parallel, worker_count
from rfork.weights.digests import digest_in_parallel
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.manifest import TensorManifest

CHANGED = ForkError(Reason.WEIGHTS_CHANGED, "that happened after loading")
"""Why there is no copy, where none was expected to be needed."""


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
    ) -> None:
        """Takes a host copy, unless `no_copy` says why not. `settle` raises that error if one was needed.

        `buffers` are ready for the copies of the first extents.
        """
        self.manifest = manifest
        self._live = [(StorageWeakRef(extent.storage), extent.offset) for extent in extents]
        self._no_copy = no_copy or ForkError(Reason.WEIGHTS_CHANGED, "the weights have changed")
        self._copies = {} if no_copy else dict(enumerate(_host_copies(extents, buffers)))

    @property
    def retained_bytes(self) -> int:
        """Return the size of the host copies."""
        return sum(copy.nbytes for copy in self._copies.values())

    def settle(self) -> list[Extent]:
        """Return an extent for each storage: the live one where it is unchanged. Copies not needed are freed."""
        storages = self.manifest.storages
        kept = {
            (storages[index].nbytes, storages[index].digests): e for index, e in self._unchanged().items()
        }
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
        for index, (reference, offset) in enumerate(self._live):
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            nbytes = self.manifest.storages[index].nbytes
            if storage is not None and storage.nbytes() >= offset + nbytes:
                alive[index] = Extent(storage, offset, nbytes)
        return alive

    def _unchanged(self) -> dict[int, Extent]:
        alive = self._alive()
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
