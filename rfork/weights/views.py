"""Where tensors lie in a payload's segments, and how."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Literal, NamedTuple, Self, TypeVar

import numpy as np
import torch
from pydantic import Field

from rfork.payload.chunks import Mask
from rfork.payload.table import Table, check_equally_long
from rfork.protocol.messages import MAX_STORAGES

Kind = Literal["parameter", "custom_parameter", "buffer", "transient_buffer", "tensor"]

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Size = Annotated[int, Field(ge=0, lt=1 << 44)]
Name = Annotated[str, Field(max_length=4096)]
_Sizes = Annotated[tuple[Size, ...], Field(max_length=64)]
_Value = TypeVar("_Value")


class Form(NamedTuple):
    """A form is what a tensor is, apart from its name and its place. A model's many tensors have few forms."""

    kind: Kind
    dtype: Name
    shape: _Sizes
    stride: _Sizes

    @property
    def span(self) -> int:
        """Return the bytes from a tensor's first to just past its last."""
        return 0 if 0 in self.shape else reach(self.shape, self.stride) * DTYPES[self.dtype].itemsize


class View(NamedTuple):
    """`View` is one tensor: where in a segment it lies, and how."""

    name: str
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    storage: int | None
    """None for a tensor with no elements."""
    offset: int
    """In bytes."""

    @property
    def numel(self) -> int:
        """Return its number of elements."""
        return math.prod(self.shape)


@dataclass
class Views(Table[View]):
    """`Views` holds the `View` of each of a set of tensors."""

    names: Annotated[list[Name], Field(max_length=2 * MAX_STORAGES)]
    forms: list[Form]
    """Each one once, in the order in which they occur."""
    form_numbers: list[Size]
    """The place of each tensor's form among those."""
    storages: list[Size | None]
    offsets: list[Size]

    def __post_init__(self) -> None:
        check_equally_long(self.names, self.form_numbers, self.storages, self.offsets)

    @classmethod
    def of(cls, views: Iterable[View]) -> Self:
        """Return a table of these rows."""
        names, *parts, storages, offsets = [*map(list, zip(*views, strict=True))] or [
            [] for _ in View._fields
        ]
        forms, numbers = numbered(map(Form, *parts))
        return cls(names, forms, numbers, storages, offsets)

    def __len__(self) -> int:
        return len(self.names)

    def check_fill(self, sizes: list[int]) -> None:
        """Raise ValueError unless these are tensors that lie in segments of these sizes, and reach each one's end."""
        if len(set(self.names)) != len(self.names):
            raise ValueError("a tensor is listed twice")
        if set(self.form_numbers) != set(range(len(self.forms))):
            raise ValueError("the forms are not those of the tensors")
        spans = np.array([self._checked_span(number) for number in range(len(self.forms))], np.int64)
        spans = spans[np.array(self.form_numbers, np.int64)]
        storages = np.array([-1 if storage is None else storage for storage in self.storages], np.int64)
        self._refuse((storages < 0) != (spans == 0), "has no storage to match its shape")
        ends, limits = spans + np.array(self.offsets, np.int64), np.array([*sizes, 0], np.int64)
        self._refuse(
            (spans > 0) & (ends > limits[storages.clip(max=len(sizes))]), "reaches outside its storage"
        )
        reached = np.zeros(len(limits), np.int64)
        np.maximum.at(reached, storages, ends)
        if (reached != limits)[:-1].any():
            raise ValueError("a storage is longer than the tensors on it")

    def _checked_span(self, number: int) -> int:
        form = self.forms[number]
        if form.dtype not in DTYPES or len(form.shape) != len(form.stride):
            problem = "has an unknown dtype, or strides that do not fit its shape"
        elif math.prod(size or 1 for size in form.shape) >= 1 << 56:
            problem = "has too many elements"
        else:
            return min(form.span, 1 << 62)  # No storage is that long.
        raise ValueError(f"{self.names[self.form_numbers.index(number)]} {problem}")

    def _refuse(self, is_wrong: Mask, problem: str) -> None:
        if is_wrong.any():
            raise ValueError(f"{self.names[is_wrong.argmax()]} {problem}")

    def _make_rows(self) -> Iterable[View]:
        columns = zip(self.names, self.form_numbers, self.storages, self.offsets, strict=True)
        return (View(name, *self.forms[number], storage, offset) for name, number, storage, offset in columns)


def numbered(values: Iterable[_Value]) -> tuple[list[_Value], list[int]]:
    """Return the distinct values in the order in which they occur, and the place of each value among those."""
    places: dict[_Value, int] = defaultdict(count().__next__)
    numbers = list(map(places.__getitem__, values))
    return list(places), numbers


def reach(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """Return the number of elements from a non-empty tensor's first to just past its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Return whether its elements follow each other in row-major order."""
    expected = 1
    for size, step in zip(reversed(shape), reversed(stride), strict=True):
        if size != 1 and step != expected:
            return 0 in shape
        expected *= size
    return True
