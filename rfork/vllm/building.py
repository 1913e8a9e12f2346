"""Building a model, running vLLM's own steps on it, and throwing it away without a trace."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from rfork.engine.building import remember, take_apart
from rfork.engine.interface import Builder
from rfork.vllm import direct_reload
from rfork.weights.layouts.installing import release_memory


class _Continuation(BaseModelLoader):  # type: ignore[misc]
    """Runs vLLM's `load_model` on a model that exists, so every step after loading stays vLLM's own."""

    def __init__(self, load_config: LoadConfig, model: nn.Module, fill: Callable[[], None]) -> None:
        super().__init__(load_config)
        self._model = model
        self._fill = fill

    def create_model(self, *_: Any, **__: Any) -> nn.Module:
        return self._model

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        self._fill()

    def download_model(self, model_config: ModelConfig) -> None:
        """Never called."""


class VllmBuilder(Builder):
    """This builder leaves every step to vLLM, and can throw a model away without a trace."""

    def __init__(
        self, storage: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str
    ) -> None:
        self._storage = storage
        self._vllm_config = vllm_config
        self._model_config = model_config
        self._prefix = prefix
        self._undo: Callable[[], None] = lambda: None
        self._redo: Callable[[], None] = lambda: None
        self.device = torch.device(vllm_config.load_config.device or vllm_config.device_config.device)

    def build(self) -> None:
        """Construct `model`, with nothing loaded."""
        self._undo = self._remember(copy.deepcopy)
        with set_default_torch_dtype(self._model_config.dtype), self.device:
            self.model = self._storage.create_model(
                vllm_config=self._vllm_config, model_config=self._model_config, prefix=self._prefix
            )
        direct_reload.track_loads(self.model)

    def set_aside(self) -> Builder:
        """Hand the model to a builder of its own, and unregister it, so that another may take its names."""
        other = copy.copy(self)
        other._undo, other._redo = lambda: None, self._remember(tuple)
        del self.model
        self._undo()
        return other

    def discard(self) -> None:
        """Free the model, so that two are never alive at once and the next may reuse its layer names."""
        self._undo()
        take_apart(self.model, rotary_embedding._ROPE_DICT.values())
        del self.model
        self._redo = lambda: None
        release_memory()

    def fill_and_process(self, fill: Callable[[], None]) -> None:
        """Run vLLM's `load_model`, with `fill` in place of `load_weights`."""
        fill = direct_reload.keeping_loaded_names(self.model, fill)
        continuation = _Continuation(self._storage.load_config, self.model, fill)
        self.model = continuation.load_model(self._vllm_config, self._model_config, self._prefix)
        direct_reload.mark_addresses(self.model)

    def expect_processed_tensors(self) -> None:
        direct_reload.record_layouts(self.model)

    def process_preprocessed(self) -> None:
        """Post-process weights that are in their kernels' format already."""
        with set_default_torch_dtype(self._model_config.dtype), weights_already_processed():
            process_weights_after_loading(self.model, self._model_config, self.device)
        # A layer that is quantized as it loads still waits for its weights, and so a reload would pass it over.
        for layer in self.model.modules():
            layerwise.get_layerwise_info(layer).reset()
        self.model.eval()

    def process_set_aside(self) -> None:
        """Do the same for a model that was set aside. Meanwhile vLLM finds its layers and configurations again."""
        restore = self._remember(tuple)
        self._redo()
        try:
            self.process_preprocessed()
        finally:
            restore()

    def _remember(self, keep: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Callable[[], None]:
        """Construction registers layers globally, and rewrites the configurations, which `keep` may copy."""
        compilation, model_config = self._vllm_config.compilation_config, self._model_config
        moe_layers = list(compilation.static_all_moe_layers)
        restore_tables = remember(compilation.static_forward_context, rotary_embedding._ROPE_DICT)
        quant_config, hf_config, text_config = keep(
            (self._vllm_config.quant_config, model_config.hf_config, model_config.hf_text_config)
        )

        def restore() -> None:
            restore_tables()
            compilation.static_all_moe_layers[:] = moe_layers
            self._vllm_config.quant_config = quant_config
            model_config.hf_config, model_config.hf_text_config = hf_config, text_config

        return restore
