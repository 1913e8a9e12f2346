"""Everything that a module holds, by path: also what hides in dicts, helper objects and closures."""

import functools
import logging
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

from rfork.errors import ForkError, Reason
from rfork.weights import plain
from rfork.weights.views import Kind

_MAX_OBJECTS = 2_000_000
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_NOT_STATE = (type, types.ModuleType, logging.Logger, bytes, str)
_FOREIGN_PACKAGES = ("threading", "concurrent.", "asyncio.", "torch.distributed", "torch._", "torch.optim")


@dataclass(slots=True)
class Slot:
    """`Slot` is a place that holds a value."""

    owner: Any
    key: Any
    value: Any


@dataclass
class Contents:
    """`Contents` holds what a walk has found, by path."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    kinds: dict[str, Kind] = field(default_factory=dict)
    plain: dict[str, Slot] = field(default_factory=dict)
    arrays: dict[str, str] = field(default_factory=dict)
    """Digests of NumPy values, which are compared and never moved."""
    tokens: dict[str, str] = field(default_factory=dict)
    """Enums and dtypes, as text."""
    objects: dict[str, Any] = field(default_factory=dict)
    """What each attribute refers to, if that is none of the above."""
    owners: dict[str, Any] = field(default_factory=dict)
    """What was entered, under the first path that reached it."""


def walk(root: nn.Module, skip_packages: tuple[str, ...] = ()) -> Contents:
    """Find all tensors and plain values that a module can reach.

    Objects of classes from `skip_packages` are not entered.
    """
    contents = Contents()
    pending: deque[tuple[str, Any]] = deque()
    seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being reused.

    def enter(path: str, value: Any) -> None:
        if id(value) not in seen:
            seen[id(value)] = value
            pending.append((path, value))

    for prefix, module in root.named_modules(remove_duplicate=False):
        enter(prefix, module)
        for name, kind, tensor in _registered(module):
            path = f"{prefix}.{name}" if prefix else name
            contents.tensors[path], contents.kinds[path] = tensor, kind
            if tensor.__dict__:
                enter(path, tensor)
    registered = set(map(id, contents.tensors.values()))

    while pending:
        prefix, owner = pending.popleft()
        contents.owners[prefix] = owner
        if len(seen) > _MAX_OBJECTS:
            raise ForkError(
                Reason.UNSUPPORTED_MODEL, f"the model refers to too many objects, such as {prefix}"
            )
        for name, holder, key, value in children(owner, registered):
            path = f"{prefix}.{name}" if prefix else name
            if plain.is_plain(value):
                contents.plain[path] = Slot(holder, key, value)
            elif isinstance(value, torch.Tensor):
                if id(value) not in registered:
                    while path in contents.tensors:
                        path += "'"
                    contents.tensors[path], contents.kinds[path] = value, "tensor"
                    enter(path, value)
            elif digest := digest_array(value):
                contents.arrays[path] = digest
            elif isinstance(value, Enum | torch.dtype):
                contents.tokens[path] = str(value)
            elif is_entered(value, skip_packages):
                contents.objects[path] = value
                enter(path, value)
    return contents


def is_entered(value: object, skip_packages: tuple[str, ...]) -> bool:
    """Return whether an object may hold the module's state, rather than the process's."""
    foreign = str(type(value).__module__).startswith(_FOREIGN_PACKAGES + skip_packages)
    return not foreign and not isinstance(value, _NOT_STATE)


def digest_array(value: object) -> str | None:
    """Return a digest of a NumPy value. It returns None for anything else."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return f"{value.dtype}{value.shape}:{xxh3_64_hexdigest(value.tobytes())}"
    return None


def _registered(module: nn.Module) -> Iterator[tuple[str, Kind, torch.Tensor]]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, "parameter" if type(parameter) is nn.Parameter else "custom_parameter", parameter
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield name, "transient_buffer" if name in module._non_persistent_buffers_set else "buffer", buffer


def children(owner: Any, known: Container[int] = ()) -> Iterator[tuple[str, Any, Any, Any]]:
    """Name, holder, key and value of each thing that `owner` refers to, but a module's tensors of `known` id."""
    if isinstance(owner, dict | types.MappingProxyType):
        yield from _items(owner)
    elif isinstance(owner, list | tuple | deque | set | frozenset):
        yield from _items(dict(enumerate(owner)), owner)
    elif isinstance(owner, types.FunctionType):
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:
                continue  # Not assigned yet.
            yield f"<{name}>", cell, "cell_contents", value
        yield from _attributes(owner, ("__defaults__", "__kwdefaults__"))
    elif isinstance(owner, types.MethodType | types.BuiltinMethodType):
        yield from _attributes(owner, ("__self__", "__func__"))
        return
    elif isinstance(owner, functools.partial):
        yield from _attributes(owner, ("func", "args", "keywords"))

    is_module = isinstance(owner, nn.Module)
    state = vars(owner) if type(owner).__dictoffset__ else {}
    for name, value in list(state.items()):
        if not (is_module and name in _MODULE_INTERNALS):
            yield str(name), owner, name, value
    if is_module:
        members = owner._parameters | owner._buffers | owner._modules
        yield from _items(
            {key: value for key, value in members.items() if id(value) not in known}, members, True
        )
        # Hooks go by position: their keys are counters.
        hooks = [hook for table in _HOOKS for hook in state[table].values()]
        yield from ((f"<hook {index}>", None, None, hook) for index, hook in enumerate(hooks))
    else:
        yield from _attributes(owner, _slot_names(type(owner)))  # type: ignore[arg-type]


def _items(mapping: Mapping[Any, Any], holder: Any = None, skip_none: bool = False) -> Iterator[Any]:
    for index, (key, value) in enumerate(list(mapping.items())):
        if value is not None or not skip_none:
            name = str(key) if type(key) in plain.SCALARS else f"<{index}>"
            yield name, mapping if holder is None else holder, key, value


def _attributes(owner: Any, names: Iterable[str]) -> Iterator[Any]:
    for name in names:
        if (value := getattr(owner, name, None)) is not None:
            yield name, owner, name, value


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
