"""The processed layout: the live tensors, as the kernels use them. The seed needs no copy.

The replica installs them, post-processes under vLLM's `weights_already_processed()`, and applies the seed's
corrections for what that leaves out. It then checks that it has come out as the seed did.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.weights import attributes
from rfork.weights.binding import check_same_names
from rfork.weights.extent import Extent
from rfork.weights.inventory import Inventory, why_unmovable
from rfork.weights.layouts.comparison import SCRATCH
from rfork.weights.layouts.corrections import correct
from rfork.weights.layouts.installing import Installer
from rfork.weights.layouts.state import State, inventory_of, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import View


class ProcessedLayout:
    """`ProcessedLayout` is one model's part in this layout, as a replica or as a seed."""

    def __init__(self, model: nn.Module, device: torch.device, built: State) -> None:
        self._model = model
        self._device = device
        self._built = built
        self._installer = Installer(model, device)
        self._set_by_loading: dict[str, str] = {}
        self._original_storages = {
            name: StorageWeakRef(parameter.untyped_storage())
            for name, parameter in model.named_parameters()
            if not why_unmovable(parameter)
        }

    def place(self, manifest: TensorManifest, lent: Sequence[Extent] = ()) -> list[Extent]:
        """Give the model the seed's tensors, yet to be filled unless their memory is `lent`."""
        return self._installer.install(manifest, lent)

    def before_processing(self, manifest: TensorManifest) -> None:
        """Set what `load_weights` set on the seed."""
        attributes.plan_assignment(walk_model(self._model), manifest.attributes)()

    def after_processing(self, manifest: TensorManifest) -> list[Extent]:
        """Return the extents of the manifest's storages. It raises ForkError unless the model equals the seed's."""
        correct(walk_model(self._model), manifest.derived_attributes, self._device)
        extents = self.check_tensors(manifest)
        attributes.check_witnesses(manifest.witnesses, self.witnesses(manifest).get)
        return extents

    def check_tensors(self, manifest: TensorManifest) -> list[Extent]:
        """Raise ForkError unless the model computes with the manifest's tensors, unchanged, and no others."""
        self._installer.check_nothing_stale()
        contents = walk_model(self._model)
        for name, kind in contents.kinds.items():
            if kind != "tensor" and contents.tensors[name].is_meta and name not in self._built.unused:
                raise ForkError(Reason.TENSOR_MISMATCH, f"{name} was left unfilled")
        theirs = [view.name for view in manifest.views]
        check_same_names({*weight_names(contents), *(contents.tensors.keys() & theirs)}, set(theirs))
        inventory = inventory_of(contents, theirs)
        ours = inventory.describe(manifest.identity, "processed", algorithm=manifest.algorithm)
        for view, seeds in zip(ours.views, manifest.views, strict=True):
            if _signature(ours, view) != _signature(manifest, seeds):
                raise ForkError(Reason.TENSOR_MISMATCH, f"post-processing changed {view.name} a second time")
        return inventory.extents

    def witnesses(self, manifest: TensorManifest) -> dict[str, str]:
        """Return digests of the tensors and arrays that post-processing has derived."""
        contents = walk_model(self._model)
        moved = {view.name for view in manifest.views}
        now = State(contents)
        derived = {name: now.local[name] for name in self._changed(now) if name not in moved}
        return derived | attributes.changed(self._built.opaque, contents.arrays)

    def note_loaded(self) -> None:
        """Call on a seed at the end of `load_weights`."""
        contents = walk_model(self._model)
        changed = attributes.changed(self._built.plain, attributes.encoded(contents))
        self._set_by_loading = {
            p: v for p, v in changed.items() if isinstance(contents.plain[p].owner, nn.Module)
        }

    def describe(self, identity: Identity, **extras: Any) -> tuple[TensorManifest, list[Extent]]:
        """Call on a seed after post-processing. A rehearsal adds the corrections and the witnesses."""
        contents = walk_model(self._model)
        now, built = State(contents), self._built
        # An unregistered tensor has a place on the replica only if the constructor made one like it.
        others = [
            name
            for name in self._changed(now)
            if contents.kinds[name] != "tensor" or built.shapes.get(name) == now.shapes[name]
        ]
        others += sorted(
            name
            for name in built.views_of_weights & now.views_of_weights
            if built.shapes[name] == now.shapes[name]
        )
        inventory = inventory_of(contents, weight_names(contents) + others)
        extras |= {"attributes": self._set_by_loading, "shrunk": self._shrunk(inventory)}
        return inventory.describe(identity, "processed", **extras), inventory.extents

    def _shrunk(self, inventory: Inventory) -> list[str]:
        """The parameters that still lie in the storage that they were built with, and no longer fill it."""
        names = []
        for view in inventory.views:
            storage = inventory.tensors[view.name].untyped_storage()
            original = self._original_storages.get(view.name)
            used = 0 if view.storage is None else inventory.extents[view.storage].nbytes
            if original is not None and original.cdata == storage._cdata and used < storage.nbytes():
                names.append(view.name)
        return names

    def _changed(self, now: State) -> list[str]:
        changed = now.locals_changed_since(self._built)
        return [name for name in changed if not SCRATCH.search(name.rpartition(".")[2])]


def _signature(manifest: TensorManifest, view: View) -> tuple[object, ...]:
    digests = None if view.storage is None else manifest.storages[view.storage].digests
    return view.dtype, view.shape, view.numel and (view.stride, view.storage, view.offset), digests
