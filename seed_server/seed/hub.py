"""A checkpoint on the Hugging Face Hub, pinned to a commit. Its weights are downloaded only if needed."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import disable_progress_bars

from rfork.log import format_bytes, logger
from rfork.settings import Settings
from rfork.weights.content import hub_content
from rfork.weights.safetensors_file import CheckpointError
from seed_server.seed.checkpoint import Checkpoint, unreadable_named
from seed_server.seed.shards import StoredTensor, choose_files, list_tensors

_DOWNLOADS = 8
_COMMIT = re.compile("[0-9a-f]{40}")


class _HubUnavailable(CheckpointError):
    pass


class HubModel(Checkpoint):
    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        disable_progress_bars()
        self._repository, _, revision = name.partition("@")
        self._revision = revision or "main"
        self._cache = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=self._repository, repo_type="model")
        )
        self._files: list[str] = []
        with unreadable_named(self._cache):
            try:
                self._commit, sizes = self._ask_hub(settings.stall_timeout)
            except _HubUnavailable as outage:
                self._make_do_with_cache(outage, settings)
            else:
                self._choose(sizes, settings)

    def content(self) -> str:
        return hub_content(self._commit)

    def fetch(self) -> list[StoredTensor]:
        if absent := [file for file in self._files if not (self._snapshot / file).exists()]:
            logger.info(
                "rfork: downloading %d of the %d files of %s (%s in all)",
                len(absent),
                len(self._files),
                self.name,
                format_bytes(self.nbytes or 0),
            )
        with unreadable_named(self._cache), ThreadPoolExecutor(_DOWNLOADS, "rfork-download") as pool:
            paths = []
            for path in pool.map(self._locate, self._files):
                paths.append(path)
                if path.name in absent:
                    logger.info("rfork: downloaded %s", path.name)
            return list_tensors(paths)

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / self._commit

    def _ask_hub(self, timeout: float) -> tuple[str, dict[str, int]]:
        with self._failures_named():
            info = HfApi().model_info(
                self._repository, revision=self._revision, files_metadata=True, timeout=timeout
            )
        if not _COMMIT.fullmatch(info.sha or ""):
            raise _HubUnavailable(f"the hub names no commit for {self.name}: check HF_ENDPOINT")
        return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def _make_do_with_cache(self, outage: _HubUnavailable, settings: Settings) -> None:
        """An outage of the hub is when a warm cluster is needed most, and the commit is enough to ask peers."""
        reference = self._cache / "refs" / self._revision
        self._commit = reference.read_text().strip() if reference.is_file() else self._revision
        if not _COMMIT.fullmatch(self._commit):
            raise outage
        logger.info("rfork: taking %s to be commit %s, without the hub", self.name, self._commit)
        try:
            sizes = {path.name: path.stat().st_size for path in self._snapshot.glob("*") if path.is_file()}
            self._choose(sizes, settings)
        except CheckpointError:
            self.unreadable = str(outage)

    def _choose(self, sizes: dict[str, int], settings: Settings) -> None:
        if settings.weights_version is not None and "config.json" in sizes:
            self.config_json = self._locate("config.json").read_bytes()
        self.family, self._files = choose_files(self.name, sizes, settings.storage_format, self._locate)
        cached = [self._snapshot / file for file in self._files]
        if all(path.exists() for path in cached):
            self.tensors = list_tensors(cached)
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        elif all(sizes[file] for file in self._files):
            self.nbytes = sum(sizes[file] for file in self._files)

    def _locate(self, file: str) -> Path:
        if (cached := self._snapshot / file).exists():
            return cached
        with self._failures_named():
            return Path(hf_hub_download(self._repository, file, revision=self._commit))

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except RepositoryNotFoundError:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the hub: check it, and set HF_TOKEN if it is private"
            ) from None
        except RevisionNotFoundError:
            raise CheckpointError(
                f"{self._repository} has no revision {self._revision}: name a branch, a tag or a commit"
            ) from None
        except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
            why = str(error).strip().partition("\n")[0] or type(error).__name__
            raise _HubUnavailable(
                f"{self.name} is not a folder, and the hub did not supply it ({why}): "
                "check the name, the network and the room in HF_HOME"
            ) from error
