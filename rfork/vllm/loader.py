"""The class behind `--load-format rfork`. vLLM builds it several times, so it holds no state."""

from collections.abc import Iterator

import torch
from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.vllm import versions


class RforkModelLoader(BaseModelLoader):  # type: ignore[misc]
    """The rest of rfork is imported on use, since this file is imported by every vLLM process."""

    def __init__(self, load_config: LoadConfig) -> None:
        from rfork.vllm.storage import settings_of

        super().__init__(load_config)
        self.settings = settings_of(load_config)

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        """Fork the model, or read storage, and offer it."""
        from rfork.vllm.model_load import load_model

        model = load_model(self._storage(model_config), self.settings, vllm_config, model_config, prefix)
        versions.bind_loader(model, self)
        return model

    def download_model(self, model_config: ModelConfig) -> None:
        """As the storage format does."""
        self._storage(model_config).download_model(model_config)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        """Read storage into a model that exists already."""
        self._withdraw(model)
        self._storage(model_config).load_weights(model, model_config)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The checkpoint's tensors from storage, which vLLM asks for in order to reload."""
        self._withdraw(model)
        weights: Iterator[tuple[str, torch.Tensor]] = self._storage(model_config).get_all_weights(
            model_config, model
        )
        return weights

    def _storage(self, model_config: ModelConfig) -> BaseModelLoader:
        from rfork.vllm.storage import storage_loader

        return storage_loader(self.load_config, self.settings, model_config)

    def _withdraw(self, model: nn.Module) -> None:
        from rfork.loading.seeding import Seeding

        if seeding := Seeding.of(model):
            seeding.withdraw_for_update()
