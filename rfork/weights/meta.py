"""Giving memory to a module that was built on the meta device, and noticing what loading leaves without values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.weights.extent import Extent
from rfork.weights.inspecting import attempt
from rfork.weights.walk import Contents, walk

_STORED_KINDS = ("parameter", "custom_parameter", "buffer")
# As a float of any width it is tiny or odd, and it is no bool.
_MARK = 0xA5
_MARK_BYTES = 32


class MetaTensors:
    """`MetaTensors` holds the tensors that a module has on the meta device, for the length of one load.

    Each stays the same Python object, so its ties, its attributes and every reference to it hold.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._originals: dict[torch.Tensor, torch.Tensor] = {}
        """For each tensor that has been given memory, what it was before."""
        self._versions: dict[torch.Tensor, int | None] = {}
        self._ties: list[list[str]] = []

    def allocate(self, contents: Contents) -> None:
        """Give the tensors memory.

        Tensors that share a storage go on sharing one. It raises ForkError, and then changes nothing.
        """
        storages: dict[int, torch.UntypedStorage] = {}
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in contents.tensors.items():
            if tensor.is_meta and _can_allocate(tensor):
                names[tensor].append(name)
                if (old := tensor.untyped_storage())._cdata not in storages:
                    storages[old._cdata] = Extent.allocate(old.nbytes(), self._device).storage
        for tensor in names:
            with torch.inference_mode(tensor.is_inference()):
                real = torch.empty(0, dtype=tensor.dtype, device=self._device)
                storage = storages[tensor.untyped_storage()._cdata]
                real.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                self._originals[tensor] = real.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        self._exchange(names)
        self._ties = [[name for name in tied if contents.kinds[name] != "tensor"] for tied in names.values()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """After a failure they go back to the meta device, where nobody takes them for weights."""
        if failure:
            self._release(list(self._originals))

    def fill(self, from_storage: Callable[[Any], object]) -> None:
        """Call `from_storage(module)`. It raises ForkError if it leaves part of the state dict without values.

        Any other tensor that it leaves so goes back to the meta device, and so the module is not served.
        """
        self._prepare()
        from_storage(self._module)
        if self._originals:
            self._check()

    def _prepare(self) -> None:
        """Mark them all as without values. Then have transformers compute the buffers that it never stores."""
        for tensor in self._originals:
            _first_bytes(tensor).fill_(_MARK)
            self._versions[tensor] = _version(tensor)
        for model, owner in _owners_in_transformers(self._module):
            computed = [
                owner._buffers[name] for name in owner._non_persistent_buffers_set & owner._buffers.keys()
            ]
            if computed and all(buffer in self._originals for buffer in computed):
                stored = {*owner.parameters(), *owner.buffers()}.difference(computed)
                # What `from_pretrained` does. On the meta device, the weights cost nothing and keep their marks.
                if stored <= self._originals.keys():
                    with self._on_meta(stored), torch.no_grad():
                        attempt("computing a buffer", partial(model._init_weights, owner))

    def _check(self) -> None:
        contents = walk(self._module)
        for tied in self._ties:
            self._tie(contents, [name for name in tied if contents.kinds.get(name, "tensor") != "tensor"])
        contents = walk(self._module)
        empty = [name for name, tensor in contents.tensors.items() if self._has_no_values(tensor)]
        if stored := [name for name in empty if contents.kinds[name] in _STORED_KINDS]:
            more = f" (and {len(stored) - 3} more)" if len(stored) > 3 else ""
            raise ForkError(
                Reason.NOT_FILLED, f"`from_storage` gave no values to {', '.join(stored[:3])}{more}"
            )
        self._release({contents.tensors[name] for name in empty})
        self._originals.clear()
        self._versions.clear()

    def _tie(self, contents: Contents, names: list[str]) -> None:
        """`load_state_dict(assign=True)` cuts ties, and a safetensors file has only one name of a tied tensor."""
        filled = [contents.tensors[name] for name in names if not self._has_no_values(contents.tensors[name])]
        if len(names) > 1 and filled and all(_are_equal(filled[0], other) for other in filled[1:]):
            for name in names:
                path, _, leaf = name.rpartition(".")
                setattr(self._module.get_submodule(path), leaf, filled[0])

    def _has_no_values(self, tensor: torch.Tensor) -> bool:
        """torch does not count writes through `data` or by other libraries, but those destroy the mark."""
        if tensor not in self._versions or tensor.is_meta or not tensor.numel():
            return False
        return self._versions[tensor] == _version(tensor) and bool((_first_bytes(tensor) == _MARK).all())

    def _release(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            torch._C._swap_tensor_impl(tensor, self._originals.pop(tensor))
            self._versions.pop(tensor, None)

    def _exchange(self, tensors: Iterable[torch.Tensor]) -> None:
        """`data` cannot leave the meta device, and `swap_tensors` refuses a tensor that has views."""
        for tensor in tensors:
            torch._C._swap_tensor_impl(tensor, self._originals[tensor])

    @contextmanager
    def _on_meta(self, tensors: set[torch.Tensor]) -> Iterator[None]:
        self._exchange(tensors)
        try:
            yield
        finally:
            self._exchange(tensors)


def _can_allocate(tensor: torch.Tensor) -> bool:
    """The others are refused by name when the module's inventory is taken."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided


def _first_bytes(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel() if tensor.is_contiguous() else min(tensor.numel(), 1)
    size = tensor.element_size()
    nbytes = min(count * size, _MARK_BYTES)
    return Extent(
        tensor.untyped_storage(), int(tensor.storage_offset()) * size if count else 0, nbytes
    ).as_bytes()


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    alike = (type(one), one.dtype, one.device) == (type(other), other.dtype, other.device)
    return one is other or (alike and not one.is_meta and (one.is_set_to(other) or torch.equal(one, other)))


def _owners_in_transformers(
    module: nn.Module, model: nn.Module | None = None
) -> Iterator[tuple[Any, nn.Module]]:
    """Each submodule of a transformers model, after the innermost model that holds it."""
    if any(kind.__module__ == "transformers.modeling_utils" for kind in type(module).__mro__):
        model = module
    if model is not None:
        yield model, module
    for child in module.children():
        yield from _owners_in_transformers(child, model)
