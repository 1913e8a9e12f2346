"""Plain Python values that come from the weights, such as a scale kept as a float."""

from collections.abc import Callable, Mapping
from typing import Any

from rfork.errors import ForkError, Reason
from rfork.weights import plain
from rfork.weights.walk import Contents, Slot


def encoded(contents: Contents) -> dict[str, str]:
    """Return every plain value, by path, as JSON."""
    return {path: plain.encode(slot.value) for path, slot in contents.plain.items()}


def floats(contents: Contents) -> dict[str, str]:
    """Return the plain values that hold a float."""
    return {path: plain.encode(s.value) for path, s in contents.plain.items() if plain.holds(float, s.value)}


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `after` that are new or differ."""
    return {path: value for path, value in after.items() if before.get(path) != value}


def plan_assignment(contents: Contents, attributes: Mapping[str, str]) -> Callable[[], None]:
    """Check that the seed's values can be set here, and return what sets them."""
    slots = []
    for path, text in attributes.items():
        slot = contents.plain.get(path)
        if slot is not None and plain.encode(slot.value) == text:
            continue
        slot = slot or _new_slot(contents, path)
        if slot is None or not (isinstance(slot.owner, dict | list) or takes_attribute(slot)):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's value of {path} has no place in this model")
        slots.append((slot, plain.decode(text)))

    def assign() -> None:
        for slot, value in slots:
            assign_slot(slot, value)

    return assign


def check_witnesses(expected: Mapping[str, str], found: Callable[[str], str | None]) -> None:
    """Raise ForkError unless each value that is not moved has the seed's digest."""
    for path, digest in expected.items():
        if found(path) != digest:
            raise ForkError(Reason.TENSOR_MISMATCH, f"{path} cannot be moved, and differs from the seed's")


def takes_attribute(slot: Slot) -> bool:
    """Return whether a peer may set this attribute."""
    return (
        isinstance(slot.key, str) and not slot.key.startswith("__") and slot.key not in ("args", "keywords")
    )


def _new_slot(contents: Contents, path: str) -> Slot | None:
    """A peer may add a value, but never replace a method, a tensor or another object with one."""
    owner_path, _, key = path.rpartition(".")
    owner = contents.owners.get(owner_path)
    if isinstance(owner, dict):
        return None if key in owner else Slot(owner, key, None)
    if hasattr(owner, "__dict__") and key.isidentifier() and plain.is_plain(getattr(owner, key, None)):
        return None if isinstance(getattr(type(owner), key, None), property) else Slot(owner, key, None)
    return None


def assign_slot(slot: Slot, value: Any) -> None:
    """Put a value into a container or an attribute."""
    if type(slot.value) is type(value) and isinstance(value, dict | list | set):
        # In place, since other objects may share the container.
        slot.value.clear()
        (slot.value.extend if isinstance(value, list) else slot.value.update)(value)
    elif isinstance(slot.owner, dict | list):
        slot.owner[slot.key] = value
    else:
        object.__setattr__(slot.owner, slot.key, value)
