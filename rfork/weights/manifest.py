"""The manifest: storages with their digests, and the views on them. It holds no addresses."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import numpy.typing as npt
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rfork.collector import collector_paused
from rfork.errors import ForkError, Reason, first_problem
from rfork.payload.chunks import Chunks
from rfork.payload.identity import Identity
from rfork.protocol.messages import MAX_CHUNKS, MAX_MANIFEST_BYTES, MAX_STORAGES, Layout

Algorithm = Literal["xxh3", "prime_sums", "sums"]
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
class Storage:
    nbytes: Annotated[int, Field(gt=0, lt=1 << 44)]
    on_accelerator: bool
    """Where the model keeps it, wherever a seed may hold it."""
    digests: Annotated[str, Field(pattern="^[0-9a-f]*$")]
    """Sixteen hex digits a chunk."""


@dataclass(slots=True)
class View:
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
        return math.prod(self.shape)


class ExtraState(BaseModel):
    """Of a module that has its own ways of saving or loading its state dict."""

    version: Literal[1] = 1
    entries: dict[_Name, str]
    """Those that are not its tensors, as JSON."""
    attributes: _Name
    """A digest of its plain values, which its hooks may have set."""


def reach(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """Elements from a non-empty tensor's first to just past its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for size, step in zip(reversed(shape), reversed(stride), strict=True):
        if size != 1 and step != expected:
            return 0 in shape
        expected *= size
    return True


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    identity: Identity
    layout: Layout
    algorithm: Algorithm
    chunk_size: Annotated[int, Field(ge=1 << 12, le=1 << 30)]
    storages: Annotated[list[Storage], Field(max_length=MAX_STORAGES)]
    views: Annotated[list[View], Field(max_length=4 * MAX_STORAGES)]
    attributes: dict[_Name, str] = {}
    """Plain Python values that loading set, by path, as JSON."""
    derived_attributes: dict[_Name, str] = {}
    """Those that post-processing set."""
    witnesses: dict[_Name, _Name] = {}
    """Digests of values that are not moved, but must come out equal on the replica."""
    checkpoint_dtypes: dict[_Name, _Name] = {}
    """What vLLM learns from the checkpoint's headers, for a replica that has no files."""
    extra_state: ExtraState | None = None

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        counts = [-(-storage.nbytes // self.chunk_size) for storage in self.storages]
        if sum(counts) > MAX_CHUNKS:
            raise ValueError(f"more than {MAX_CHUNKS} chunks")
        if any(len(s.digests) != 16 * count for s, count in zip(self.storages, counts, strict=True)):
            raise ValueError("a storage does not have one digest a chunk")
        if len({view.name for view in self.views}) != len(self.views):
            raise ValueError("a tensor is listed twice")
        ends = [0] * len(self.storages)
        for view in self.views:
            if view.dtype not in DTYPES or len(view.shape) != len(view.stride):
                raise ValueError(f"{view.name} has an unknown dtype, or strides that do not fit its shape")
            if (view.storage is None) != (0 in view.shape) or (view.storage or 0) >= max(len(ends), 1):
                raise ValueError(f"{view.name} has no storage to match its shape")
            if math.prod(size or 1 for size in view.shape) >= 1 << 56:
                raise ValueError(f"{view.name} has too many elements")
            if view.storage is not None:
                end = view.offset + reach(view.shape, view.stride) * DTYPES[view.dtype].itemsize
                if not ends or end > self.storages[view.storage].nbytes:
                    raise ValueError(f"{view.name} reaches outside its storage")
                ends[view.storage] = max(ends[view.storage], end)
        if ends != [storage.nbytes for storage in self.storages]:
            raise ValueError("a storage is longer than the tensors on it")
        return self

    @classmethod
    @collector_paused()
    def parse(cls, body: bytes, fingerprint: str) -> Self:
        if fingerprint_of(body) != fingerprint:
            raise ForkError(
                Reason.BAD_MANIFEST, "the manifest does not match the fingerprint in the seed's offer"
            )
        try:
            manifest = cls.model_validate_json(body)
        except ValidationError as error:
            raise ForkError(Reason.BAD_MANIFEST, f"malformed manifest: {first_problem(error)}") from None
        vars(manifest).update(body=body, fingerprint=fingerprint)  # Passed on to others byte for byte.
        return manifest

    @cached_property
    def body(self) -> bytes:
        # Leaving it out keeps the fingerprint that earlier releases give the same weights.
        body = self.model_dump_json(exclude=None if self.extra_state else {"extra_state"}).encode()
        if len(body) > MAX_MANIFEST_BYTES:
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"the manifest is over {MAX_MANIFEST_BYTES >> 20} MiB")
        return body

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.body)

    @cached_property
    def nbytes(self) -> int:
        return sum(storage.nbytes for storage in self.storages)

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks([storage.nbytes for storage in self.storages], self.chunk_size)

    @cached_property
    def digests(self) -> npt.NDArray[np.uint64]:
        """One for each chunk."""
        raw = bytes.fromhex("".join(storage.digests for storage in self.storages))
        return np.frombuffer(raw, ">u8").astype(np.uint64)

    @cached_property
    def views_by_storage(self) -> list[list[View]]:
        grouped: list[list[View]] = [[] for _ in self.storages]
        for view in self.views:
            if view.storage is not None:
                grouped[view.storage].append(view)
        return grouped


def fingerprint_of(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:32]
