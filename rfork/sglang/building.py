"""Building a model, running SGLang's own steps on it, and throwing it away without a trace."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding import factory as ropes
from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import nn

from rfork.engine.building import remember, take_apart
from rfork.engine.interface import Builder
from rfork.util import signatures
from rfork.weights.layouts.installing import release_memory


class _Continuation(DefaultModelLoader):  # type: ignore[misc]
    """Runs SGLang's `load_model` on a model that exists, so every step after loading stays SGLang's own."""

    def __init__(self, load_config: Any, model: nn.Module, fill: Callable[[], None]) -> None:
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))
        self._model, self._fill = model, fill

    def construct_model(self, **_: object) -> nn.Module:
        return self._model

    def load_weights_and_postprocess(self, model: nn.Module, _weights: object, device: torch.device) -> None:
        with _deriving_afterwards(model):
            self._fill()
        self.postprocess_weights(model, device)


class SglangBuilder(Builder):
    """This builder leaves every step to SGLang."""

    def __init__(self, loader: Any, model_config: Any, device_config: Any) -> None:
        self._loader, self._model_config = loader, model_config
        self._configs = {"model_config": model_config, "device_config": device_config}
        self.device = torch.device(device_config.device)

    def build(self) -> None:
        self._undo = remember(ropes._ROPE_DICT)
        # A constructor may rewrite the configuration.
        self._before = copy.deepcopy((self._model_config.hf_config, self._model_config.hf_text_config))
        self.model = DefaultModelLoader.construct_model(self._loader, **self._configs)
        # Its first load would add this, and a fork must find the model as the seed's constructor left it.
        if _loads_as_deepseek(self.model) and hasattr(self.model, "_get_pending_weight_halves"):
            self.model._get_pending_weight_halves()  # type: ignore[operator]

    def discard(self) -> None:
        self._undo()
        self._model_config.hf_config, self._model_config.hf_text_config = self._before
        take_apart(self.model, ropes._ROPE_DICT.values())
        del self.model
        release_memory()

    def fill_and_process(self, fill: Callable[[], None]) -> None:
        self.model = _Continuation(self._loader.load_config, self.model, fill).load_model(**self._configs)


def _loads_as_deepseek(model: nn.Module) -> bool:
    deepseek = signatures.find("sglang.srt.models.deepseek_v2", "DeepseekV2ForCausalLM")
    steps = ("load_weights", "do_load_weights", "post_load_weights")
    return all(getattr(type(model), step, None) is getattr(deepseek, step, False) for step in steps)


@contextmanager
def _deriving_afterwards(model: nn.Module) -> Iterator[None]:
    """Make the last step of DeepSeek's `load_weights`, which derives the matrices of MLA, part of post-processing.

    A replica that forks can then run it too. Any other model that derives tensors in `load_weights` is not offered.
    """
    if not _loads_as_deepseek(model):
        yield
        return
    # On the class, since the fork compares all that the model's own attributes hold.
    kind, own = type(model), vars(type(model)).get("post_load_weights")
    kind.post_load_weights = lambda *_, **__: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if own:
            kind.post_load_weights = own  # type: ignore[attr-defined]
        else:
            del kind.post_load_weights  # type: ignore[attr-defined]
    model.post_load_weights()  # type: ignore[operator]
