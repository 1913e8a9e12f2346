"""Any nn.Module's weights: all of its tensors, wherever they hide, its floats, and its extra state."""

from collections.abc import Callable

import torch
from torch import nn

from rfork.protocol.identity import Identity
from rfork.util.memory import collector_paused
from rfork.weights import attributes
from rfork.weights.binding import Binding
from rfork.weights.extent import Extent
from rfork.weights.extra_state import StateDict, customises_loading
from rfork.weights.inspecting import inspecting
from rfork.weights.inventory import Inventory
from rfork.weights.manifest import TensorManifest
from rfork.weights.meta import MetaTensors
from rfork.weights.walk import walk


class ModuleWeights:
    """A module as it is when this is made."""

    @collector_paused()
    def __init__(self, module: nn.Module, meta: MetaTensors | None = None) -> None:
        """With `meta`, its tensors are given memory first."""
        self._module = module
        self._contents = walk(module)
        if meta:
            meta.allocate(self._contents)
        self.inventory = Inventory(self._contents.tensors, self._contents.kinds)
        self._steps: list[Callable[[], None]] = []
        self._backups: dict[int, torch.Tensor] = {}
        self._restore: Callable[[], None] | None = None

    def plain_values(self) -> dict[str, str]:
        """Return the module's plain values by path, as JSON."""
        return attributes.encoded(self._contents)

    def describe(self, identity: Identity, before_loading: dict[str, str] | None = None) -> TensorManifest:
        """Return the module's manifest. It also carries the plain values that differ from `before_loading`."""
        carried = attributes.floats(self._contents)
        if before_loading is not None:
            carried |= attributes.changed(before_loading, self.plain_values())
        extra = (
            StateDict(self._module, self._contents).describe() if customises_loading(self._module) else None
        )
        return self.inventory.describe(
            identity, "module", attributes=carried, witnesses=self._contents.arrays, extra_state=extra
        )

    def place(self, manifest: TensorManifest) -> list[Extent]:
        """Return the memory that the manifest's storages are to fill. It raises ForkError if the module differs."""
        binding = Binding(manifest, self.inventory)
        attributes.check_witnesses(manifest.witnesses, self._contents.arrays.get)
        self._steps = [binding.finish, attributes.plan_assignment(self._contents, manifest.attributes)]
        if manifest.extra_state or customises_loading(self._module):
            StateDict(self._module, self._contents).check_can_take(manifest.extra_state)
            self._steps.append(lambda: StateDict(self._module, walk(self._module)).take(manifest))
        return binding.extents

    @inspecting("saving the module's tensors")
    def place_undoably(self, manifest: TensorManifest) -> list[Extent]:
        """Do as `place` does, and save the tensors outside the state dict, which reading storage would not
        fill again.
        """
        extents = self.place(manifest)
        self._restore = self._restore or self._remember()
        if not self._backups:
            views = self.inventory.views
            stored = {view.storage for view in views if view.kind not in ("transient_buffer", "tensor")}
            self._backups = {
                index: extent.as_bytes().to("cpu", copy=True)
                for index, extent in enumerate(self.inventory.extents)
                if index not in stored
            }
        return extents

    @inspecting("taking on the seed's tensors")
    def finish(self) -> None:
        """Take on the seed's shapes and values, now that every byte has been verified, or raise ForkError."""
        for step in self._steps:
            step()
        self._restore = None  # It holds the memory that tensors have just left.

    def undo(self) -> None:
        """Restore what `place_undoably` saved."""
        if self._restore:
            self._restore()
        for index, backup in self._backups.items():
            self.inventory.extents[index].as_bytes().copy_(backup)

    def _remember(self) -> Callable[[], None]:
        """`finish` can fail after it has changed shapes and values, which reading storage would not reset."""
        values = self.plain_values()
        tensors = [(tensor, tensor.data) for tensor in self.inventory.tensors.values()]

        def restore() -> None:
            for tensor, data in tensors:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = data
            now = walk(self._module)
            changed = attributes.changed(attributes.encoded(now), values)
            attributes.plan_assignment(
                now, {path: changed[path] for path in changed.keys() & now.plain.keys()}
            )()

        return restore
