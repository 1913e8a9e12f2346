"""Attributes that a seed has and its replica would lack, as text that names values and never holds code.

A correction's key is a JSON pair: the path of an object, and the name of one of its attributes. Its value is
a plain value, `{"object": path}` for another part of the model, or `{}` for an attribute to remove.
"""

import json
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.weights import plain
from rfork.weights.attributes import assign_slot, takes_attribute
from rfork.weights.comparison import ABSENT, Comparison, slots_of
from rfork.weights.walk import Contents, Slot

_KEY = TypeAdapter(tuple[str, str])
_REFERENCE = TypeAdapter(dict[str, str])


def corrections_for(comparison: Comparison, copy: Contents) -> dict[str, str]:
    """What would make the copy equal. Raises ForkError for a difference that no correction can express."""
    paths = {id(value): path for path, value in reversed(_parts(copy).items())}
    corrections = {}
    for difference in comparison.differences:
        wanted, text = difference.wanted, None
        if wanted is ABSENT:
            text = "{}"
        elif plain.is_plain(wanted):
            text = plain.encode(wanted)
        elif (target := paths.get(id(comparison.counterparts.get(id(wanted), ABSENT)))) is not None:
            text = json.dumps({"object": target})
        if text is None or id(difference.owner) not in paths:
            raise ForkError(Reason.TENSOR_MISMATCH, f"a replica would not get {difference.path}")
        corrections[json.dumps([paths[id(difference.owner)], difference.name])] = text
    return corrections


def correct(contents: Contents, corrections: Mapping[str, str]) -> None:
    """Apply a seed's corrections, or raise ForkError."""
    parts = _parts(contents)
    for key, text in corrections.items():
        try:
            path, name = _KEY.validate_json(key)
            value = _decode(text, parts)
            owner = parts[path]
        except (ValidationError, KeyError):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's {key} has no place in this model") from None
        slot = slots_of(owner).get(name) or Slot(owner, name, None)
        if not _may_set(slot):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's {key} cannot be set in this model")
        _set(slot, value)


def _parts(contents: Contents) -> dict[str, object]:
    return {**contents.tensors, **contents.objects, **contents.owners}


def _decode(text: str, parts: Mapping[str, object]) -> object:
    if not text.startswith("{"):
        return plain.decode(text)
    reference = _REFERENCE.validate_json(text)
    return parts[reference["object"]] if reference else ABSENT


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
