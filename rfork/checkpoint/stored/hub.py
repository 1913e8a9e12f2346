"""A checkpoint on the Hugging Face Hub, pinned to a commit. Its weights are downloaded only if needed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.downloads import COMMIT
from rfork.checkpoint.files import File
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats, choose_files
from rfork.checkpoint.stamps import unreadable_named
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.checkpoint.stored.shards import list_local_tensors
from rfork.log import logger
from rfork.settings import Settings


class _HubUnavailable(CheckpointError):
    pass


class HubModel(Checkpoint):
    """A MODEL that is a hub id, with or without a revision."""

    location: HubCommit

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        disable_progress_bars()
        self._repository, _, revision = name.partition("@")
        self._revision = revision or "main"
        self._format = settings.storage_format
        self._cache = constants.HF_HUB_CACHE
        self._files: list[str] = []
        with unreadable_named(self._cache):
            try:
                self._ask_hub(settings.stall_timeout)
            except _HubUnavailable as outage:
                self._make_do_with_cache(outage)
            else:
                self._choose()
        self.content = Content(self._select, settings)

    def _ask_hub(self, timeout: float) -> None:
        with self._failures_named():
            info = HfApi().model_info(
                self._repository, revision=self._revision, files_metadata=True, timeout=timeout
            )
        if not COMMIT.fullmatch(info.sha or ""):
            raise _HubUnavailable(f"the hub names no commit for {self.name}: check HF_ENDPOINT")
        self.location = HubCommit(self._repository, str(info.sha))
        self.location.take_listing(info, timeout)

    def _make_do_with_cache(self, outage: _HubUnavailable) -> None:
        """An outage of the hub is when a warm cluster is needed most, and the commit is enough to ask peers."""
        commit = self._revision
        with suppress(LocalEntryNotFoundError):
            cached = snapshot_download(
                self._repository, revision=commit, local_files_only=True, allow_patterns=[]
            )
            commit = Path(cached).name
        if not COMMIT.fullmatch(commit):
            raise outage
        logger.info("rfork: taking %s to be commit %s, without the hub", self.name, commit)
        self.location = HubCommit(self._repository, commit)
        try:
            self._choose()
        except CheckpointError:
            if self._format != "auto":
                raise outage from None
            self._files, self.unreadable = [], str(outage)

    def _choose(self) -> None:
        hub = self.location
        self._files = choose_files(self.name, hub.names(), self._format, hub.locate)
        if set(self._files) <= set(hub.cached()):
            self.tensors = list_local_tensors([hub.snapshot / file for file in self._files])
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        elif all(sizes := [hub.listing.get(file, File()).size or 0 for file in self._files]):
            self.nbytes = sum(sizes)

    def _select(self) -> Selection:
        with unreadable_named(self._cache):
            files = self.location.describe(self._files)
            formats = alike_formats(self._format, self.location.names() if files else None)
            return Selection(formats, files, self.location.commit_name(files))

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
