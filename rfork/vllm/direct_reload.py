"""Giving a replica the notes that vLLM's direct reload takes during a load, which is the default since 0.36.

vLLM notes which parameters `load_weights` filled, and each tensor's layout before post-processing. A fork skips
one or both of those steps, so the notes are taken on the model as it was built, and the seed sends the names.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from rfork.util import signatures
from rfork.vllm.patches import DIRECT_RELOAD

_LOADED_NAMES = "_loaded_params"
_LAYOUT = "_ckpt"


class _Address(int):
    """Where a tensor was loaded. It is no plain value, so two builds of a model are not compared by it."""

    __slots__ = ()


def mode() -> str:
    """Return how a model that is loaded now will be reloaded. With LoRA, for example, vLLM chooses `layerwise`."""
    is_enabled = signatures.find(DIRECT_RELOAD, "direct_reload_enabled")
    return "direct" if is_enabled and is_enabled() else "layerwise"


def track_loads(model: nn.Module) -> None:
    """Wrap `load_weights` as vLLM is about to, so that the wrapper counts as part of the built model."""
    if track := _if_enabled("track_loaded_params"):
        track(model)


def keeping_loaded_names(model: nn.Module, fill: Callable[[], None]) -> Callable[[], None]:
    """Wrap `fill` so that it first puts back the names that a seed has sent, since vLLM clears them before it loads."""
    if _LOADED_NAMES not in vars(model):
        return fill
    names = vars(model)[_LOADED_NAMES]

    def restore_and_fill() -> None:
        vars(model)[_LOADED_NAMES] = names
        fill()

    return restore_and_fill


def record_layouts(model: nn.Module) -> None:
    """Call while the model is as it was built, before it takes tensors that are post-processed already."""
    if record := _if_enabled("record_checkpoint_layout"):
        record(model)
        mark_addresses(model)


def mark_addresses(model: nn.Module) -> None:
    """Call once vLLM has recorded the layouts."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(note := vars(tensor).get(_LAYOUT)) is tuple:
            vars(tensor)[_LAYOUT] = tuple(_Address(part) if type(part) is int else part for part in note)


def give_up_if_impossible(model: nn.Module) -> None:
    """Make a model reload layerwise if a direct reload would fail, perhaps with half of the weights written."""
    if (
        (is_direct := signatures.find(DIRECT_RELOAD, "reloads_directly"))
        and is_direct(model)
        and _would_fail(model)
    ):
        for holder in (model, *model.parameters(), *model.buffers()):
            for name in [name for name in vars(holder) if name.startswith(_LAYOUT)]:
                delattr(holder, name)


def _would_fail(model: nn.Module) -> bool:
    try:
        for name in ("_check_params_kept", "_checkpoint_views"):
            if check := signatures.find(DIRECT_RELOAD, name):
                check(model)
    except RuntimeError:
        return True
    # Post-processing may delete a parameter that the checkpoint fills, such as symmetric GPTQ's zero points.
    present = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return not present.issuperset(vars(model).get("_ckpt_param_names", ()))


def _if_enabled(name: str) -> Any:
    return signatures.find(DIRECT_RELOAD, name) if mode() == "direct" else None
