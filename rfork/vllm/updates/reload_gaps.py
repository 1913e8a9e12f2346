"""Where vLLM's reload would leave a model unlike a fresh load, and say nothing."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader.reload import layerwise

from rfork.errors import ForkError, Reason
from rfork.vllm import direct_reload, patching, versions

# The CUDA lane shows that 0.32 loses these: GPT-OSS's attention sinks, and a part of DeepSeek-V3.2's indexer.
_LOST_BY_OLDER_RELEASES = (".sinks", ".indexer.wk_weights_proj.weight")
_RESTART = "Start new replicas on that version, or use a newer vLLM."


class LostWeight(ForkError):
    """`load_weights` wrote a parameter without its weight loader, which is all that the reload sees."""


def check_reloads_whole(model: nn.Module) -> None:
    """Raises ForkError if this vLLM's reload is known to leave out a step of a fresh load."""
    if versions.find("vllm.model_executor.model_loader.weight_utils", "finalize_model_weights"):
        return
    lost = [name for name, _ in model.named_parameters() if name.endswith(_LOST_BY_OLDER_RELEASES)]
    if lost or hasattr(model, "process_weights_after_loading"):
        gap = f"reload {lost[0]}" if lost else f"post-process a reloaded {type(model).__name__}"
        raise ForkError(Reason.UNSUPPORTED_VLLM, f"this vLLM does not {gap}").with_remedy(_RESTART)


class ReloadGaps:
    """Closes them, or notices them, for one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._scales: dict[nn.Module, list[torch.Tensor]] = {}

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Around one reload. Raises LostWeight before any layer with such a weight has changed."""
        direct_reload.give_up_if_impossible(self._model)
        load_weights: Callable[..., Collection[str] | None] = self._model.load_weights  # type: ignore[assignment]
        copy_back = layerwise._copy_and_restore_kernel_tensors

        @functools.wraps(load_weights)  # Or a direct reload would wrap it again each time.
        def load_and_check(*args: object, **kwargs: object) -> Collection[str] | None:
            loaded = load_weights(*args, **kwargs)
            self._check_none_lost(loaded or ())
            return loaded

        def keep_scales_and_copy_back(layer: nn.Module, info: Any) -> None:
            # The reload frees the tensors that it has processed, and oneDNN's int8 kernel points into its scales.
            self._scales[layer] = [
                p.data for p in layer.parameters(False) if p.is_cpu and p.numel() <= max(p.shape, default=1)
            ]
            copy_back(layer, info)

        with (
            patching.replaced(self._model, "load_weights", load_and_check),
            patching.replaced(layerwise, "_copy_and_restore_kernel_tensors", keep_scales_and_copy_back),
            self._cpu_experts_set_up_anew(),
        ):
            yield

    def _check_none_lost(self, loaded: Collection[str]) -> None:
        for prefix, layer in self._model.named_modules():
            if (info := layerwise.get_layerwise_info(layer)).can_load():
                seen = {name for name, _ in info.loaded_weights}
                for name, parameter in layer.named_parameters(prefix, recurse=False):
                    if parameter.is_meta and name in loaded and name.rpartition(".")[2] not in seen:
                        lost = LostWeight(Reason.VERSION_MISMATCH, f"vLLM's reload would lose {name}")
                        lost.remedy = _RESTART
                        raise lost

    @contextmanager
    def _cpu_experts_set_up_anew(self) -> Iterator[None]:
        """vLLM packs a CPU's experts only when it makes their kernel, which a reload would not do again."""
        kernels = {
            method: method.moe_kernel
            for layer in self._model.modules()
            if isinstance(method := getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod)
            and method.unquantized_backend.name.startswith("CPU")
        }
        for method in kernels:
            method.moe_kernel = None
        try:
            yield
        finally:
            for method, kernel in kernels.items():
                method.moe_kernel = method.moe_kernel or kernel
