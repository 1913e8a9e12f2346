"""Where a checkpoint's files lie: a directory, or one commit of a model on the Hugging Face Hub."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from rfork.checkpoint.files import File, Files, describe_local, hub_origin
from rfork.checkpoint.hub.downloads import COMMIT, SHA256
from rfork.checkpoint.hub.file import CacheEntry, HubFile
from rfork.checkpoint.hub.requests import HubDown, Token, is_known_down, patiently, why_failed
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import choose_files, files_under
from rfork.protocol.identity import COMMIT_NAME


class Location(ABC):
    """A location is the place where one model's files lie."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the relative names of all its files."""

    @abstractmethod
    def locate(self, name: str) -> Path:
        """Bring one small file to hand."""

    @abstractmethod
    def describe(self, names: Collection[str]) -> Files:
        """Describe these files as a storage load would find them now. Nothing is downloaded."""

    def commit_name(self, files: Files) -> str | None:
        """Return a name that needs no listing, if `files` are what default settings pick at a commit of the Hub."""
        return None


class LocalFolder(Location):
    """This location is a local directory."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return files_under(self.path)

    def locate(self, name: str) -> Path:
        return self.path / name

    def describe(self, names: Collection[str]) -> Files:
        return describe_local({name: self.path / name for name in names})


class HubCommit(Location):
    """This location is one commit of a model on the Hub.

    What its cache holds takes the place of the Hub's file, as it does in a load.
    """

    def __init__(self, repository: str, commit: str, cache: str | None = None, token: Token = None) -> None:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        self.repository = repository
        self.commit = commit
        self.token = token
        self.listing: Files = {}
        """Empty unless the Hub has answered, or a record stands in for it."""
        self.is_listed_in_full = True
        self.blob_ids: dict[str, str] = {}
        """Git's name for each file, if the Hub has listed them."""
        self._cache = cache or constants.HF_HUB_CACHE
        folder = repo_folder_name(repo_id=repository, repo_type="model")
        self.snapshot = Path(self._cache, folder, "snapshots", commit)
        self._blobs = Path(self._cache, folder, "blobs")

    @classmethod
    def ask_hub(
        cls, repository: str, revision: str, timeout: float, cache: str | None = None, token: Token = None
    ) -> "HubCommit":
        """Return the commit that a revision means, with its listing. Call it through `once` or `patiently`."""
        from huggingface_hub import HfApi, RepoFile

        api = HfApi(token=token)
        info = api.model_info(repository, revision=revision, files_metadata=True, timeout=timeout)
        if not COMMIT.fullmatch(info.sha or ""):
            raise CheckpointError(f"the hub names no commit for {repository}: check HF_ENDPOINT")
        hub = cls(repository, str(info.sha), cache, token)
        found = {file.rfilename: (file.size, file.lfs) for file in info.siblings or ()}
        hub.blob_ids = {file.rfilename: file.blob_id for file in info.siblings or () if file.blob_id}
        if not any(lfs for _, lfs in found.values()):  # Some mirrors give sizes and hashes only in the tree.
            with suppress(Exception):  # The library has retried, and the commit names the files well enough.
                tree = api.list_repo_tree(repository, revision=hub.commit, recursive=True)
                found |= {e.path: (e.size, e.lfs) for e in tree if isinstance(e, RepoFile)}
        for name, (size, lfs) in found.items():
            hub.add(name, size, lfs.sha256 if lfs and SHA256.fullmatch(lfs.sha256) else None, timeout)
        return hub

    def add(self, name: str, size: int | None, sha256: str | None, timeout: float) -> None:
        """List one file. Unless this process is offline, its ranges can then be read."""
        from huggingface_hub import constants

        remote = None
        if size is not None and not constants.HF_HUB_OFFLINE:
            remote = self.remote(name, size, timeout, partial(self._download, name))
            remote.cache_entry = CacheEntry(self._blobs / sha256, self.snapshot / name) if sha256 else None
        self.listing[name] = File(size, hub_origin(self.commit, name), sha256, remote=remote)

    def remote(self, name: str, size: int, timeout: float, download: Callable[[], Path] | None) -> HubFile:
        """Return one file, as the Hub has it."""
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repository, name, revision=self.commit)
        return HubFile(f"{self.repository}/{name}", size, timeout, url, download, self.token)

    def cached(self) -> list[str]:
        """Return the names of the files that have been downloaded."""
        names = files_under(self.snapshot) if self.snapshot.is_dir() else []
        return [name for name in names if (self.snapshot / name).exists()]

    def names(self) -> list[str]:
        return sorted({*self.listing, *self.cached()})

    def locate(self, name: str) -> Path:
        """Download one small file, unless the cache has it.

        It waits out an outage, but fails at once if this process has just given up on the Hub.
        """
        if (cached := self.snapshot / name).exists():
            return cached
        if is_known_down():
            raise HubDown(f"the hub is down, and {name} of {self.repository} is not in its cache")
        return self._download(name)

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        def download(_timeout: float) -> str:
            return hf_hub_download(
                self.repository, name, revision=self.commit, cache_dir=self._cache, token=self.token
            )

        try:
            return Path(patiently(download, 0, retries=0))  # The library has its own retries.
        except Exception as error:  # noqa: BLE001 - its HTTP library differs from release to release
            raise CheckpointError(
                f"the hub did not supply {name} of {self.repository} ({why_failed(error)}): "
                "check the network, HF_TOKEN and the room in HF_HOME"
            ) from None

    def describe(self, names: Collection[str]) -> Files:
        for name in names:  # What another commit shares with this one needs only a link.
            if (sha256 := self.listing.get(name, File()).sha256) and (self._blobs / sha256).is_file():
                with suppress(CheckpointError):
                    self.locate(name)
        local = describe_local({name: path for name in names if (path := self.snapshot / name).exists()})
        return {name: local.get(name) or self.listing[name] for name in names}

    def commit_name(self, files: Files) -> str | None:
        if not (self.listing and self.is_listed_in_full):
            return None if files else COMMIT_NAME + self.commit
        with suppress(CheckpointError):
            usual = {name: self.listing[name] for name in choose_files("", self.listing, "auto", self.locate)}
            if usual.keys() == files.keys() and all(
                file.origin == usual[name].origin and usual[name].sha256 in (None, file.sha256)
                for name, file in files.items()
            ):
                return COMMIT_NAME + self.commit
        return None
