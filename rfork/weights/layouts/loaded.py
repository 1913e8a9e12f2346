"""The loaded layout: tensors as they are at the end of `load_weights`. Each replica post-processes its own."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.weights import attributes
from rfork.weights.binding import Binding
from rfork.weights.extent import Extent
from rfork.weights.layouts.state import State, inventory_of, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.walk import Contents


class LoadedLayout:
    """`LoadedLayout` is one model's part in this layout, as a replica or as a seed.

    Make it when the model has just been built.
    """

    def __init__(self, model: nn.Module, contents: Contents, built: State) -> None:
        self._model = model
        inventory = inventory_of(contents, weight_names(contents))
        self.sizes = [extent.nbytes for extent in inventory.extents]
        """Of the first storages that `describe` will list."""
        self._built_views = {view.name: view for view in inventory.views}
        self._built = built
        self._steps: list[Callable[[], None]] = []

    def place(self, manifest: TensorManifest) -> list[Extent]:
        """Return the memory that the manifest's storages are to fill."""
        contents = walk_model(self._model)
        # `load_weights` may fill a tensor outside the state dict, and then the seed sends that too.
        extras = [view.name for view in manifest.views if view.name in self._built.local]
        binding = Binding(manifest, inventory_of(contents, weight_names(contents) + extras))
        self._steps = [binding.finish, attributes.plan_assignment(contents, manifest.attributes)]
        return binding.extents

    def finish(self) -> None:
        """Finish the model, now that every byte has been verified."""
        while self._steps:
            self._steps.pop(0)()

    def describe(self, identity: Identity, **extras: Any) -> tuple[TensorManifest, list[Extent]]:
        """Call at the end of `load_weights`. Refuses if it did something that a fork would not repeat."""
        contents = walk_model(self._model)
        now, built, names = State(contents), self._built, weight_names(contents)
        _refuse_difference(
            self._built_views, {v.name: v for v in inventory_of(contents, names).views}, "rebinds"
        )
        _refuse_difference(built.opaque, now.opaque, "sets")
        _refuse_new_or_gone(built.local, now.local)
        _refuse_new_or_gone(built.objects, now.objects)
        _refuse_new_or_gone(built.plain, built.plain.keys() & now.plain.keys())
        inventory = inventory_of(contents, names + now.locals_changed_since(built, or_written=True))
        carried = attributes.changed(built.plain, now.plain)
        return inventory.describe(identity, "loaded", attributes=carried, **extras), inventory.extents


def _refuse_new_or_gone(before: Collection[str], after: Collection[str]) -> None:
    if differing := set(before) ^ set(after):
        raise ForkError(Reason.UNSUPPORTED_MODEL, f"load_weights adds or removes {min(differing)}")


def _refuse_difference(before: Mapping[str, object], after: Mapping[str, object], verb: str) -> None:
    _refuse_new_or_gone(before, after)
    for name, value in before.items():
        if after[name] != value:
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"load_weights {verb} {name}")
