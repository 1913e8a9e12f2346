"""Giving a freshly built model the parameters and buffers that a manifest lists."""

import gc

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.vllm.state import inventory_of, walk_model, weight_names
from rfork.weights.binding import padding_for
from rfork.weights.extent import HOST, Extent
from rfork.weights.manifest import DTYPES, Manifest, View


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # Does nothing unless CUDA is in use.


class Installer:
    """Memory that fits is filled where it is. The rest is freed before its replacement is allocated."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._replaced: list[tuple[str, StorageWeakRef]] = []

    def install(self, manifest: Manifest) -> list[Extent]:
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for view in manifest.views:
            module, leaf = modules.get(view.name.rpartition(".")[0]), view.name.rpartition(".")[2]
            if module is None or view.kind == "tensor" or not leaf or leaf in module._modules:
                raise ForkError(Reason.TENSOR_MISMATCH, f"only on the seed: {view.name}")
        reused, in_place = self._vacate(manifest, modules)
        if self._replaced:
            release_memory()
        extents = [
            reused.get(index)
            or Extent.allocate(s.nbytes, self._device if s.on_accelerator else "cpu", padding_for(views))
            for index, (s, views) in enumerate(zip(manifest.storages, manifest.views_by_storage, strict=True))
        ]
        tied = {_geometry(view): in_place[view.name] for view in manifest.views if view.name in in_place}
        for view in manifest.views:
            if view.name not in in_place:
                path, _, leaf = view.name.rpartition(".")
                if view.storage is None or _geometry(view) not in tied:
                    tied[_geometry(view)] = self._tensor_for(
                        view, extents, modules[path]._parameters.get(leaf)
                    )
                _register(modules[path], leaf, view, tied[_geometry(view)])
        return extents

    def check_nothing_stale(self) -> None:
        """Whatever still holds a replaced tensor would compute with values that were never loaded."""
        if any(not reference.expired() for _, reference in self._replaced):
            gc.collect()
        for name, reference in self._replaced:
            if not reference.expired():
                raise ForkError(
                    Reason.TENSOR_MISMATCH, f"something still refers to the placeholder of {name}"
                )

    def _vacate(
        self, manifest: Manifest, modules: dict[str, nn.Module]
    ) -> tuple[dict[int, Extent], dict[str, torch.Tensor]]:
        """The extents that are reused, by storage, and the tensors that stay as they are, by name."""
        contents = walk_model(self._model)
        theirs = {view.name: view for view in manifest.views}
        names = dict.fromkeys(
            [*weight_names(contents), *(n for n in theirs if contents.kinds.get(n) == "transient_buffer")]
        )
        inventory = inventory_of(contents, [name for name in names if not contents.tensors[name].is_meta])
        claimed: dict[int, int] = {}
        reused: dict[int, Extent] = {}
        in_place = {}
        for ours in inventory.views:
            view = theirs.get(ours.name)
            if view and view.storage is not None and ours.storage is not None:
                extent, storage = inventory.extents[ours.storage], manifest.storages[view.storage]
                fits = (extent.nbytes, extent.device_index != HOST) == (
                    storage.nbytes,
                    storage.on_accelerator,
                )
                whole = extent.nbytes == extent.storage.nbytes() and not padding_for(
                    manifest.views_by_storage[view.storage]
                )
                if fits and whole and view.storage not in reused and ours.storage not in claimed:
                    claimed[ours.storage], reused[view.storage] = view.storage, extent
                if claimed.get(ours.storage) == view.storage and _geometry(ours)[1:] == _geometry(view)[1:]:
                    in_place[ours.name] = inventory.tensors[ours.name]
        for ours in inventory.views:
            if ours.storage is not None and ours.storage not in claimed:
                self._replaced.append((ours.name, StorageWeakRef(inventory.extents[ours.storage].storage)))
            if ours.name not in in_place:
                path, _, leaf = ours.name.rpartition(".")
                _empty(modules[path], leaf, theirs.get(ours.name))
        return reused, in_place

    def _tensor_for(self, view: View, extents: list[Extent], ours: torch.Tensor | None) -> torch.Tensor:
        if view.storage is None:
            tensor = torch.empty(view.shape, dtype=DTYPES[view.dtype], device=self._device)
        else:
            tensor = extents[view.storage].as_tensor(DTYPES[view.dtype], view.offset, view.shape, view.stride)
        if view.kind == "custom_parameter" and ours is not None and not ours.is_meta:
            ours.data = tensor  # The seed kept vLLM's own parameter class, and its attributes with it.
            return ours
        return nn.Parameter(tensor, requires_grad=False) if view.kind.endswith("parameter") else tensor


def _geometry(view: View) -> tuple[object, ...]:
    return view.storage, view.offset, view.kind, view.dtype, view.shape, view.stride


def _empty(module: nn.Module, leaf: str, seeds: View | None) -> None:
    """Let go of a tensor's memory. What the seed lacks stays on the meta device, for post-processing to drop."""
    if (parameter := module._parameters.get(leaf)) is None:
        module._buffers[leaf] = torch.empty_like(getattr(module, leaf), device="meta")
    elif seeds is not None and seeds.kind == "custom_parameter" and not parameter.is_meta:
        parameter.data = parameter.data.new_empty(0)
    else:
        module._parameters[leaf] = nn.Parameter(
            torch.empty_like(parameter.data, device="meta"), requires_grad=False
        )


def _register(module: nn.Module, leaf: str, view: View, tensor: torch.Tensor) -> None:
    vars(module).pop(leaf, None)
    module._non_persistent_buffers_set.discard(leaf)
    if isinstance(tensor, nn.Parameter):
        module._buffers.pop(leaf, None)
        module._parameters[leaf] = tensor
    else:
        module._parameters.pop(leaf, None)
        module._buffers[leaf] = tensor
        if view.kind == "transient_buffer":
            module._non_persistent_buffers_set.add(leaf)
