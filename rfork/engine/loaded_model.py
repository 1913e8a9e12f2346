"""What a load has learnt about one of a worker's models."""

import weakref
from dataclasses import dataclass

from torch import nn

from rfork.engine.inputs import Inputs
from rfork.engine.kept_weights import KeptWeights
from rfork.protocol.identity import Identity


@dataclass(eq=False)
class LoadedModel:
    """This class holds what a load has learnt about one of the worker's models."""

    model: "weakref.ref[nn.Module]"
    kept: KeptWeights
    inputs: Inputs
    identity: Identity
    """What a seed of the same weights offers."""
    traits: dict[str, str] | None
    """All that its weights depend on, apart from their values. None if that could not be worked out."""
