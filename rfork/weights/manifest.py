"""The kind of payload that holds tensors: the views on its segments, and a model's other state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self, cast

import torch
from pydantic import Field, model_validator

from rfork.payload import Digests, Integers, Manifest, Segments
from rfork.payload.manifest import Array
from rfork.protocol.messages import MAX_STORAGES
from rfork.util.parsing import PeerInput
from rfork.weights.digests import digest_chunks
from rfork.weights.extent import Extent, finish_device_work

Kind = Literal["parameter", "custom_parameter", "buffer", "transient_buffer", "tensor"]

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_Size = Annotated[int, Field(ge=0, lt=1 << 44)]
_Sizes = Annotated[tuple[_Size, ...], Field(max_length=64)]
_Name = Annotated[str, Field(max_length=4096)]


@dataclass(slots=True)
class View:
    """`View` is one tensor: where in a segment it lies, and how."""

    name: _Name
    kind: Kind
    dtype: _Name
    shape: _Sizes
    stride: _Sizes
    storage: _Size | None
    """None for a tensor with no elements."""
    offset: _Size
    """In bytes."""

    @property
    def numel(self) -> int:
        """Return its number of elements."""
        return math.prod(self.shape)


class ExtraState(PeerInput):
    """`ExtraState` describes a module that has its own ways of saving or loading its state dict."""

    version: Literal[1] = 1
    entries: dict[_Name, str]
    """Those that are not its tensors, as JSON."""
    attributes: _Name
    """A digest of its plain values, which its hooks may have set."""


class AfterProcessing(PeerInput):
    """This class lists the segments that a seed cannot offer from its model, so that a replica keeps no others."""

    freed: Annotated[list[_Size], Field(max_length=MAX_STORAGES)]
    overwritten: Annotated[list[_Size], Field(max_length=MAX_STORAGES)]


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


def _checked_span(view: View) -> int:
    """Bytes from a peer's tensor's first to just past its last. Raises ValueError if it can be no tensor."""
    if view.dtype not in DTYPES or len(view.shape) != len(view.stride):
        raise ValueError(f"{view.name} has an unknown dtype, or strides that do not fit its shape")
    if math.prod(size or 1 for size in view.shape) >= 1 << 56:
        raise ValueError(f"{view.name} has too many elements")
    return 0 if 0 in view.shape else reach(view.shape, view.stride) * DTYPES[view.dtype].itemsize


class TensorManifest(Manifest):
    """A tensor manifest describes a module's weights, or a checkpoint's tensors. Its segments are extents."""

    views: Annotated[list[View], Field(max_length=4 * MAX_STORAGES)]
    attributes: dict[_Name, str] = Field(default={})
    """Plain Python values that loading set, by path, as JSON."""
    derived_attributes: dict[_Name, str] = Field(default={})
    """Those that post-processing set."""
    shrunk: Annotated[list[_Name], Field(max_length=4 * MAX_STORAGES)] = Field(default=[])
    """Parameters that post-processing made smaller, and left in the memory that a reload will need again."""
    witnesses: dict[_Name, _Name] = Field(default={})
    """Digests of values that are not moved, but must come out equal on the replica."""
    checkpoint_dtypes: dict[_Name, _Name] = Field(default={})
    """What vLLM learns from the checkpoint's headers, for a replica that has no files."""
    extra_state: ExtraState | None = None
    after_processing: AfterProcessing | None = None
    """In the loaded layout, what the first seed saw post-processing do."""

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        if len({view.name for view in self.views}) != len(self.views):
            raise ValueError("a tensor is listed twice")
        ends, sizes = [0] * len(self.storages), [storage.nbytes for storage in self.storages]
        spans: dict[tuple[object, ...], int] = {}  # Most tensors have the form of an earlier one.
        for view in self.views:
            form, storage = (view.dtype, view.shape, view.stride), view.storage
            if (span := spans.get(form)) is None:
                span = spans[form] = _checked_span(view)
            if (storage is None) != (span == 0):
                raise ValueError(f"{view.name} has no storage to match its shape")
            if storage is not None:
                if storage >= len(sizes) or (end := view.offset + span) > sizes[storage]:
                    raise ValueError(f"{view.name} reaches outside its storage")
                if end > ends[storage]:
                    ends[storage] = end
        if ends != sizes:
            raise ValueError("a storage is longer than the tensors on it")
        return self

    @cached_property
    def views_by_storage(self) -> list[list[View]]:
        """Return the tensors in each segment."""
        grouped: list[list[View]] = [[] for _ in self.storages]
        for view in self.views:
            if view.storage is not None:
                grouped[view.storage].append(view)
        return grouped

    def take_digests(self, segments: Segments, ids: Integers) -> Digests:
        return digest_chunks(cast(Mapping[int, Extent], segments), self.chunks, ids, self.algorithm)

    def wait_for_device(self, segments: Segments) -> None:
        finish_device_work(cast(Mapping[int, Extent], segments).values())

    def name_of(self, storage: int) -> str:
        return self.views_by_storage[storage][0].name

    def arrays(self) -> Iterator[Array]:
        for view in self.views:
            if view.storage is None or is_contiguous(view.shape, view.stride):
                yield Array(view.name, view.shape, DTYPES[view.dtype].itemsize, view.storage, view.offset)
