"""Giving a freshly built model the parameters and buffers that a manifest lists."""

import gc
from collections.abc import Sequence

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.payload import HOST
from rfork.weights.binding import padding_for
from rfork.weights.extent import Extent
from rfork.weights.layouts.state import inventory_of, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPES, View
from rfork.weights.walk import Contents


def release_memory() -> None:
    """Give what has been dropped back to the system and the device."""
    gc.collect()
    torch.cuda.empty_cache()  # Does nothing unless CUDA is in use.


def alias(storage: torch.UntypedStorage, address: int, nbytes: int) -> None:
    """Point a storage, and so every view on it, at memory that something else keeps alive."""
    borrowed = torch._C._construct_storage_from_data_pointer(address, storage.device, nbytes)
    storage._swap_data_ptr_(borrowed)  # type: ignore[attr-defined]


class Installer:
    """An installer gives a model the tensors that a manifest lists.

    Memory that fits is filled where it is. The rest is freed before its replacement is allocated.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._replaced: list[tuple[str, StorageWeakRef]] = []
        self._emptied: dict[str, Extent] = {}
        """The memory that a shrunk parameter keeps, although it has no elements left."""

    def install(self, manifest: TensorManifest, lent: Sequence[Extent] = ()) -> list[Extent]:
        """Return the memory of the manifest's storages: new, or, in a rehearsal, that which the seed has `lent`."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        unregistered, reused, in_place = self._vacate(manifest, modules)
        if lent:
            for index, extent in reused.items():
                alias(extent.storage, 0, 0)  # torch changes a storage's size only by way of an empty one.
                alias(extent.storage, lent[index].address, extent.nbytes)
        elif self._replaced:
            release_memory()
        extents = list(lent) or [
            reused.get(index)
            or Extent.allocate(s.nbytes, self._device if s.on_accelerator else "cpu", padding_for(views))
            for index, (s, views) in enumerate(zip(manifest.storages, manifest.views_by_storage, strict=True))
        ]
        extents = [reused.get(index, extent) for index, extent in enumerate(extents)]
        tied = {_geometry(view): in_place[view.name] for view in manifest.views if view.name in in_place}
        for view in manifest.views:
            if view.name in in_place:
                continue
            if view.kind == "tensor":
                unregistered[view.name].data = self._tensor_for(view, extents)
                continue
            path, _, leaf = view.name.rpartition(".")
            if view.storage is None or _geometry(view) not in tied:
                tensor = self._tensor_for(view, extents)
                if view.kind.endswith("parameter"):
                    tensor = _as_parameter(tensor, view, modules[path]._parameters.get(leaf))
                tied[_geometry(view)] = tensor
            _register(modules[path], leaf, view, tied[_geometry(view)])
        return extents

    def check_nothing_stale(self) -> None:
        """Raise ForkError if something still refers to a tensor that was replaced.

        Whatever still holds a replaced tensor would compute with values that were never loaded.
        """
        if any(not reference.expired() for _, reference in self._replaced):
            gc.collect()
        for name, reference in self._replaced:
            if not reference.expired():
                raise ForkError(
                    Reason.TENSOR_MISMATCH, f"something still refers to the placeholder of {name}"
                )

    def _vacate(
        self, manifest: TensorManifest, modules: dict[str, nn.Module]
    ) -> tuple[dict[str, torch.Tensor], dict[int, Extent], dict[str, torch.Tensor]]:
        """The unregistered tensors to fill, the extents that are reused, and the tensors that stay as they are."""
        contents = walk_model(self._model)
        theirs = {view.name: view for view in manifest.views}
        for listed in manifest.views:
            _check_has_a_place(listed, contents, modules)
        unregistered = {name: contents.tensors[name] for name, v in theirs.items() if v.kind == "tensor"}
        buffers = [name for name in theirs if contents.kinds.get(name) == "transient_buffer"]
        names = dict.fromkeys([*weight_names(contents), *buffers, *unregistered])
        inventory = inventory_of(contents, [name for name in names if not contents.tensors[name].is_meta])
        claimed: dict[int, int | None] = {}
        reused: dict[int, Extent] = {}
        in_place, shrunk = {}, set(manifest.shrunk)
        for ours in inventory.views:
            if (view := theirs.get(ours.name)) is None or ours.storage is None:
                continue
            extent = inventory.extents[ours.storage]
            if view.storage is None:
                if ours.name in shrunk:
                    claimed.setdefault(ours.storage, None)
                    self._emptied[ours.name] = extent
            else:
                storage = manifest.storages[view.storage]
                fits = (extent.device_index != HOST) == storage.on_accelerator and (
                    extent.nbytes == storage.nbytes
                    or (ours.name in shrunk and extent.nbytes > storage.nbytes)
                )
                whole = extent.nbytes == extent.storage.nbytes() and not padding_for(
                    manifest.views_by_storage[view.storage]
                )
                if fits and whole and view.storage not in reused and ours.storage not in claimed:
                    claimed[ours.storage] = view.storage
                    reused[view.storage] = Extent(extent.storage, 0, storage.nbytes)
                if claimed.get(ours.storage) == view.storage and _geometry(ours)[1:] == _geometry(view)[1:]:
                    in_place[ours.name] = inventory.tensors[ours.name]
        for ours in inventory.views:
            if ours.storage is not None and ours.storage not in claimed:
                self._replaced.append((ours.name, StorageWeakRef(inventory.extents[ours.storage].storage)))
            if ours.name in in_place:
                continue
            tensor, view = inventory.tensors[ours.name], theirs.get(ours.name)
            if view and view.kind == ours.kind and not view.kind.endswith("buffer"):
                tensor.data = tensor.data.new_empty(0)  # It keeps its class and its attributes.
            else:
                path, _, leaf = ours.name.rpartition(".")
                _move_to_meta(modules[path], leaf)
        return unregistered, reused, in_place

    def _tensor_for(self, view: View, extents: list[Extent]) -> torch.Tensor:
        if view.storage is None:
            if kept := self._emptied.get(view.name):
                return kept.as_tensor(DTYPES[view.dtype], 0, view.shape, view.stride)
            return torch.empty(view.shape, dtype=DTYPES[view.dtype], device=self._device)
        return extents[view.storage].as_tensor(DTYPES[view.dtype], view.offset, view.shape, view.stride)


