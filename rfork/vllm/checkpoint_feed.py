"""Feeding the model's own `load_weights` from a checkpoint seed, or from a reading of storage that is shared."""

import copy
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import is_pp_missing_parameter

from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.loading.checkpoint_stream import stream_tensors
from rfork.protocol.identity import Identity
from rfork.swarm.finder import Finder
from rfork.util.ranks import Ranks
from rfork.vllm.storage import weights_location
from rfork.vllm.traits import is_draft

_IN_A_LAYER = re.compile(r"(^|\.)layers\.\d+\.")
_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.(?!.*(?:mtp|nextn))")
# For a replica that is a moment behind, until this one is a live seed.
_LINGER_SECONDS = 2
_CHECK_THE_CHECKPOINT = "Check that the checkpoint fits the model's configuration."


class FeedRefused(ForkError):
    """The feed failed, or the model's `load_weights` raised on it, on some rank. The model is half loaded."""


class CheckpointFeed(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader with another source of tensors, so its filters and its checks still apply."""

    def __init__(
        self,
        storage: BaseModelLoader,
        vllm_config: VllmConfig,
        identity: Identity,
        finder: Finder,
        survey: Survey | None,
    ) -> None:
        """Without a `survey` that has found peers, it begins with storage."""
        load_config = copy.copy(storage.load_config)
        if not isinstance(
            storage, DefaultModelLoader
        ):  # Run:ai's does not look for weights that are missing.
            load_config.model_loader_extra_config = {"enable_weights_track": False}
        super().__init__(load_config)
        self.reading: CheckpointReading | None = None
        self.begins_with_peers = survey is not None
        self._vllm_config = vllm_config
        self._begin = partial(CheckpointReading, identity, finder, survey)
        self._has_storage = bool(
            finder.node.settings.fallback and finder.content and finder.content.has_files
        )
        self._streams = ExitStack()

    def load_together(self, model: nn.Module, model_config: ModelConfig, ranks: Ranks) -> None:
        """Call `load_weights`. Raises FeedRefused on every rank, or on none."""
        refusal = None
        try:
            with self._streams:
                self.load_weights(model, model_config)
        except ForkError as error:
            # Without files there is nothing to go on with, and vLLM's own error would hide the cause.
            if not self._has_storage:
                raise
            refusal = error.detached()
        except Exception as error:  # noqa: BLE001 - if the model is at fault, vLLM's own loader raises it again
            detail = f"rank {ranks.rank} could not load the tensors: {error!r}"
            refusal = ForkError(Reason.TENSOR_MISMATCH, detail).with_remedy(_CHECK_THE_CHECKPOINT)
        if first := next(filter(None, ranks.gather("fed", refusal)), None):
            refused = FeedRefused(first.reason, first.detail)
            refused.remedy = first.remedy
            raise refused

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """In the default loader's order. If the seeds fail, storage supplies the rest, and no other rank notices."""
        self.counter_before_loading_weights = time.perf_counter()
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ForkError(
                Reason.UNSUPPORTED_MODEL, "only vLLM's own loader puts torchao's tensors together"
            ).with_remedy("None needed: a replica that has read storage is a seed for the others.")
        self.reading = self._begin()
        needs = partial(self._needs, model, self._layers_of_the_target(model_config))
        yield from self._streams.enter_context(closing(stream_tensors(self.reading, needs, _LINGER_SECONDS)))

    def _layers_of_the_target(self, model_config: ModelConfig) -> int:
        """For an MTP draft, whose own layers follow the target's in the same checkpoint. Otherwise none."""
        config, target = self._vllm_config, self._vllm_config.model_config
        if not (is_draft(config, model_config) and config.speculative_config.method == "mtp"):
            return 0
        is_within = weights_location(model_config) == weights_location(target)
        return int(getattr(target.hf_text_config, "num_hidden_layers", 0)) if is_within else 0

    def _needs(self, model: nn.Module, foreign_layers: int, name: str) -> bool:
        is_unused = getattr(model, "is_unused_checkpoint_weight", None)
        if should_skip_weight(name, self.local_expert_ids) or (is_unused and is_unused(name)):
            return False
        if (layer := _DECODER_LAYER.match(name)) and int(layer[1]) < foreign_layers:
            return False
        # Only layers: a pipeline stage may need another stage's embedding, for its tied head.
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        own_names = [name] if mapper is None else mapper.apply_list([name])
        return not (own_names and _IN_A_LAYER.search(name) and is_pp_missing_parameter(own_names[0], model))
