"""The processed layout: the live tensors, as the kernels use them. The seed needs no copy.

The replica installs them and post-processes under vLLM's `weights_already_processed()`. It then checks that
it has come out as the seed did.
"""

import re
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from rfork.errors import ForkError, Reason
from rfork.identity import Identity
from rfork.vllm.installing import Installer
from rfork.vllm.state import State, inventory_of, walk_model, weight_names
from rfork.weights import attributes
from rfork.weights.binding import check_same_names
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest, View

# Sized by the batch, and holding nothing.
_SCRATCH = re.compile("workspace|scratch")


def keeps_weights_in_parameters(device: torch.device) -> bool:
    """On a CPU the quant methods' word cannot be trusted: oneDNN moves weights into opaque handles."""
    return device.type == "cuda"


def is_possible(model: nn.Module, device: torch.device) -> bool:
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    return keeps_weights_in_parameters(device) and all(
        method.supports_pre_processed_weights for method in methods if isinstance(method, QuantizeMethodBase)
    )


class ProcessedLayout:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        """Call on a model that has just been built."""
        self.spoilt = False
        self._model = model
        self._built = State(walk_model(model))
        self._installer = Installer(model, device)
        self._set_by_loading: dict[str, str] = {}

    def place(self, manifest: Manifest) -> list[Extent]:
        self.spoilt = True
        return self._installer.install(manifest)

    def before_processing(self, manifest: Manifest) -> None:
        attributes.plan_assignment(walk_model(self._model), manifest.attributes)()

    def after_processing(self, manifest: Manifest) -> list[Extent]:
        """The extents of the manifest's storages. Raises ForkError unless the model equals the seed's."""
        self._installer.check_nothing_stale()
        contents = walk_model(self._model)
        for name, kind in contents.kinds.items():
            if kind != "tensor" and contents.tensors[name].is_meta:
                raise ForkError(Reason.TENSOR_MISMATCH, f"{name} was left unfilled")
        theirs = [view.name for view in manifest.views]
        check_same_names({*weight_names(contents), *(contents.tensors.keys() & theirs)}, set(theirs))
        inventory = inventory_of(contents, theirs)
        ours = inventory.describe(manifest.identity, "processed")
        for view, seeds in zip(ours.views, manifest.views, strict=True):
            if _signature(ours, view) != _signature(manifest, seeds):
                raise ForkError(Reason.TENSOR_MISMATCH, f"post-processing changed {view.name} a second time")
        attributes.check_witnesses(manifest.witnesses, (State(contents).local | contents.arrays).get)
        attributes.plan_assignment(contents, manifest.derived_attributes)()
        return inventory.extents

    def note_loaded(self) -> None:
        """Call at the end of `load_weights`."""
        contents = walk_model(self._model)
        changed = attributes.changed(self._built.plain, attributes.encoded(contents))
        self._set_by_loading = {
            p: v for p, v in changed.items() if isinstance(contents.plain[p].owner, nn.Module)
        }

    def describe(self, identity: Identity, **extras: Any) -> tuple[Manifest, list[Extent]]:
        """Call after post-processing."""
        contents = walk_model(self._model)
        now = State(contents)
        changed = [name for name in now.locals_changed_since(self._built) if not _SCRATCH.search(name)]
        buffers = [name for name in changed if contents.kinds[name] != "tensor"]
        witnesses = {name: now.local[name] for name in changed if contents.kinds[name] == "tensor"}
        inventory = inventory_of(contents, weight_names(contents) + buffers)
        manifest = inventory.describe(
            identity,
            "processed",
            attributes=self._set_by_loading,
            derived_attributes=attributes.changed(self._built.plain, attributes.floats(contents)),
            witnesses=witnesses | attributes.changed(self._built.opaque, contents.arrays),
            **extras,
        )
        return manifest, inventory.extents


def _signature(manifest: Manifest, view: View) -> tuple[object, ...]:
    digests = None if view.storage is None else manifest.storages[view.storage].digests
    return view.dtype, view.shape, view.numel and (view.stride, view.storage, view.offset), digests
