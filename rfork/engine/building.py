"""What every engine's builder needs in order to throw a model away, and to build the same one again."""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import nn


def remember(*tables: MutableMapping[Any, Any]) -> Callable[[], None]:
    """Return a function that puts these global tables, and torch's random generators, back as they are now.

    A second build must draw the random values that the first did.
    """
    entries = list(map(dict, tables))
    generators = [torch.default_generator, *torch.cuda.default_generators]
    draws = [generator.get_state() for generator in generators]

    def restore() -> None:
        for table, before in zip(tables, entries, strict=True):
            table.clear()
            table.update(before)
        for generator, state in zip(generators, draws, strict=True):
            generator.set_state(state)

    return restore


def take_apart(model: nn.Module, shared: Iterable[nn.Module]) -> None:
    """Drop a model's tensors, but not those of `shared` modules. A cache or a hook may still refer to a module."""
    kept = {module for each in shared for module in each.modules()}
    for module in set(model.modules()) - kept:
        for table in (module._parameters, module._buffers, module._modules):
            table.clear()
