"""Replacing a model's weights through vLLM's reload, and mending what that leaves out."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import inplace, layerwise
from vllm.utils.torch_utils import set_default_torch_dtype

from rfork.errors import ForkError, Reason
from rfork.updates.version import NamedTensors
from rfork.vllm import direct_reload, patching

_RESTART = "Start new replicas on that version, or use a newer vLLM."


class LostWeight(ForkError):
    """This error means that `load_weights` wrote a parameter without its weight loader, which is all that the reload
    sees.
    """


def tied_heads(model: nn.Module) -> list[ParallelLMHead]:
    """Return the heads whose weight is an embedding's."""
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    embeddings = {id(getattr(t, "weight", t)) for t in tables if not isinstance(t, ParallelLMHead)}
    return [
        t for t in tables if isinstance(t, ParallelLMHead) and id(getattr(t, "weight", None)) in embeddings
    ]


def _scales_first(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM takes a layer for complete by a count of elements, which repeated scales inflate. So weights go last."""
    for _, siblings in itertools.groupby(tensors, lambda named: named[0].rpartition(".")[0]):
        yield from sorted(siblings, key=lambda named: named[1].numel())


class MendedReload:
    """This class runs vLLM's reload on one model, as often as needed, and closes the gaps in it."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        self._model = model
        self._config = config
        self._tied_heads = tied_heads(model)
        self._scales: dict[nn.Module, list[torch.Tensor]] = {}

    def load(self, tensors: NamedTensors, reload: Callable[[NamedTensors], None] | None = None) -> None:
        """Replace every weight, by default through vLLM's reload of a bare model.

        It raises LostWeight before any layer with such a weight has changed. After any failure, another load can
        follow.
        """
        config = self._config
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            self._gaps_closed(),
        ):
            try:
                if reload:
                    reload(_scales_first(tensors))
                else:
                    inplace.reload_weights(config, self._model, _scales_first(tensors), None, True)
            except BaseException:
                self._abandon()
                raise
            # Nothing is loaded into a tied head, so a CPU kernel would keep its packed copy of the old one.
            for head in self._tied_heads:
                if isinstance(head.quant_method, UnquantizedEmbeddingMethod):
                    head.quant_method.process_weights_after_loading(head)

    def _abandon(self) -> None:
        """A layer that waits for its other tensors would otherwise take them from the next version."""
        for layer in self._model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        layerwise.LOADING_LAYERS.clear()

    @contextmanager
    def _gaps_closed(self) -> Iterator[None]:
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
