"""The class behind `--load-format rfork`, with the hooks that vLLM offers to a loader."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.vllm import versions

if TYPE_CHECKING:
    from rfork.engine.agent import WorkerAgent


class RforkModelLoader(BaseModelLoader):  # type: ignore[misc]
    """This is the model loader behind `--load-format rfork`.

    The rest of rfork is imported on use, since this file is imported by every vLLM process.

    Arguments that a later vLLM adds are handed on to the storage format's loader.
    """

    def __init__(self, load_config: LoadConfig, *args: Any, **kwargs: Any) -> None:
        from rfork.vllm.storage import settings_of

        super().__init__(load_config, *args, **kwargs)
        self.settings = settings_of(load_config)
        self._loaded: Callable[[], nn.Module | None] = lambda: None

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "", **unknown: Any
    ) -> nn.Module:
        """Fork the model, or read storage, and offer it."""
        from rfork.vllm.model_load import load_model

        model = load_model(self.load_config, self.settings, vllm_config, model_config, prefix, unknown)
        self._loaded = weakref.ref(model)
        versions.bind_loader(model, self)
        return model

    def download_model(self, model_config: ModelConfig, *args: Any, **kwargs: Any) -> None:
        """Download the model as the storage format does."""
        self._storage(model_config).download_model(model_config, *args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: ModelConfig, *args: Any, **kwargs: Any) -> Any:
        """Read storage into a model that exists already."""
        self._withdraw(model)
        return self._storage(model_config).load_weights(model, model_config, *args, **kwargs)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the checkpoint's tensors from storage, for a reload that no peer could supply."""
        self._withdraw(model)
        storage = self._storage(model_config)
        weights: Iterator[tuple[str, torch.Tensor]] = storage.get_all_weights(
            model_config, model, *args, **kwargs
        )
        return weights

    def reload_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, model: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """Reload as the storage format does. vLLM calls this since 0.35."""
        self._withdraw(model)
        self._storage(model_config).reload_model(vllm_config, model_config, model, *args, **kwargs)

    def on_sleep(self, level: int = 1, *_: object, **__: object) -> None:
        """Withdraw before vLLM unmaps the weights. vLLM calls this since 0.35."""
        if agent := _agent_of(self._loaded()):
            agent.before_sleep(level)

    def on_wake_up(self, tags: list[str] | None = None, *_: object, **__: object) -> None:
        """Restore the weights once their memory is back, and offer them. vLLM calls this since 0.35."""
        if agent := _agent_of(self._loaded()):
            agent.after_waking(tags)

    def _storage(self, model_config: ModelConfig) -> BaseModelLoader:
        from rfork.vllm.storage import storage_loader

        return storage_loader(self.load_config, self.settings, model_config)

    def _withdraw(self, model: nn.Module) -> None:
        if agent := _agent_of(model):
            agent.withdraw_for_update()


def _agent_of(model: nn.Module | None) -> "WorkerAgent | None":
    from rfork.vllm import agents

    return None if model is None else agents.of(model)


# If a later vLLM asks for another method, `versions.unsupported` names it and this class still reads storage.
RforkModelLoader.__abstractmethods__ = frozenset()
