"""Values of a state dict that are not the module's own tensors, as JSON. Nothing is pickled."""

import base64
import json
import math
from collections import OrderedDict
from typing import Any

import torch

from rfork.errors import ForkError, Reason
from rfork.weights import plain
from rfork.weights.digests import digest_tensor
from rfork.weights.inventory import why_unmovable
from rfork.weights.views import DTYPE_NAMES, DTYPES

OPAQUE = '["opaque"]'
"""Stands for a value that can be neither moved nor compared."""

_INLINE_BYTES = 1 << 20
_MAPPINGS = (dict, OrderedDict)
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_MAPPINGS, list, tuple, set, frozenset, torch.Size)
}


class EntryCodec:
    """An entry codec turns the entries of a state dict into text and back.

    A large tensor travels as its digest, so it decodes only where an equal one has been encoded.
    """

    def __init__(self) -> None:
        self._large: dict[str, torch.Tensor] = {}
        self._devices: dict[str, list[torch.device]] = {}
        self._current: list[torch.device] = []

    def encode(self, name: str, value: object) -> str:
        """Return the value as text, or OPAQUE."""
        self._current = self._devices[name] = []
        try:
            return json.dumps(self._tagged(value))
        except (TypeError, RecursionError):
            return OPAQUE

    def decode(self, name: str, text: str) -> Any:
        """Return the value that a text stands for.

        Tensors land on the devices of those that were encoded under this name, or else on the host.
        """
        self._current = list(self._devices.get(name, ()))
        try:
            return self._untagged(json.loads(text))
        except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
            raise ForkError(
                Reason.TENSOR_MISMATCH,
                f"{name} differs from the seed's, which is too large to move or malformed",
            ) from error

    def _tagged(self, value: Any) -> Any:
        kind = type(value)
        if kind in plain.SCALARS:
            return value
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, torch.Tensor) and not why_unmovable(value):
            if value.nbytes > _INLINE_BYTES:
                self._large[digest := digest_tensor(value)] = value
                return ["large", digest]
            self._current.append(value.device)
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            flat.view(value.shape).copy_(value.detach())
            raw = flat.view(torch.uint8).numpy().tobytes()
            return ["tensor", [DTYPE_NAMES[value.dtype], list(value.shape), base64.b64encode(raw).decode()]]
        if kind not in _CONTAINERS.values():
            raise TypeError(kind)
        items = [self._tagged(item) for item in (value.items() if kind in _MAPPINGS else value)]
        return [kind.__name__, sorted(items, key=repr) if kind in (set, frozenset) else items]

    def _untagged(self, value: Any) -> Any:
        if type(value) in plain.SCALARS:
            return value
        tag, content = value
        if tag == "bytes":
            return base64.b64decode(content, validate=True)
        if tag == "dtype":
            return DTYPES[content]
        if tag == "large":
            return self._large[content].clone()
        if tag != "tensor":
            return _CONTAINERS[tag]([self._untagged(item) for item in content])
        name, shape, text = content
        dtype, raw = DTYPES[name], bytearray(base64.b64decode(text, validate=True))
        if len(shape) > 64 or math.prod(map(int, shape)) * dtype.itemsize != len(raw):
            raise ValueError("the bytes do not fit the shape")
        flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return flat.view(shape).to(self._current.pop(0) if self._current else "cpu", copy=True)
