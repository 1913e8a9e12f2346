"""vLLM's reload of a worker's model, as rfork uses it to wake a replica or to feed it from a checkpoint seed."""

import copy
import itertools
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from rfork.engine.interface import Configuration, OpenTensors, Reloader, StorageLoader
from rfork.settings import Settings
from rfork.updates.graphs import GraphInputs
from rfork.util.ranks import Ranks
from rfork.vllm.configuration import VllmConfiguration
from rfork.vllm.ranks import EngineRanks
from rfork.vllm.storage import storage_loader
from rfork.vllm.storage_loader import FedLoader, VllmStorage
from rfork.vllm.updates.reloading import MendedReload
from rfork.weights.layouts.state import walk_model


class VllmReloader(Reloader):
    """This reloader goes through the worker's own `reload_weights`, which also resets what the worker has cached."""

    def __init__(self, worker: Any, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._config: VllmConfig = worker.vllm_config

    @cached_property
    def ranks(self) -> Ranks:
        return EngineRanks()

    def models(self) -> list[nn.Module]:
        return [
            model for model in (self._worker.get_model(), self._worker.get_draft_model()) if model is not None
        ]

    def expects_new_weights(self) -> bool:
        return self._config.weight_transfer_config is not None or self._settings.storage_format == "dummy"

    def checkpoint(self, path: str | None = None) -> tuple[Configuration, StorageLoader]:
        config, settings, model_config = self._config, self._settings, copy.copy(self._config.model_config)
        point_at(model_config, path)
        storage = storage_loader(config.load_config, settings, model_config)
        return (
            VllmConfiguration(config, model_config, "", settings),
            VllmStorage(storage, config, model_config, settings),
        )

    def load(self, open_tensors: OpenTensors | None = None, path: str | None = None) -> None:
        worker, config, model = self._worker, self._config, self._worker.get_model()
        loader = storage_loader(config.load_config, self._settings, config.model_config)
        if open_tensors:
            loader = FedLoader(loader, config, open_tensors)
        # A source that fails at once must not leave the model halfway through a reload.
        tensors = iter(loader.get_all_weights(config.model_config, model))
        first = list(itertools.islice(tensors, 1))
        graph_inputs = GraphInputs(model, walk_model(model), self._is_captured)
        try:
            self._mended.load(
                itertools.chain(first, tensors),
                lambda ordered: type(worker).reload_weights(worker, weights_iterator=ordered),
            )
        finally:
            graph_inputs.keep_valid()
        worker.synchronize_device()
        point_at(config.model_config, path)

    def run_own_reload(self, path: str | None) -> None:
        type(self._worker).reload_weights(self._worker, weights_path=path)

    def _is_captured(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    @cached_property
    def _mended(self) -> MendedReload:
        return MendedReload(self._worker.get_model(), self._config)


def point_at(model_config: ModelConfig, path: str | None) -> None:
    """Make a configuration name the checkpoint at `path`, if there is one, as vLLM's reload does."""
    if path is not None:
        model_config.model, model_config.model_weights, model_config.revision = path, "", None
