"""One configuration of an engine, for which peers stand in for the Hub and for vLLM's inspection."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from huggingface_hub import constants
from vllm.config import ModelConfig

from rfork.caches.install import install
from rfork.checkpoint.hub.record import CommitRecord
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.snapshots import has_cached_weights
from rfork.checkpoint.hub.stand_in import stand_in_for
from rfork.checkpoint.locations import HubCommit
from rfork.errors import ForkError, Reason
from rfork.loading.model_files import ModelFiles
from rfork.report import CacheOutcome
from rfork.vllm.small_files.model_info import model_info_cache, model_info_identity
from rfork.vllm.small_files.patches import is_hub_id
from rfork.vllm.small_files.summary import Summary, combined
from rfork.vllm.storage import settings_of

if TYPE_CHECKING:
    from rfork.loading.files import FileSearch

_NAME_REMOTE_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)

_Info = TypeVar("_Info")


class FrontEnd:
    """`FrontEnd` lets peers stand in for the Hub while one engine is configured.

    It joins the swarm only for what it lacks, and offers nothing: its workers do.
    """

    def __init__(self, engine_args: Any) -> None:
        self._settings = settings = settings_of(engine_args)
        self._files = ModelFiles(
            self._peers, engine_args.hf_token, settings.stall_timeout, engine_args.download_dir
        )
        self._search: FileSearch | None = None
        self._model_infos: dict[str, str] = {}
        self._info_outcomes: list[CacheOutcome] = []

    def prepare_arguments(self, args: Any) -> None:
        """Offline, vLLM takes a Hub id for its snapshot directory. With peers to stand in for the Hub, the id stays.

        So the model is configured as it would be online.
        """
        was_offline = constants.HF_HUB_OFFLINE
        for field, revision in (("model", args.revision), ("tokenizer", args.tokenizer_revision)):
            if not is_hub_id(name := getattr(args, field)):
                continue
            if field == "tokenizer":
                if not was_offline or args.skip_tokenizer_init:
                    continue
                revision = revision or (None if _revision(name, None).cached() else args.revision)
            hub = self._obtain(_revision(name, revision))
            if was_offline and hub and (has_cached_weights(hub) or not CommitRecord.read(hub)):
                setattr(args, field, str(hub.snapshot))
            self._obtain_code(name, hub, args)

    def configure_model(
        self, original: Callable[..., None], config: ModelConfig, *args: Any, **kwargs: Any
    ) -> None:
        """Fetch the files that a `ModelConfig` names, as it is made. Only then is it known what a draft needs."""
        tokenizer = None if config.skip_tokenizer_init else config.tokenizer or config.model
        for name, revision in (
            (config.model, config.revision),
            (config.hf_config_path, config.revision),
            (tokenizer, config.tokenizer_revision or config.revision),
        ):
            if is_hub_id(name):
                self._obtain_code(str(name), self._obtain(_revision(str(name), revision)), config)
        original(config, *args, **kwargs)

    def cached_model_info(self, original: Callable[..., Any], model: Any, module_hash: str) -> Any:
        """Stand in for vLLM's look into `modelinfos`."""
        return self.model_info(model._get_cache_filename(), module_hash, lambda: original(model, module_hash))

    def inspect_model(self, original: Callable[[Any], _Info], model: Any) -> _Info:
        """Time vLLM's inspection of a model class, since after a miss it starts another Python for that."""
        started, before = time.monotonic(), len(self._info_outcomes)
        info = original(model)
        if len(self._info_outcomes) > before:
            self._info_outcomes[-1].seconds = time.monotonic() - started
        return info

    def model_info(self, name: str, module_hash: str, read: Callable[[], _Info | None]) -> _Info | None:
        """Return what `read` gives, after a peer's file has been installed if there is none."""
        self._model_infos[name] = module_hash
        started, cache, outcome = time.monotonic(), model_info_cache(name), CacheOutcome(source="local")
        if (info := read()) is None:
            try:
                peers = self._peers()
                files, seeds = peers.fetch(model_info_identity(name, module_hash, peers.key), is_needed=False)
                entries = install(files, [cache])
                if (info := read()) is None:
                    raise ForkError(Reason.CANNOT_INSTALL, f"{cache.folder / name} is of another vLLM")
                outcome = CacheOutcome(
                    source="peer", bytes=files.manifest.nbytes, seeds=seeds, entries=entries
                )
            except ForkError as error:
                outcome = CacheOutcome(source="origin", reason=error.reason.value, detail=error.detail)
        self._info_outcomes.append(outcome.model_copy(update={"seconds": time.monotonic() - started}))
        return info

    def summary(self) -> Summary:
        """Return what the workers need to know."""
        each = {"model_files": list(self._files.outcomes.values()), "model_info": self._info_outcomes}
        is_off = self._settings.caches == "off"
        return Summary(
            commits=self._files.commits(),
            model_infos=self._model_infos,
            outcomes={
                name: _when_off(combined(o)) if is_off else combined(o) for name, o in each.items() if o
            },
            is_offline=bool(constants.HF_HUB_OFFLINE),
            is_hub_down=bool(self._files.outage),
        )

    def close(self) -> None:
        """Leave the swarm."""
        if self._search:
            self._search.close()

    def _obtain(self, revision: Revision) -> HubCommit | None:
        if hub := self._files.obtain(revision):
            commits = [(revision.repository, revision.name, hub.commit)]
            stand_in_for(commits, self._settings.stall_timeout, is_hub_down=bool(self._files.outage))
        return hub

    def _peers(self) -> "FileSearch":
        if self._settings.caches == "off":
            raise ForkError(Reason.NO_SEED, "`caches` is off")
        if self._search is None:
            from rfork.loading.files import FileSearch

            self._search = FileSearch(self._settings)
        return self._search

    def _obtain_code(self, name: str, hub: HubCommit | None, options: Any) -> None:
        """Remote code may lie at another revision, or in another repository. The model may not need it."""
        if hub and options.trust_remote_code:
            for repository in filter(is_hub_id, _code_repositories(hub) | {options.code_revision and name}):
                with suppress(ForkError):
                    self._obtain(_revision(repository, options.code_revision))


def _when_off(outcome: CacheOutcome) -> CacheOutcome:
    return CacheOutcome(source="off", seconds=outcome.seconds if outcome.source == "origin" else 0)


def _revision(repository: str, name: str | None) -> Revision:
    return Revision(repository, str(name or constants.DEFAULT_REVISION))


def _code_repositories(hub: HubCommit) -> set[str]:
    """An `auto_map` names a class elsewhere as `org/repository--module.Class`."""
    classes = []
    for name in _NAME_REMOTE_CODE:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for value in json.loads((hub.snapshot / name).read_bytes())["auto_map"].values():
                classes += value if isinstance(value, list) else [value]
    return {name.partition("--")[0] for name in map(str, classes) if "--" in name}
