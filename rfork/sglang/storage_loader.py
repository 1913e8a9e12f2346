"""SGLang's storage loader as rfork uses it: asking which files it would open, and feeding it tensors from elsewhere."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import maybe_add_mtp_safetensors
from sglang.srt.runtime_context import get_model
from sglang.srt.utils import get_bool_env_var
from torch import nn

from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.snapshots import lacks_shards
from rfork.checkpoint.locations import HubCommit, Location
from rfork.checkpoint.selection import INDEX, has_weights
from rfork.engine.interface import OpenTensors, StorageLoader, StorageUnreachable, WeightFiles
from rfork.engine.weight_listing import Listable, WeightListing, WeightSource, picked_in
from rfork.settings import Settings
from rfork.sglang.model_load import weights_location

_OWN_READERS = ("fastsafetensors", "instanttensor")


class SglangStorage(StorageLoader):
    """This is the loader that SGLang has chosen, for one model."""

    def __init__(self, loader: Any, model_config: Any, device: torch.device, settings: Settings) -> None:
        self._loader = loader
        self._model_config = model_config
        self._device = device
        self._settings = settings
        self._listing = WeightListing(settings)
        self._format = str(loader.load_config.load_format.value)
        self._can_ask = isinstance(loader, DefaultModelLoader) and self._format != "npcache"

    def location(self) -> Location:
        return self._location(self._model_config.model_path, self._model_config.revision, None)

    def weight_files(self, model: nn.Module) -> WeightFiles:
        primary = DefaultModelLoader.Source.init_new(self._model_config, model)
        # They hold no reference to the model, which may be discarded.
        sources = [
            replace(s, is_unused_weight=None) for s in (primary, *getattr(model, "secondary_weights", ()))
        ]
        listed = [
            WeightSource(
                source.model_or_path if number else weights_location(self._model_config),
                source.prefix,
                partial(self._weights_location, source.model_or_path, source.revision),
                partial(self._ask, source) if self._can_ask else None,
            )
            for number, source in enumerate(sources)
        ]
        # SGLang has turned `auto` into `mistral` already, where it means that.
        family = "hf" if self._format == "auto" else self._format
        is_patched = (
            getattr(DefaultModelLoader._prepare_weights, "__module__", "") != DefaultModelLoader.__module__
        )
        return WeightFiles(
            partial(self._listing.select, listed, family, is_usual=False),
            storage_format=family,
            # Only SGLang's own reading verifies the files against `--model-checksum`.
            is_one_checkpoint=self._can_ask and len(sources) == 1 and get_model().model_checksum is None,
            is_chosen_by_model=bool(primary.allow_patterns_overrides) or is_patched,
            traits={},
        )

    def load_weights(self, model: nn.Module) -> None:
        config = copy.copy(self._model_config)
        if not self._can_ask:  # The Run:ai loader's `load_model` sets this.
            is_gpu = self._device.type == "cuda"
            self._loader.target_device_str = f"cuda:{torch.cuda.current_device()}" if is_gpu else "cpu"
        elif commit := self._cached_commit(config.model_path, config.revision):
            # Or a push to the branch could come between the listing and the download.
            config.revision = commit
        DefaultModelLoader.load_weights_only(
            model, self._loader._get_all_weights(config, model), self._device
        )

    def load_weights_from(self, model: nn.Module, open_tensors: OpenTensors) -> None:
        is_unused = getattr(model, "is_unused_checkpoint_weight", None) or (lambda _: False)
        DefaultModelLoader.load_weights_only(
            model, open_tensors(lambda name: not is_unused(name)), self._device
        )

    def is_tuned_by_user(self) -> bool:
        options = get_model()
        return bool(
            self._settings.storage_config
            or self._format in _OWN_READERS
            or options.weight_loader_disable_mmap
            or options.weight_loader_prefetch_checkpoints
        )

    def _weights_location(self, where: str, revision: str | None) -> Listable:
        return self._location(where, revision, self._loader.load_config.download_dir)

    def _location(self, where: str, revision: str | None, cache: str | None) -> Listable:
        if get_bool_env_var("SGLANG_USE_MODELSCOPE") and not Path(where).exists():
            raise StorageUnreachable(f"rfork cannot list the files of {where} on ModelScope")
        name = self._cached_commit(where, revision) or revision or constants.DEFAULT_REVISION
        return self._listing.location(where, Revision(where, name), cache)

    def _cached_commit(self, where: str, revision: str | None) -> str | None:
        """Return the commit whose configuration SGLang has read. It reads the weights of that one too, if cached."""
        is_on_hub = not (Path(where).exists() or get_bool_env_var("SGLANG_USE_MODELSCOPE"))
        return Revision(where, revision or constants.DEFAULT_REVISION).cached() if is_on_hub else None

    def _ask(self, source: Any, location: Listable) -> list[str]:
        def prepare() -> list[str]:
            _, paths, is_safetensors = self._loader._prepare_weights(
                str(root),
                None,
                source.fall_back_to_pt,
                source.allow_patterns_overrides,
                source.safetensors_index_file,
                verify_checksum=False,
            )
            if is_safetensors and source.model_config is not None:
                paths = maybe_add_mtp_safetensors(paths, str(root), INDEX, source.model_config.hf_config)
            return sorted(paths)

        with (
            _as_downloaded(location)
            if isinstance(location, HubCommit)
            else nullcontext(location.path) as root
        ):
            return picked_in(root, prepare, source.model_or_path)


@contextmanager
def _as_downloaded(hub: HubCommit) -> Iterator[Path]:
    """Give a directory with the files that SGLang would pick from. Empty files stand in for downloads."""
    if hub.snapshot.is_dir() and has_weights(hub.snapshot) and not lacks_shards(hub.snapshot):
        yield hub.snapshot  # SGLang then does not ask the Hub.
        return
    with tempfile.TemporaryDirectory(prefix="rfork-listing-") as folder:
        for name in hub.names():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".index.json"):
                path.symlink_to(hub.locate(name).absolute())
            else:
                path.touch()
        yield Path(folder)
