"""Asking vLLM's storage loader which files it would open, without downloading them."""

import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from huggingface_hub import constants
from torch import nn
from vllm import envs
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from rfork.checkpoint.content import Selection
from rfork.checkpoint.files import Files
from rfork.checkpoint.hub_cache.record import recall_listing
from rfork.checkpoint.hub_cache.revisions import Revision
from rfork.checkpoint.hub_cache.snapshots import Snapshot, commit_at, lacks_shards
from rfork.checkpoint.hub_requests import is_known_down, once, patiently
from rfork.checkpoint.locations import HubCommit, LocalFolder, Location
from rfork.checkpoint.object_stores import ObjectFolder, is_object_uri
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import WEIGHT_SUFFIXES, alike_formats, has_weights, is_real
from rfork.checkpoint.stamps import unreadable_named
from rfork.settings import Settings
from rfork.vllm.dry_download import dry_download
from rfork.vllm.storage import weights_location

Source: TypeAlias = DefaultModelLoader.Source

_WEIGHT_PATTERNS = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]


class StorageUnreachable(CheckpointError):
    """The hub or an object store did not say what it holds."""


class Selector:
    """The files that one loader would read for one model. Failures are CheckpointErrors."""

    def __init__(self, storage: BaseModelLoader, model_config: ModelConfig, settings: Settings) -> None:
        if type(storage) is DummyModelLoader:  # It reads nothing, and `storage_format` sets it apart.
            storage = DefaultModelLoader(replace(storage.load_config, load_format="auto"))
        self._storage = storage
        self._model_config = model_config
        self._settings = settings
        self._commits: dict[tuple[Revision, str | None], HubCommit] = {}
        """By revision and cache, since a listed file knows which cache it is downloaded to."""
        # Not their subclasses, which may read anything.
        self.can_ask = type(storage) in (DefaultModelLoader, RunaiModelStreamerLoader) and (
            settings.storage_format != "npcache"
        )

    def configuration(self) -> Location:
        """Where vLLM finds the model's small files."""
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

    def select(self, sources: list[Source]) -> Selection:
        """If the loader cannot be asked for its files, then all in the directory count."""
        if self._settings.storage_config and not (self.can_ask or type(self._storage) is ShardedStateLoader):
            raise CheckpointError(
                f"what {self._settings.storage_format} reads with this config cannot be told"
            )
        (files, location), *others = map(self._select, sources)
        if not files and (not self.can_ask or any(found for found, _ in others)):
            raise CheckpointError(f"{sources[0].model_or_path} lacks the main weights, and they are not all")
        for number, (source, (found, _)) in enumerate(zip(sources[1:], others, strict=True), 1):
            if files and not found:
                raise CheckpointError(f"{source.model_or_path} lacks the weights for {source.prefix!r}")
            files |= {f"/{number}/{source.prefix}/{name}": file for name, file in found.items()}
        storage_format = self._settings.storage_format
        formats = alike_formats(storage_format, location.names() if location and files else None)
        usual = (
            storage_format == "auto"
            and not (others or sources[0].allow_patterns_overrides)
            and self._storage.load_config.ignore_patterns == type(self._storage.load_config)().ignore_patterns
        )
        commit_name = location.commit_name(files) if location and (files or usual) else None
        if not (files or commit_name or isinstance(location, LocalFolder)):
            raise StorageUnreachable(f"no weight files of {sources[0].model_or_path} can be listed")
        return Selection(formats, files, commit_name)

    def sources(self, model: nn.Module) -> list[Source]:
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

    def _select(self, source: Source) -> tuple[Files, Location | None]:
        where = str(source.model_or_path)
        if is_object_uri(where):
            try:
                objects = ObjectFolder(where, self._settings.stall_timeout)
            except CheckpointError as error:
                raise StorageUnreachable(str(error)) from error
            return objects.describe(objects.weight_files() if self.can_ask else objects.names()), None
        if _is_on_modelscope(where):
            raise StorageUnreachable(f"rfork cannot list the weight files of {where} on ModelScope")
        location = self._location(where, source.revision, self._storage.load_config.download_dir)
        with unreadable_named(where):
            if self.can_ask:
                return location.describe(self._ask(source, location)), location
            names = [name for name in location.names() if not name.endswith(".md")]
            # Under other names than any loader's choice has.
            return {f"/beside/{name}": file for name, file in location.describe(names).items()}, location

    def _ask(self, source: Source, location: LocalFolder | HubCommit) -> list[str]:
        if isinstance(location, Snapshot) and lacks_shards(location.path):
            return []
        if isinstance(location, HubCommit) and not location.listing and lacks_shards(location.snapshot):
            return []
        with (
            dry_download(location) if isinstance(location, HubCommit) else nullcontext(location.path) as root
        ):
            try:
                paths = self._prepare_weights(source)
            except (RuntimeError, OSError, ValueError, KeyError) as error:
                folder = Path(root, source.subfolder or "")
                if folder.is_dir() and has_weights(folder):
                    raise CheckpointError(
                        f"vLLM cannot pick the files of {source.model_or_path}: {error}"
                    ) from error
                return []
            if not any(is_real(Path(path)) for path in paths):
                return []
            return [os.path.relpath(path, root) for path in paths]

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

    def _location(self, where: str, revision: str | None, cache: str | None) -> LocalFolder | HubCommit:
        if Path(where).is_dir():
            if cached := commit_at(Path(where)):
                # With a version, a folder that has no weights takes those of any seed with that label.
                return Snapshot(Path(where), cached, stands_for_weights=not self._settings.weights_version)
            return LocalFolder(Path(where))
        # For the model itself vLLM has resolved the revision already, and storage would read that very commit.
        is_pinned = getattr(revision, "_repo_id", None) in (None, where)
        name = getattr(revision, "resolved", revision) if is_pinned else revision
        key = Revision(where, str(name or constants.DEFAULT_REVISION)), cache
        if key not in self._commits:
            self._commits[key] = self._commit(*key)
        return self._commits[key]

    def _commit(self, revision: Revision, cache: str | None) -> HubCommit:
        """Listed by its record, else by the Hub, else by nobody."""
        token, timeout = self._model_config.hf_token, self._settings.stall_timeout
        cached = None
        if commit := revision.cached():
            recall_listing(cached := HubCommit(revision.repository, commit, cache, token), timeout)
            if cached.listing and cached.is_listed_in_full and (revision.is_commit or is_known_down()):
                return cached
        ask = partial(HubCommit.ask_hub, revision.repository, revision.name, cache=cache, token=token)
        with suppress(Exception):  # As for vLLM, the cache must then do.
            return (
                once(partial(ask, timeout), timeout)
                if cached and is_known_down()
                else patiently(ask, timeout)
            )
        if cached is None:
            raise StorageUnreachable(
                f"the commit of {revision.repository} is not known: pass it as --revision"
            )
        return cached


def _is_on_modelscope(where: str) -> bool:
    """The Hub may have other weights under the same name, so it is not asked."""
    return bool(envs.VLLM_USE_MODELSCOPE) and not is_object_uri(where) and not Path(where).exists()
