"""The layouts that one build of a model can be forked in."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.protocol.messages import Layout
from rfork.weights.extent import Extent
from rfork.weights.layouts.loaded import LoadedLayout
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.layouts.state import State, walk_model, weight_names
from rfork.weights.manifest import TensorManifest

_CREATES_WEIGHTS = "load_weights creates the weights, as online quantization does"

DescribeAs = Callable[[Layout], tuple[TensorManifest, Sequence[Extent]]]
"""Gives a loaded model's manifest in a layout, and the memory that it describes."""


class Layouts:
    """`Layouts` holds the layouts that one build of a model can be forked in.

    A model that may use the processed layout takes the loaded one too, from a seed whose rehearsal failed.
    """

    def __init__(self, model: nn.Module, device: torch.device, best: Layout) -> None:
        """Call on a model that has just been built. Raises ForkError if no layout fits it."""
        contents = walk_model(model)
        built = State(contents)
        self.processed = ProcessedLayout(model, device, built) if best == "processed" else None
        is_deferred = any(contents.tensors[name].is_meta for name in weight_names(contents))
        self.loaded = None if is_deferred else LoadedLayout(model, contents, built)
        if not (self.processed or self.loaded):
            raise ForkError(Reason.UNSUPPORTED_MODEL, _CREATES_WEIGHTS)
        self.placed: Layout | None = None
        """The layout of a fork that has written to the model."""
        self.refused = False
        """Whether a seed was turned down that a new build, in the loaded layout, might do without."""

    def __getitem__(self, name: Layout) -> LoadedLayout | ProcessedLayout:
        if name == "processed" and self.processed:
            return self.processed
        if name == "loaded" and self.loaded:
            return self.loaded
        detail = _CREATES_WEIGHTS if name == "loaded" else f"this replica cannot use the {name} layout"
        raise ForkError(Reason.UNSUPPORTED_MODEL, detail)

    def place(self, manifest: TensorManifest) -> Sequence[Extent]:
        """Return the memory that the manifest's storages are to fill."""
        layout = self[manifest.layout]
        refused_before, self.refused = self.refused, self.processed is not None
        if self.placed not in (None, manifest.layout):
            raise ForkError(Reason.TENSOR_MISMATCH, f"this replica has begun in the {self.placed} layout")
        if layout is self.processed:
            self.placed = manifest.layout  # Even a refusal may leave it changed.
        extents = layout.place(manifest)
        self.placed, self.refused = manifest.layout, refused_before
        return extents
