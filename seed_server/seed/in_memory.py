"""One checkpoint in host memory: from a peer if one has it, else from storage."""

import math
from collections.abc import Callable

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import changed
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.checkpoint.stored.shards import StoredTensor
from rfork.errors import ForkError, Reason, printable
from rfork.loading.destination import Destination
from rfork.loading.load import load
from rfork.loading.search import Wanted
from rfork.payload import Payload
from rfork.protocol.identity import Identity
from rfork.report import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.weights.extent import Extent
from rfork.weights.inventory import describe
from rfork.weights.manifest import TensorManifest, View
from seed_server.seed.arena import Arena
from seed_server.seed.reading import read_tensors


def hold(checkpoint: Checkpoint, identity: Identity, arena: Arena, node: SwarmNode) -> Publication | None:
    """Load the checkpoint into `arena`, which the caller releases, and offer it. Raises RforkError."""
    # A model that is added while the daemon runs may bring a version of its own.
    settings = node.settings.model_copy(update={"weights_version": identity.weights_version})
    held = _InMemory(checkpoint, identity, arena, settings)
    why_not = checkpoint.unreadable or (
        not node.settings.fallback and "`fallback` is off, so storage is not read"
    )
    try:
        load(held, None if why_not else held.read_storage, node, Journal(printable(checkpoint.name)))
    except ForkError as error:
        if not why_not:
            raise
        detail = str(error).rstrip(".")
        raise CheckpointError(f"no peer supplied {checkpoint.name} ({detail}), and {why_not}") from None
    return held.publication


class _InMemory(Destination[TensorManifest]):
    kind = TensorManifest
    must_seed = True

    def __init__(self, checkpoint: Checkpoint, identity: Identity, arena: Arena, settings: Settings) -> None:
        self._checkpoint = checkpoint
        self._identity = identity
        self._arena = arena
        self._settings = settings

    def wanted(self) -> Wanted:
        return Wanted(self._identity, self._checkpoint.content)

    def place(self, manifest: TensorManifest) -> list[Extent]:
        ours = self._checkpoint
        if manifest.layout != "checkpoint" or manifest.nbytes > (ours.nbytes or math.inf):
            raise ForkError(Reason.BAD_MANIFEST, f"the manifest is not that of {ours.name}, or is larger")
        if ours.tensors is not None and manifest.views != _views(ours.tensors):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's tensors are not those of {ours.name}")
        return self._arena.allocate([storage.nbytes for storage in manifest.storages])

    def reset(self) -> None:
        self._arena.release()

    def read_storage(self, relay: Callable[[Payload], None]) -> None:
        ours = self._checkpoint
        self._tensors = ours.fetch()
        stored = [tensor for tensor in self._tensors if tensor.nbytes]
        self._extents = self._arena.allocate([tensor.nbytes for tensor in stored])
        read_tensors(printable(ours.name), stored, self._extents, self._settings.wait_timeout)
        ours.content.check_unchanged()
        identity = checkpoint_identity(ours.content.name, ours.location, self._settings)
        if identity.traits != self._identity.traits:
            raise changed(f"the configuration of {ours.name}")
        self._identity = identity

    def describe(self) -> Payload:
        manifest = describe(self._extents, _views(self._tensors), self._identity, "checkpoint")
        return Payload(manifest, self._extents, self._checkpoint.content.offered_names())


def _views(tensors: list[StoredTensor]) -> list[View]:
    views, storages = [], 0
    for tensor in tensors:
        shape = tensor.shape
        stride = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
        views.append(
            View(tensor.name, "tensor", tensor.dtype, shape, stride, storages if tensor.nbytes else None, 0)
        )
        storages += tensor.nbytes > 0
    return views
