"""Feeding a checkpoint seed's tensors to the model's own `load_weights`."""

import copy
import re
import time
from collections.abc import Iterator

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import is_pp_missing_parameter

from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, Reason
from rfork.loading.checkpoint_stream import CheckpointStream
from rfork.payload import OfferedNames
from rfork.protocol.identity import Identity
from rfork.ranks import Ranks
from rfork.swarm.finder import Finder
from rfork.weights.manifest import TensorManifest

_IN_A_LAYER = re.compile(r"(^|\.)layers\.\d+\.")


class FeedRefused(ForkError):
    """The model's `load_weights` raised on a seed's tensors, on some rank. The model is half loaded."""


class CheckpointFeed(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader with another source of tensors, so its filters and its checks still apply."""

    def __init__(self, storage: BaseModelLoader, identity: Identity, finder: Finder, survey: Survey) -> None:
        load_config = copy.copy(storage.load_config)
        if not isinstance(storage, DefaultModelLoader):
            load_config.model_loader_extra_config = {}
        super().__init__(load_config)
        self.seeds_identity: Identity | None = None
        self.names: OfferedNames | None = None
        """The names of what the seed gave."""
        self.read_storage = False
        """Whether storage had to supply some of the tensors."""
        self._storage = storage
        self._identity = identity
        self._finder = finder
        self._survey = survey

    def load_together(self, model: nn.Module, model_config: ModelConfig, ranks: Ranks) -> None:
        """Call `load_weights`. Raises FeedRefused on every rank, or on none."""
        refusal = None
        try:
            self.load_weights(model, model_config)
        except Exception as error:
            if isinstance(error, ForkError) or self.read_storage:
                raise
            refusal = f"rank {ranks.rank} could not load the checkpoint seed's tensors: {error!r}"
        if first := next(filter(None, ranks.gather("fed", refusal)), None):
            raise FeedRefused(Reason.TENSOR_MISMATCH, first)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """If the seeds fail, storage supplies the rest. So the other ranks notice nothing, and need not."""
        self.counter_before_loading_weights = time.perf_counter()
        journal = self._finder.journal
        given: set[str] = set()
        try:
            manifest = self._manifest()
            views = [view for view in manifest.views if self._needs(model, view.name)]
            stream = CheckpointStream(manifest, views, self._finder, self._survey)
            self.seeds_identity = manifest.identity
            journal.loaded("checkpoint", stream.nbytes)
            for name, tensor in stream:
                given.add(name)
                yield name, tensor
            return
        except ForkError as error:
            # Without files there is nothing to go on with, and vLLM's own error would hide the cause.
            if not self._finder.node.settings.fallback or self._identity.content is None:
                raise
            journal.read_storage(error)
            self.read_storage = True
        yield from (
            pair for pair in self._storage.get_all_weights(model_config, model) if pair[0] not in given
        )

    def _manifest(self) -> TensorManifest:
        for candidate in self._finder.candidates(self._survey, self._identity):
            try:
                manifest = self._finder.manifest_of(candidate, self._identity, TensorManifest)
                self.names = self._finder.names_after(candidate)
                return manifest
            except ForkError as error:
                self._finder.give_up_on(candidate.url, candidate.offer.generation, error, 0)
        raise self._finder.journal.main_failure()

    def _needs(self, model: nn.Module, name: str) -> bool:
        if should_skip_weight(name, self.local_expert_ids):
            return False
        # Only layers: a pipeline stage may need another stage's embedding, for its tied head.
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        own_names = [name] if mapper is None else mapper.apply_list([name])
        return not (own_names and _IN_A_LAYER.search(name) and is_pp_missing_parameter(own_names[0], model))
