"""Attributes that a seed has and its replica would lack, as text that names values and never holds code.

A correction's key is a JSON pair: the path of an object, and the name of one of its attributes. Its value is
a plain value, `{"object": path}` for another part of the model, with a `method` for one of its weight loaders,
`{"tensor": ...}` for a small tensor, or `{}` for an attribute to remove.
"""

import json
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Annotated

import torch
from pydantic import BaseModel, Field, TypeAdapter
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.weights import plain
from rfork.weights.attributes import assign_slot, takes_attribute
from rfork.weights.inventory import why_unmovable
from rfork.weights.layouts.comparison import ABSENT, Comparison, slots_of
from rfork.weights.state_entries import EntryCodec
from rfork.weights.walk import Contents, Slot

_KEY = TypeAdapter(tuple[str, str])
_MAX_TENSOR_BYTES = 256
# The only methods that a peer may name. They run when the weights are reloaded.
_LOADER = "weight_loader"


class _Value(BaseModel):
    object: str | None = None
    method: Annotated[str, Field(pattern=f"{_LOADER}$")] | None = None
    tensor: str | None = None
    on_accelerator: bool | None = None


def corrections_for(comparison: Comparison, copy: Contents) -> dict[str, str]:
    """Return what would make the copy equal. It raises ForkError for a difference that no correction can express."""
    parts = _parts(copy)
    paths = {id(part): path for path, part in reversed(parts.items())}
    by_class = {type(part): path for path, part in parts.items()}

    def path_of(original: object) -> str | None:
        return paths.get(id(comparison.counterparts.get(id(original), ABSENT)))

    def encode(wanted: object) -> _Value | None:
        name = getattr(wanted, "__name__", "")
        if wanted is ABSENT:
            return _Value()
        if type(wanted) is torch.Tensor and not why_unmovable(wanted) and wanted.nbytes <= _MAX_TENSOR_BYTES:
            return _Value(tensor=EntryCodec().encode(name, wanted), on_accelerator=not wanted.is_cpu)
        if isinstance(wanted, MethodType) and name.endswith(_LOADER):
            path = path_of(wanted.__self__)
        elif isinstance(wanted, FunctionType) and name.endswith(_LOADER):  # A static method.
            path = next(
                (path for kind, path in by_class.items() if getattr(kind, name, None) is wanted), None
            )
        else:
            path, name = path_of(wanted), None
        return None if path is None else _Value(object=path, method=name)

    corrections = {}
    for difference in comparison.differences:
        if plain.is_plain(difference.wanted):
            text = plain.encode(difference.wanted)
        else:
            value = encode(difference.wanted)
            text = value.model_dump_json(exclude_none=True) if value else ""
        if not text or id(difference.owner) not in paths:
            raise ForkError(Reason.TENSOR_MISMATCH, f"a replica would not get {difference.path}")
        corrections[json.dumps([paths[id(difference.owner)], difference.name])] = text
    return corrections


def correct(contents: Contents, corrections: Mapping[str, str], device: torch.device) -> None:
    """Apply a seed's corrections, or raise ForkError."""
    parts = _parts(contents)
    for key, text in corrections.items():
        try:
            path, name = _KEY.validate_json(key)
            value = _decode(text, parts, device)
            owner = parts[path]
        except (ValueError, KeyError, AttributeError):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's {key} has no place in this model") from None
        slot = slots_of(owner).get(name) or Slot(owner, name, None)
        if not _may_set(slot):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's {key} cannot be set in this model")
        _set(slot, value)


def _parts(contents: Contents) -> dict[str, object]:
    return {**contents.tensors, **contents.objects, **contents.owners}


def _decode(text: str, parts: Mapping[str, object], device: torch.device) -> object:
    if not text.startswith("{"):
        return plain.decode(text)
    value = _Value.model_validate_json(text)
    if value.tensor:
        return (
            EntryCodec().decode("a small tensor", value.tensor).to(device if value.on_accelerator else "cpu")
        )
    if value.object is None:
        return ABSENT
    return getattr(parts[value.object], value.method) if value.method else parts[value.object]


def _may_set(slot: Slot) -> bool:
    """A peer may not hide a method or call a property."""
    if isinstance(slot.owner, dict | list):
        return isinstance(slot.owner, dict) or isinstance(slot.key, int)
    inherited = getattr(type(slot.owner), str(slot.key), None)
    return takes_attribute(slot) and not callable(inherited) and not isinstance(inherited, property)


def _set(slot: Slot, value: object) -> None:
    owner, key = slot.owner, slot.key
    if isinstance(owner, nn.Module) and key not in vars(owner) and hasattr(owner, key):
        if value is None:
            return setattr(owner, key, None)
        for table in (owner._parameters, owner._buffers, owner._modules):
            table.pop(key, None)
    if value is ABSENT:
        (owner if isinstance(owner, dict) else vars(owner)).pop(key, None)
    else:
        # Only a plain container may be refilled in place.
        assign_slot(slot if plain.is_plain(value) else Slot(owner, key, None), value)
