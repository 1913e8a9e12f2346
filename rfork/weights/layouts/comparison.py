"""Where two builds of one model differ, found by walking them side by side."""

import re
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import nn

from rfork.weights import plain
from rfork.weights.inventory import why_unmovable
from rfork.weights.layouts.state import memory_of, values_of
from rfork.weights.walk import Contents, Slot, children, digest_array, is_entered

SCRATCH = re.compile("workspace|scratch")
"""Names of tensors that hold nothing between two steps."""


class Absent(Enum):
    """`Absent` stands for the value of an attribute that is not there."""

    ABSENT = "absent"


ABSENT = Absent.ABSENT


@dataclass(frozen=True)
class Difference:
    """`Difference` is an attribute of the copy that is not as in the original."""

    path: str
    owner: object
    name: str
    wanted: object
    """The original's value."""


def slots_of(owner: object) -> dict[str, Slot]:
    """Return all that `owner` holds, by name."""
    slots = {name: Slot(holder, key, value) for name, holder, key, value in children(owner)}
    if isinstance(owner, nn.Module):
        registered = owner._parameters | owner._buffers | owner._modules
        slots |= {name: Slot(owner, name, value) for name, value in registered.items()}
    elif isinstance(owner, nn.Parameter):
        slots["requires_grad"] = Slot(owner, "requires_grad", owner.requires_grad)
    return slots


class Baseline:
    """`Baseline` says what a constructor set.

    Two builds may differ in that: counters, handles and memory never written.
    """

    def __init__(self, contents: Contents, weights: list[str]) -> None:
        self._weights = {memory_of(contents.tensors[name]) for name in weights}
        self._digests: dict[int, str] = {}
        self._owners = {
            id(owner): (_is_it(owner), {name: self._mark(s.value) for name, s in slots_of(owner).items()})
            for owner in contents.owners.values()
        }
        self._digests.clear()

    def still_holds(self, owner: object, name: str, value: object) -> bool:
        """Return whether this attribute is as it was built. Never so for a weight."""
        if id(owner) not in self._owners:
            return False
        is_it, marks = self._owners[id(owner)]
        built = marks.get(name, self._mark(ABSENT))
        return is_it(owner) and built is not None and built == self._mark(value)

    def _mark(self, value: object) -> str | None:
        if not isinstance(value, torch.Tensor):
            return _text(value) or str(id(value))
        if memory_of(value) in self._weights:
            return None
        if id(value) not in self._digests:
            self._digests[id(value)] = values_of(value)
        return self._digests[id(value)]


class Comparison:
    """A comparison sets a copy that computes with the original's very weights against that original."""

    def __init__(
        self,
        original: nn.Module,
        copy: nn.Module,
        baselines: Sequence[Baseline],
        skip_packages: tuple[str, ...],
    ) -> None:
        self._baselines = baselines
        self._skip_packages = skip_packages
        self._weights = {memory_of(tensor) for tensor in (*original.parameters(), *original.buffers())}
        self.counterparts: dict[int, object] = {}
        """The copy's object for each of the original's, by id."""
        self._pending: deque[tuple[str, object, object]] = deque()
        self._seen: set[tuple[int, int]] = set()
        copies = dict(copy.named_modules(remove_duplicate=False))
        for path, module in original.named_modules(remove_duplicate=False):
            if type(copies.get(path)) is type(module):
                self._enter(path, module, copies[path])
        self.differences = list(self._compare())

    def _enter(self, path: str, ours: object, theirs: object) -> None:
        self.counterparts.setdefault(id(ours), theirs)
        if (id(ours), id(theirs)) not in self._seen:
            self._seen.add((id(ours), id(theirs)))
            self._pending.append((path, ours, theirs))

    def _compare(self) -> Iterator[Difference]:
        while self._pending:
            prefix, ours, theirs = self._pending.popleft()
            sides = [{name: slot.value for name, slot in slots_of(owner).items()} for owner in (ours, theirs)]
            for name in sides[0] | sides[1]:
                wanted, found = (side.get(name, ABSENT) for side in sides)
                path = f"{prefix}.{name}" if prefix else name
                if wanted is found:
                    self.counterparts.setdefault(id(wanted), found)
                    continue
                as_built = (
                    baseline.still_holds(owner, name, value)
                    for baseline, owner, value in zip(
                        self._baselines, (ours, theirs), (wanted, found), strict=True
                    )
                )
                if not self._agree(path, wanted, found, as_built):
                    yield Difference(path, theirs, name, wanted)

    def _agree(self, path: str, wanted: object, found: object, as_built: Iterator[bool]) -> bool:
        """For objects with contents, only so far: the contents are compared later."""
        if type(wanted) is not type(found):
            return all(as_built)
        if isinstance(wanted, torch.Tensor) and isinstance(found, torch.Tensor):
            self._enter(path, wanted, found)
            return self._tensors_agree(path, wanted, found) or all(as_built)
        if (text := _text(wanted)) or _text(found):
            return text == _text(found) or all(as_built)
        if isinstance(wanted, nn.Module) and self.counterparts.get(id(wanted), found) is not found:
            return all(as_built)
        if isinstance(wanted, types.FunctionType) and wanted.__code__ is not getattr(found, "__code__", None):
            return all(as_built)
        if is_entered(wanted, self._skip_packages):
            self._enter(path, wanted, found)
            if isinstance(wanted, dict | list | tuple | set | frozenset) or slots_of(wanted):
                return True
        # Nothing shows what it holds. So the copy must have made one where the original did.
        return len(set(as_built)) == 1

    def _tensors_agree(self, path: str, wanted: torch.Tensor, found: torch.Tensor) -> bool:
        if wanted.is_meta and found.is_meta:
            return _geometry(wanted) == _geometry(found)
        if why_unmovable(wanted) or why_unmovable(found) or _geometry(wanted) != _geometry(found):
            return False
        if wanted.data_ptr() == found.data_ptr() or not wanted.numel():
            return True
        if isinstance(wanted, nn.Parameter) and memory_of(wanted) in self._weights:
            return False
        return bool(SCRATCH.search(path.rpartition(".")[2])) or values_of(wanted) == values_of(found)


def _is_it(owner: object) -> Callable[[object], bool]:
    """Tells an object from a later one with its id, without keeping it alive."""
    kind = type(owner)
    if not kind.__weakrefoffset__:
        return lambda other: type(other) is kind
    reference = weakref.ref(owner)
    return lambda other: reference() is other


def _text(value: object) -> str | None:
    """The whole of a value that has no parts to walk."""
    if plain.is_plain(value):
        return plain.encode(value)
    if isinstance(value, Enum | torch.dtype | torch.device | torch.Size | bytes | range | slice | type):
        return repr(value)
    return digest_array(value)


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, tensor.device, tensor.shape, tensor.numel() and strides