def _check_has_a_place(view: View, contents: Contents, modules: dict[str, nn.Module]) -> None:
    path, _, leaf = view.name.rpartition(".")
    if view.kind == "tensor":
        fits = contents.kinds.get(view.name) == "tensor" and contents.tensors[view.name].shape == view.shape
    else:
        fits = path in modules and bool(leaf) and leaf not in modules[path]._modules
    if not fits:
        raise ForkError(Reason.TENSOR_MISMATCH, f"only on the seed: {view.name}")


def _as_parameter(tensor: torch.Tensor, view: View, ours: nn.Parameter | None) -> nn.Parameter:
    if ours is None or (type(ours) is nn.Parameter) != (view.kind == "parameter"):
        return _successor(tensor, ours)
    if ours.is_meta:  # Its `data` can only ever be on the meta device.
        materialized = torch.Tensor._make_subclass(type(ours), tensor)
        vars(materialized).update(vars(ours))
        return materialized
    ours.requires_grad = False  # Or it could not take an integer dtype.
    ours.data = tensor
    return ours


def _successor(tensor: torch.Tensor, replaced: nn.Parameter | None) -> nn.Parameter:
    """As with vLLM's own `replace_parameter`, the weight can still be reloaded."""
    parameter = nn.Parameter(tensor, requires_grad=False)
    if loader := getattr(replaced, "weight_loader", None):
        vars(parameter)["weight_loader"] = loader
    return parameter


def _geometry(view: View) -> tuple[object, ...]:
    return view.storage, view.offset, view.kind, view.dtype, view.shape, view.stride


def _move_to_meta(module: nn.Module, leaf: str) -> None:
    """What the seed lacks stays there until post-processing drops it."""
    if (parameter := module._parameters.get(leaf)) is None:
        module._buffers[leaf] = torch.empty_like(getattr(module, leaf), device="meta")
    else:
        module._parameters[leaf] = _successor(torch.empty_like(parameter.data, device="meta"), parameter)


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
