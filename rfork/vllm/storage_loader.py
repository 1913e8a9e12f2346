"""vLLM's storage loader as rfork uses it: asking which files it would open, and feeding it tensors from elsewhere."""

import copy
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import torch
from huggingface_hub import constants
from torch import nn
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.model_executor.models.utils import is_pp_missing_parameter

from rfork.checkpoint.content import Selection
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.locations import HubCommit, LocalFolder, Location
from rfork.checkpoint.object_stores import is_object_uri
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import WEIGHT_SUFFIXES
from rfork.engine.interface import OpenTensors, StorageLoader, StorageUnreachable, WeightFiles
from rfork.engine.weight_listing import Listable, WeightListing, WeightSource, picked_in
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import digest_of
from rfork.settings import Settings
from rfork.vllm.dry_download import dry_download
from rfork.vllm.storage import weights_location
from rfork.vllm.traits import is_draft

Source: TypeAlias = DefaultModelLoader.Source

_OWN_READERS = ("fastsafetensors", "instanttensor")
_WEIGHT_PATTERNS = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]


class VllmStorage(StorageLoader):
    """This is the loader of `storage_format`, for one model."""

    def __init__(
        self, storage: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, settings: Settings
    ) -> None:
        self._loader, self._vllm_config = storage, vllm_config
        if type(storage) is DummyModelLoader:  # It reads nothing, and `storage_format` sets it apart.
            storage = DefaultModelLoader(replace(storage.load_config, load_format="auto"))
        self._storage = storage
        self._model_config = model_config
        self._settings = settings
        self._listing = WeightListing(settings, model_config.hf_token)
        # Not their subclasses, which may read anything.
        self._can_ask = type(storage) in (DefaultModelLoader, RunaiModelStreamerLoader) and (
            settings.storage_format != "npcache"
        )

    def load_weights(self, model: nn.Module) -> None:
        self._loader.load_weights(model, self._model_config)

    def load_weights_from(self, model: nn.Module, open_tensors: OpenTensors) -> None:
        FedLoader(self._loader, self._vllm_config, open_tensors).load_weights(model, self._model_config)

    def is_tuned_by_user(self) -> bool:
        return bool(
            self._settings.storage_config
            or self._settings.storage_format in _OWN_READERS
            or self._loader.load_config.safetensors_load_strategy
            or getattr(self._model_config.multimodal_config, "mm_encoder_only", False)
        )

    def weight_files(self, model: nn.Module) -> WeightFiles:
        sources, settings = self._sources(model), self._settings
        unknown = digest_of([settings.storage_config, self._loader.load_config.ignore_patterns])
        return WeightFiles(
            partial(self._select_all, sources),
            storage_format=settings.storage_format,
            is_one_checkpoint=self._can_ask and len(sources) == 1 and settings.storage_format != "dummy",
            is_chosen_by_model=bool(sources[0].allow_patterns_overrides),
            traits={} if self._can_ask else {"storage_config": unknown},
        )

    def location(self) -> Location:
        if _is_on_modelscope(self._model_config.model):
            return self._from_modelscope
        return self._location(self._model_config.model, self._model_config.revision, None)

    @cached_property
    def _from_modelscope(self) -> LocalFolder:
        model, revision = self._model_config.model, self._model_config.revision
        try:
            return LocalFolder(Path(maybe_download_from_modelscope(model, revision, None, _WEIGHT_PATTERNS)))
        except Exception as error:  # noqa: BLE001 - ModelScope's library has errors of its own
            raise CheckpointError(f"ModelScope did not supply the small files of {model}: {error}") from None

    def _select_all(self, sources: list[Source]) -> Selection:
        """If the loader cannot be asked for its files, then all in the directory count."""
        if self._settings.storage_config and not (self._can_ask or type(self._storage) is ShardedStateLoader):
            raise CheckpointError(
                f"what {self._settings.storage_format} reads with this config cannot be told"
            )
        config = self._storage.load_config
        is_usual = (
            self._settings.storage_format == "auto"
            and not sources[0].allow_patterns_overrides
            and config.ignore_patterns == type(config)().ignore_patterns
        )
        listed = [
            WeightSource(
                str(source.model_or_path),
                source.prefix,
                partial(self._location, str(source.model_or_path), source.revision, config.download_dir),
                partial(self._ask, source) if self._can_ask else None,
            )
            for source in sources
        ]
        return self._listing.select(listed, self._settings.storage_format, is_usual=is_usual)

    def _sources(self, model: nn.Module) -> list[Source]:
        """As `get_all_weights` makes them. They hold no reference to the model, which may be discarded."""
        is_default = type(self._storage) is DefaultModelLoader
        primary = Source(
            self._model_config.model if is_default else weights_location(self._model_config),
            self._model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
        )
        secondary: Iterable[Source] = getattr(model, "secondary_weights", None) or ()
        if type(self._storage) is RunaiModelStreamerLoader:
            secondary = ()
        return [primary, *(replace(source, is_unused_weight=None) for source in secondary)]

    def _ask(self, source: Source, location: Listable) -> list[str]:
        with (
            dry_download(location) if isinstance(location, HubCommit) else nullcontext(location.path) as root
        ):
            prepare = partial(self._prepare_weights, source)
            return picked_in(root, prepare, source.model_or_path, source.subfolder or "")

    def _prepare_weights(self, source: Source) -> list[str]:
        if type(self._storage) is RunaiModelStreamerLoader:
            return list(self._storage._prepare_weights(source.model_or_path, source.revision))
        _, paths, *_ = self._storage._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        return list(paths)

    def _location(self, where: str, revision: str | None, cache: str | None) -> Listable:
        if _is_on_modelscope(where):
            raise StorageUnreachable(f"rfork cannot list the weight files of {where} on ModelScope")
        # For the model itself vLLM has resolved the revision already, and storage would read that very commit.
        is_pinned = getattr(revision, "_repo_id", None) in (None, where)
        name = getattr(revision, "resolved", revision) if is_pinned else revision
        return self._listing.location(where, Revision(where, str(name or constants.DEFAULT_REVISION)), cache)


def _is_on_modelscope(where: str) -> bool:
    """The Hub may have other weights under the same name, so it is not asked."""
    return bool(envs.VLLM_USE_MODELSCOPE) and not is_object_uri(where) and not Path(where).exists()


_IN_A_LAYER = re.compile(r"(^|\.)layers\.\d+\.")
_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.(?!.*(?:mtp|nextn))")


class FedLoader(DefaultModelLoader):  # type: ignore[misc]
    """This is vLLM's default loader with another source of tensors, so its filters and its checks still apply."""

    def __init__(self, storage: BaseModelLoader, vllm_config: VllmConfig, open_tensors: OpenTensors) -> None:
        load_config = copy.copy(storage.load_config)
        # Run:ai's loader does not look for weights that are missing.
        if not isinstance(storage, DefaultModelLoader):
            load_config.model_loader_extra_config = {"enable_weights_track": False}
        super().__init__(load_config)
        self._vllm_config, self._open_tensors = vllm_config, open_tensors

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors that this rank needs, in the default loader's order."""
        self.counter_before_loading_weights = time.perf_counter()
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ForkError(
                Reason.UNSUPPORTED_MODEL, "only vLLM's own loader puts torchao's tensors together"
            ).with_remedy("None needed: a replica that has read storage is a seed for the others.")
        needs = partial(self._needs, model, self._layers_of_the_target(model_config))
        yield from self._open_tensors(needs)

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
