"""Where a manifest's storages land in tensors that exist already."""

from collections.abc import Collection

import torch

from rfork.errors import ForkError, Reason
from rfork.util.memory import collector_paused
from rfork.weights.extent import Extent
from rfork.weights.inventory import Inventory
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPES, View


def check_same_names(ours: Collection[str], theirs: Collection[str]) -> None:
    """Raise ForkError, naming the tensors that only one side has."""
    for names, others, side in ((ours, theirs, "here"), (theirs, ours, "on the seed")):
        if lone := [name for name in names if name not in others]:
            more = f" (and {len(lone) - 3} more)" if len(lone) > 3 else ""
            raise ForkError(Reason.TENSOR_MISMATCH, f"only {side}: {', '.join(lone[:3])}{more}")


def padding_for(views: list[View]) -> int:
    """Return the bytes to leave before a new extent so that its widest elements are aligned."""
    widest = max(views, key=lambda view: DTYPES[view.dtype].itemsize)
    padding = -widest.offset % DTYPES[widest.dtype].itemsize
    if not _aligned(views, padding):
        raise ForkError(
            Reason.BAD_MANIFEST, f"the tensors that share {widest.name}'s storage cannot be aligned"
        )
    return padding


class Binding:
    """A binding matches a module's tensors with a seed's manifest.

    Nothing changes until bytes are written into `extents`, and no shape changes until `finish`.
    """

    @collector_paused()
    def __init__(self, manifest: TensorManifest, inventory: Inventory) -> None:
        self._tensors = inventory.tensors
        self.extents: list[Extent] = []
        self._moved: list[View] = []
        self._copied: list[View] = []
        self._empty: list[View] = []
        if manifest.views == inventory.views and not any(inventory.has_holes):
            self.extents += inventory.extents
            return
        self._ours = {view.name: view for view in inventory.views}
        theirs = {view.name: view for view in manifest.views}
        check_same_names(self._ours, theirs)
        homes: dict[int | None, View] = {}
        namesakes: dict[int, View] = {}
        for name, ours in self._ours.items():
            view = theirs[name]
            if view.dtype != ours.dtype or (view.shape != ours.shape and view.numel != ours.numel):
                raise ForkError(
                    Reason.TENSOR_MISMATCH,
                    f"{name} is {ours.dtype}{list(ours.shape)} here and {view.dtype}{list(view.shape)} on the seed",
                )
            if (other := homes.setdefault(ours.storage, view)).storage != view.storage:
                raise ForkError(Reason.TENSOR_MISMATCH, f"{name} shares memory with {other.name} only here")
            # One tensor under two names can take only one shape.
            namesake = namesakes.setdefault(id(self._tensors[name]), view)
            if namesake is not view and _elements(namesake) != _elements(view):
                raise ForkError(
                    Reason.TENSOR_MISMATCH, f"{name} shares memory with {namesake.name} only here"
                )
        self._empty += (
            v for v in manifest.views if v.storage is None and v.shape != self._ours[v.name].shape
        )
        for storage, views in zip(manifest.storages, manifest.views_by_storage, strict=True):
            self._place(storage.nbytes, views, inventory)

    def _place(self, nbytes: int, views: list[View], inventory: Inventory) -> None:
        ours = [self._ours[view.name] for view in views]
        index = ours[0].storage or 0
        home = inventory.extents[index]
        differing = [
            view
            for view, own in zip(views, ours, strict=True)
            if (own.storage, own.offset, own.shape, own.stride)
            != (index, view.offset, view.shape, view.stride)
        ]
        if any(self._tensors[view.name].device != home.storage.device for view in differing):
            raise ForkError(
                Reason.TENSOR_MISMATCH, f"{views[0].name} is tied on the seed, across devices here"
            )
        if home.nbytes == nbytes and not inventory.has_holes[index] and _aligned(differing, home.offset):
            self.extents.append(home)
            self._moved += differing
            return
        # Our tensors leave gaps, or do not span the same bytes: reading into them would write outside them.
        self.extents.append(Extent.allocate(nbytes, home.storage.device, padding_for(views)))
        (self._moved if differing else self._copied).extend(views)

    def finish(self) -> None:
        """Give the tensors the seed's shapes, strides and ties."""
        for view in self._copied:
            # copy_ refuses a broadcast target, and one element of such a dimension is all there is.
            shape = [1 if step == 0 else size for size, step in zip(view.shape, view.stride, strict=True)]
            with torch.inference_mode():
                target = self._tensors[view.name].data.as_strided(shape, view.stride)
                target.copy_(self._seeds_tensor(view).as_strided(shape, view.stride))
        for view in self._moved:
            with torch.inference_mode(self._tensors[view.name].is_inference()):
                self._tensors[view.name].data = self._seeds_tensor(view)
        for view in self._empty:
            tensor = self._tensors[view.name]
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.new_empty(view.shape)

    def _seeds_tensor(self, view: View) -> torch.Tensor:
        return self.extents[view.storage or 0].as_tensor(
            DTYPES[view.dtype], view.offset, view.shape, view.stride
        )


def _elements(view: View) -> tuple[object, ...]:
    return view.shape, view.numel and (view.offset, view.stride)


def _aligned(views: list[View], offset: int) -> bool:
    return all((offset + view.offset) % DTYPES[view.dtype].itemsize == 0 for view in views)
