"""Refusing values that are not finite, as a training run that has diverged leaves them."""

from collections.abc import Iterator

import torch

from rfork.errors import ForkError, Reason
from rfork.updates.version import NamedTensors, Version

_ELEMENTS_AT_A_TIME = 1 << 20


def check_finite(new: Version, running: Version | None) -> None:
    """Raises ForkError if a value is not finite where the running one is. Unchanged tensors are not read."""
    unchanged = running.unchanged_blocks(new.manifest) if running else None
    for view in new.manifest.views:
        if view.storage is not None and not (unchanged and unchanged[view.storage]):
            _check(view.name, new.tensor(view), running.tensor_like(view) if running else None)


def checked_finite(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """The same, one by one, for a version that is not held."""
    for name, tensor in tensors:
        _check(name, tensor, None)
        yield name, tensor


def _check(name: str, new: torch.Tensor, old: torch.Tensor | None) -> None:
    if not new.is_floating_point() or "float4" in str(new.dtype):  # That type has no such values.
        return
    for start in range(0, new.numel(), _ELEMENTS_AT_A_TIME):
        part = slice(start, start + _ELEMENTS_AT_A_TIME)
        values = new.reshape(-1)[part]
        values = values.float() if values.element_size() == 1 else values
        if values.sum().isfinite():
            continue
        # With nothing to compare it with, minus infinity passes for a mask.
        is_allowed = values.isneginf() if old is None else ~old.reshape(-1)[part].double().isfinite()
        if not (values.isfinite() | is_allowed).all():
            error = ForkError(Reason.VERSION_MISMATCH, f"{name} has values that are not finite")
            raise error.with_remedy(
                "Check the training run, and update to a version from before it diverged."
            )
