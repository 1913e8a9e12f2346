"""Replacing a running model's weights through vLLM's reload, and mending what that leaves out."""

from contextlib import suppress
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import inplace, layerwise
from vllm.utils.torch_utils import set_default_torch_dtype

from rfork.loading.seeding import Seeding
from rfork.ranks import Ranks
from rfork.updates.graphs import GraphInputs
from rfork.updates.updater import Model
from rfork.updates.version import NamedTensors
from rfork.vllm.updates.reload_gaps import LostWeight, ReloadGaps, check_reloads_whole


class VllmModel(Model):
    """One worker's target model. A draft stays as it is."""

    def __init__(self, worker: Any, seeding: Seeding, ranks: Ranks) -> None:
        self._worker = worker
        self._seeding = seeding
        self._config: VllmConfig = worker.vllm_config
        self._model = worker.get_model()
        self._graph_inputs: GraphInputs | None = None
        self._gaps = ReloadGaps(self._model)
        tables = [module for module in self._model.modules() if isinstance(module, VocabParallelEmbedding)]
        embeddings = {id(getattr(t, "weight", t)) for t in tables if not isinstance(t, ParallelLMHead)}
        self._tied_heads = [
            table
            for table in tables
            if isinstance(table, ParallelLMHead) and id(getattr(table, "weight", None)) in embeddings
        ]
        by_config = getattr(self._config.model_config.hf_text_config, "tie_word_embeddings", False)
        self.ties_head = any(ranks.gather("tied", bool(by_config or self._tied_heads)))

    def check_reloads_whole(self) -> None:
        """Raises ForkError if this vLLM's reload would leave out a step of a fresh load."""
        check_reloads_whole(self._model)

    def complete(self, config: Any) -> Any:
        try:
            return type(self._config.model_config.hf_config).from_dict(dict(config)).to_dict()
        except Exception:  # noqa: BLE001 - another model's configuration may fail in any way, and then differs
            return config

    def load(self, tensors: NamedTensors) -> None:
        self._seeding.forget_weights()
        # After a failure, the graphs still know the model as it was before that.
        self._graph_inputs = self._graph_inputs or GraphInputs(self._model, self._is_captured)
        config, worker = self._config, self._worker
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            self._gaps.closed(),
        ):
            try:
                # Its session does what the worker would add.
                if getattr(worker, "_weight_update_active", False):
                    inplace.reload_weights(config, self._model, iter(tensors), None, True)
                else:
                    type(worker).reload_weights(worker, weights_iterator=iter(tensors))
            except BaseException:
                self._abandon_reload()
                raise
            # Nothing is loaded into a tied head, so a CPU kernel would keep its packed copy of the old one.
            for head in self._tied_heads:
                if isinstance(head.quant_method, UnquantizedEmbeddingMethod):
                    head.quant_method.process_weights_after_loading(head)
        self._graph_inputs.keep_valid()
        self._graph_inputs = None
        worker.synchronize_device()

    def restore(self, tensors: NamedTensors) -> None:
        """The layer of a lost weight was left alone the first time too."""
        with suppress(LostWeight):
            self.load(tensors)

    def _is_captured(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and self._config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE

    def _abandon_reload(self) -> None:
        """A layer that waits for its other tensors would otherwise take them from the next version."""
        for layer in self._model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        layerwise.LOADING_LAYERS.clear()
