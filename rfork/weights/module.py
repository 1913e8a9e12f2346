"""Any nn.Module's weights: all of its tensors, wherever they hide, and its floats."""

from collections.abc import Callable

import torch
from torch import nn

from rfork.collector import collector_paused
from rfork.identity import Identity
from rfork.weights import attributes
from rfork.weights.binding import Binding
from rfork.weights.extent import Extent
from rfork.weights.inventory import Inventory
from rfork.weights.manifest import Manifest
from rfork.weights.walk import walk


class ModuleWeights:
    """A module as it is when this is made."""

    @collector_paused()
    def __init__(self, module: nn.Module) -> None:
        self._contents = walk(module)
        self.inventory = Inventory(self._contents.tensors, self._contents.kinds)
        self._steps: list[Callable[[], None]] = []
        self._backups: dict[int, torch.Tensor] = {}

    def plain_values(self) -> dict[str, str]:
        return attributes.encoded(self._contents)

    def describe(self, identity: Identity, before_loading: dict[str, str] | None = None) -> Manifest:
        carried = attributes.floats(self._contents)
        if before_loading is not None:
            carried |= attributes.changed(before_loading, self.plain_values())
        return self.inventory.describe(
            identity, "module", attributes=carried, witnesses=self._contents.arrays
        )

    def place(self, manifest: Manifest) -> list[Extent]:
        binding = Binding(manifest, self.inventory)
        attributes.check_witnesses(manifest.witnesses, self._contents.arrays.get)
        self._steps = [binding.finish, attributes.plan_assignment(self._contents, manifest.attributes)]
        return binding.extents

    def place_undoably(self, manifest: Manifest) -> list[Extent]:
        """Also save the tensors outside the state dict, which reading storage would not fill again."""
        extents = self.place(manifest)
        if not self._backups:
            views = self.inventory.views
            stored = {view.storage for view in views if view.kind not in ("transient_buffer", "tensor")}
            self._backups = {
                index: extent.as_bytes().to("cpu", copy=True)
                for index, extent in enumerate(self.inventory.extents)
                if index not in stored
            }
        return extents

    def finish(self) -> None:
        """Every byte has been verified: take on the seed's shapes and values."""
        for step in self._steps:
            step()

    def undo(self) -> None:
        for index, backup in self._backups.items():
            self.inventory.extents[index].as_bytes().copy_(backup)
