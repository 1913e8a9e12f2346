"""A checkpoint in host memory, and the sink that fills one. `rfork-seed`, updates and trainers all hold these."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, TypeVar

import torch

from rfork.loading.load import Sink
from rfork.loading.search import Search
from rfork.payload import OfferedNames, Payload
from rfork.payload.segment import HostBuffer
from rfork.swarm.offering.publication import Publication
from rfork.weights.extent import ALIGNMENT, Extent, PackedExtent
from rfork.weights.manifest import TensorManifest


class HostCheckpoint:
    """A host checkpoint is a manifest's tensors in host memory that rfork owns. Nothing writes to it once it is whole.

    A mirror holds its copies of live weights in the same way.
    """

    def __init__(
        self, manifest: TensorManifest, extents: Sequence[Extent], names: OfferedNames | None = None
    ) -> None:
        self.manifest = manifest
        self.extents = extents
        self.names = names
        self.publication: Publication | None = None
        self._buffer: HostBuffer | None = None

    @classmethod
    def allocate(cls, manifest: TensorManifest) -> "HostCheckpoint":
        """Return an empty one, in a single mapping that can be given back whole. It raises ForkError."""
        sizes = [storage.nbytes for storage in manifest.storages]
        offsets = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        buffer = HostBuffer(max(offsets[-1], 1))
        storage = torch.frombuffer(buffer.view, dtype=torch.uint8).untyped_storage()
        extents = [PackedExtent(storage, offset, size) for offset, size in zip(offsets, sizes, strict=False)]
        checkpoint = HostCheckpoint(manifest, extents)
        checkpoint._buffer = buffer
        return checkpoint

    def payload(self) -> Payload:
        """Return the payload that offers it."""
        return Payload(self.manifest, self.extents, self.names)

    def discard(self, drain_seconds: float = 0) -> None:
        """Stop offering it, and give its pages back now.

        A traceback may refer to it, or to a payload of it, until the next collection, which vLLM puts off.
        """
        if self.publication:
            self.publication.withdraw(drain_seconds)
        self._give_pages_back()
        self.extents = []

    def _give_pages_back(self) -> None:
        if self._buffer:
            self._buffer.release()


_Checkpoint = TypeVar("_Checkpoint", bound=HostCheckpoint)


class HostSink(Sink[TensorManifest], Generic[_Checkpoint]):
    """This sink fills a host checkpoint. A subclass says what to ask for, and which manifests it has room for."""

    kind = TensorManifest
    checkpoint: _Checkpoint | None = None

    @abstractmethod
    def make(self, manifest: TensorManifest) -> _Checkpoint:
        """Return an empty checkpoint for this manifest, or raise ForkError if it is of no use."""

    def allocate(self, manifest: TensorManifest) -> Sequence[Extent]:
        self.checkpoint = self.make(manifest)
        return self.checkpoint.extents

    def commit(self, search: Search[TensorManifest]) -> None:
        if self.checkpoint and search.payload:
            self.checkpoint.names = search.payload.names

    def reset(self) -> None:
        checkpoint, self.checkpoint = self.checkpoint, None
        if checkpoint:
            checkpoint.discard()

    def describe(self) -> Payload:
        return self.checkpoint.payload() if self.checkpoint else super().describe()
