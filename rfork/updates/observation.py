"""Telling whether a reload has left a model as a fresh load would, by looking at all that the model holds."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rfork.updates.compatibility import Outline
from rfork.weights import attributes, plain
from rfork.weights.extent import Extent
from rfork.weights.layouts.comparison import SCRATCH
from rfork.weights.layouts.state import values_of, walk_model
from rfork.weights.views import DTYPES

_PATTERN_ELEMENTS = 65521
_OFFSETS = 4096
_LARGEST_COPY_BYTES = 256 << 10
_HANDLE = "the handle "
_ADDRESSES = range(1 << 32, 1 << 48)
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


def made_up_tensors(
    outline: Outline, real: Mapping[str, torch.Tensor], variant: int, *, ties_head: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Finite values that differ in every tensor from those of another variant.

    The large ones are views of one buffer for each type, so a layer that is not built costs nothing.
    """
    largest: dict[str, int] = {}
    for dtype, shape in outline.values():
        largest[dtype] = max(largest.get(dtype, 0), torch.Size(shape).numel())
    buffers = {dtype: _noise(DTYPES[dtype], count + _OFFSETS, variant) for dtype, count in largest.items()}
    heads = {shape for name, (_, shape) in outline.items() if ties_head and name.endswith("lm_head.weight")}
    for name, (dtype, shape) in outline.items():
        offset = 0 if shape in heads else zlib.crc32(name.encode()) % (_OFFSETS // 64) * 64
        tensor = (
            real[name] if name in real else buffers[dtype][offset:][: torch.Size(shape).numel()].view(shape)
        )
        # `load_weights` may change what it is given, as it does some norms.
        yield name, tensor.clone() if name in real or tensor.nbytes <= _LARGEST_COPY_BYTES else tensor


def _noise(dtype: torch.dtype, count: int, variant: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(variant)
    values = torch.rand(_PATTERN_ELEMENTS, generator=generator, dtype=torch.float32, device="cpu")
    if dtype.is_floating_point and "float4" not in str(dtype):
        pattern = (0.25 + values / 2).to(dtype)
    elif dtype is torch.bool:
        pattern = values > 0.5
    else:  # Packed numbers, or exponents: these are near 1 as one.
        size = (_PATTERN_ELEMENTS * dtype.itemsize,)
        pattern = torch.randint(120, 128, size, generator=generator, dtype=torch.uint8, device="cpu")
    return pattern.view(torch.uint8).repeat(-(-count // _PATTERN_ELEMENTS)).view(dtype)


class ZeroedMemory(TorchFunctionMode):
    """While `ZeroedMemory` is entered, new tensors hold zeros, so that two builds of a model have the same padding."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _ALLOCATORS and type(result) is torch.Tensor and not result.is_meta:
            Extent(storage := result.untyped_storage(), 0, storage.nbytes()).as_bytes().zero_()
        return result


def plain_values(model: nn.Module) -> dict[str, str]:
    """Take them once the model has been built: counters and the like differ between two builds."""
    return attributes.encoded(walk_model(model))


class Observation:
    """`Observation` holds a digest of each tensor that a model can reach, and the plain values that loading has set."""

    def __init__(self, model: nn.Module, as_built: Mapping[str, str]) -> None:
        contents = walk_model(model)
        self.values = {
            path: plain.encode(slot.value)
            for path, slot in contents.plain.items()
            if plain.encode(slot.value) != as_built.get(path) and not path.endswith("_time")
            if not (type(slot.value) is int and slot.value in _ADDRESSES)
        }
        self.tensors = dict(contents.arrays)
        digests: dict[int, str] = {}
        for path, tensor in contents.tensors.items():
            if not (tensor.is_meta or SCRATCH.search(path.rpartition(".")[2])):
                self.tensors[path] = digests[id(tensor)] = digests.get(id(tensor)) or _digest(tensor)
        # While these live, no new kernel can get the address of an old one.
        self._kernels = [
            contents.owners.get(path.rpartition(".")[0])
            for path, digest in self.tensors.items()
            if digest.startswith(_HANDLE)
        ]

    def unlike(self, fresh: "Observation", before: "Observation") -> list[str]:
        """Return the paths at which this model, reloaded since `before`, differs from a `fresh` load of the same."""
        wrong = [
            path
            for path, value in fresh.values.items()
            if before.values.get(path) != value and self.values.get(path) != value
        ]
        for path, digest in fresh.tensors.items():
            ours, old = self.tensors.get(path), before.tensors.get(path)
            if digest.startswith(_HANDLE):  # A kernel keeps the weights behind it, so it has to be a new one.
                is_right = ours is not None and ours != old
            else:
                is_right = ours == digest or (ours is None and old == digest)
            if not is_right:
                wrong.append(path)
        return wrong


def _digest(tensor: torch.Tensor) -> str:
    if tensor.is_cpu and tensor.dtype is torch.int64 and not tensor.dim() and int(tensor) in _ADDRESSES:
        return f"{_HANDLE}{int(tensor)}"
    return values_of(tensor)
