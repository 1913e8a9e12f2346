"""What is noted of a model before its memory is discarded, so that it can be filled again and checked."""

import bisect
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor, nn

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.weights.digests import digest_in_parallel
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.inventory import Inventory, why_unmovable
from rfork.weights.layouts.state import inventory_of, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.refill import bytes_of
from rfork.weights.walk import Contents

# Weights that no seed offers, such as scales that were rounded, are kept if they are at most this part of all.
_KEPT_FRACTION = 1 / 16
# A reload leaves out what the checkpoint lacks, such as default scales, so tensors this small are kept too.
_SMALL_BYTES = 4096
_SAMPLES = 8


def tensor_paths(contents: Contents) -> set[str]:
    """Return the paths of the tensors that have memory. Taken right after loading, they leave out the KV cache."""
    return {path for path, tensor in contents.tensors.items() if tensor.numel()}


def weights_of(model: nn.Module) -> Inventory:
    """Return the memory of a model's weights. It raises ForkError if one of them is no plain tensor."""
    contents = walk_model(model)
    return inventory_of(contents, weight_names(contents))


class DiscardedModels:
    """This class holds the digests of a target model's weights, and host copies of what no seed could supply.

    Those are the tensors that the model has derived or adapters have brought, and all of a draft.
    """

    def __init__(
        self, models: Sequence[nn.Module], paths: Sequence[Collection[str]], offered: TensorManifest | None
    ) -> None:
        """Note the models as they are now.

        Args:
            models: The target, and then its drafts.
            paths: The `tensor_paths` of each.
            offered: What seeds of the target offer, if that is known.
        """
        self._target, self._offered = models[0], offered
        inventory, self._weight_without_digest = self._plain_weights()
        self.manifest = self._describe(inventory)
        """The digests of the target's weights."""
        self._weights = inventory.extents
        on_offer = set(bytes_of(offered or self.manifest))
        missing = [index for index, key in enumerate(bytes_of(self.manifest)) if key not in on_offer]
        is_small = sum(self._weights[i].nbytes for i in missing) <= _KEPT_FRACTION * self.manifest.nbytes
        self.obstacle: ForkError | None = None
        """Why no live seed can restore the weights."""
        if self._weight_without_digest or not is_small:
            name = self._weight_without_digest or self.manifest.name_of(missing[0])
            self.obstacle = ForkError(
                Reason.UNSUPPORTED_MODEL, f"no seed offers {name} as the kernels use it"
            )
        kept = set(missing if is_small else ())
        self.empty = {index: extent for index, extent in enumerate(self._weights) if index not in kept}
        """The memory that seeds are to fill, by its place in `manifest`."""
        others = [
            tensor
            for model, own in zip(models, paths, strict=True)
            for path, tensor in walk_model(model).tensors.items()
            if path in own and not why_unmovable(tensor)
        ]
        extents = [e for index, e in enumerate(self._weights) if index in kept or e.nbytes <= _SMALL_BYTES]
        extents += _outside(others, self._weights)
        self._copies = [(extent, extent.as_bytes().to("cpu", copy=True)) for extent in extents]

    def put_back_copies(self) -> None:
        """Restore what was kept in host memory. Call this once the models' memory is mapped again."""
        for extent, copy in self._copies:
            extent.as_bytes().copy_(copy)
        finish_device_work(extent for extent, _ in self._copies)

    def prepare_reload(self) -> None:
        """Zero the weights, since a reload does not write the padding that a constructor has zeroed."""
        for extent in self._weights:
            extent.as_bytes().zero_()
        self.put_back_copies()

    def is_intact(self) -> bool:
        """Return whether the weights still have their bytes, as where the engine only pretends to sleep."""
        manifest, chunks = self.manifest, self.manifest.chunks
        largest = np.argsort([extent.nbytes for extent in self._weights])[-_SAMPLES:]
        return not self._weight_without_digest and all(
            np.array_equal(
                digest_in_parallel(self._weights, chunks, ids, manifest.algorithm),
                manifest.digests.values[ids],
            )
            for ids in (chunks.first[largest], np.arange(len(chunks)))  # The samples usually settle it.
        )

    def present_state(self) -> TensorManifest:
        """Return the digests of the target's weights as they are now, wherever they lie."""
        return self._describe(self._plain_weights()[0])

    def check_restored(self) -> None:
        """Raise ForkError unless each of the target's weights has the bytes that it had."""
        before, now = _by_name(self.manifest), _by_name(self.present_state())
        if wrong := [name for name in before | now if before.get(name) != now.get(name)]:
            detail = (
                f"after the reload, {wrong[0]} and {len(wrong) - 1} more tensors differ from what they were"
            )
            raise ForkError(Reason.DIGEST_MISMATCH, detail)

    def _plain_weights(self) -> tuple[Inventory, str | None]:
        """Return the weights that have digests, and the name of one that has none."""
        contents = walk_model(self._target)
        tensors = {name: contents.tensors[name] for name in weight_names(contents)}
        plain = {name: tensor for name, tensor in tensors.items() if not why_unmovable(tensor)}
        return Inventory(plain, contents.kinds), min(tensors.keys() - plain.keys(), default=None)

    def _describe(self, inventory: Inventory) -> TensorManifest:
        like = self._offered
        return inventory.describe(
            Identity(content=None),
            "processed",
            algorithm=like and like.algorithm,
            chunk_size=like and like.chunk_size,
        )


def _by_name(manifest: TensorManifest) -> dict[str, object]:
    return {
        v.name: (v.offset, manifest.storages[v.storage].digests)
        for v in manifest.views
        if v.storage is not None
    }


def _outside(tensors: Iterable[Tensor], weights: Sequence[Extent]) -> list[Extent]:
    """Return the memory of those tensors that are not mere views of the weights."""
    starts: list[tuple[int, int]] = []
    ends: list[tuple[int, int]] = []
    for device, address, nbytes in sorted((e.device_index, e.address, e.nbytes) for e in weights):
        if not ends or ends[-1] != (device, address):
            starts.append((device, address))
            ends.append((device, address))
        ends[-1] = device, address + nbytes

    def is_within(extent: Extent) -> bool:
        run = bisect.bisect_right(starts, (extent.device_index, extent.address)) - 1
        return run >= 0 and (extent.device_index, extent.address + extent.nbytes) <= ends[run]

    named = {str(id(tensor)): tensor for tensor in tensors}
    return [e for e in Inventory(named, dict.fromkeys(named, "tensor")).extents if not is_within(e)]
