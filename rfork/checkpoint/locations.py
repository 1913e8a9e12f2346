"""Where a checkpoint's files lie: a folder, or one commit of a model on the Hugging Face Hub."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rfork.checkpoint.downloads import SHA256
from rfork.checkpoint.files import File, Files, describe_local, hub_origin
from rfork.checkpoint.hub_cache.writer import CacheEntry
from rfork.checkpoint.hub_file import HubFile
from rfork.checkpoint.ranges import first_line
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import choose_files, files_under
from rfork.protocol.identity import COMMIT_NAME
from rfork.threads import within

if TYPE_CHECKING:
    from huggingface_hub.hf_api import ModelInfo


class Location(ABC):
    """The files of one model."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of all its files, relative to it."""

    @abstractmethod
    def locate(self, name: str) -> Path:
        """Bring one small file to hand."""

    @abstractmethod
    def describe(self, names: Collection[str]) -> Files:
        """As a storage load would find these files now. Nothing is downloaded."""

    def commit_name(self, files: Files) -> str | None:
        """A name that needs no listing, if `files` are what default settings pick at a commit of the hub."""
        return None


class LocalFolder(Location):
    """A folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return files_under(self.path)

    def locate(self, name: str) -> Path:
        return self.path / name

    def describe(self, names: Collection[str]) -> Files:
        return describe_local({name: self.path / name for name in names})


class HubCommit(Location):
    """A model of the hub. What its cache holds takes the place of the hub's file, as it does in a load."""

    def __init__(self, repository: str, commit: str, cache: str | None = None) -> None:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        self.repository = repository
        self.commit = commit
        self.listing: Files = {}
        """Empty unless the hub has answered, or a record stands in for it."""
        self.is_listed_in_full = True
        self._cache = cache or constants.HF_HUB_CACHE
        folder = repo_folder_name(repo_id=repository, repo_type="model")
        self.snapshot = Path(self._cache, folder, "snapshots", commit)
        self._blobs = Path(self._cache, folder, "blobs")

    def take_listing(self, info: "ModelInfo", timeout: float) -> None:
        """From `model_info` with `files_metadata`. Some mirrors give sizes and hashes only in the tree."""
        from huggingface_hub import HfApi, RepoFile, hf_hub_url

        found = {file.rfilename: (file.size, file.lfs) for file in info.siblings or ()}
        if not any(lfs for _, lfs in found.values()):
            tree = HfApi().list_repo_tree(self.repository, revision=self.commit, recursive=True)
            with suppress(Exception):  # The commit names the files well enough.
                entries = within(timeout, lambda _: list(tree))
                found |= {e.path: (e.size, e.lfs) for e in entries if isinstance(e, RepoFile)}
        for name, (size, lfs) in found.items():
            sha256 = lfs.sha256 if lfs and SHA256.fullmatch(lfs.sha256) else None
            url, download = (
                hf_hub_url(self.repository, name, revision=self.commit),
                partial(self.locate, name),
            )
            remote = (
                None if size is None else HubFile(f"{self.repository}/{name}", size, timeout, url, download)
            )
            if remote and sha256:
                remote.cache_entry = CacheEntry(self._blobs / sha256, self.snapshot / name)
            self.listing[name] = File(size, hub_origin(self.commit, name), sha256, remote=remote)

    def cached(self) -> list[str]:
        """The names of the files that have been downloaded."""
        names = files_under(self.snapshot) if self.snapshot.is_dir() else []
        return [name for name in names if (self.snapshot / name).exists()]

    def names(self) -> list[str]:
        return sorted({*self.listing, *self.cached()})

    def locate(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if (cached := self.snapshot / name).exists():
            return cached
        try:
            return Path(hf_hub_download(self.repository, name, revision=self.commit, cache_dir=self._cache))
        except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
            raise CheckpointError(
                f"the hub did not supply {name} of {self.repository} ({first_line(error)}): "
                "check the network, HF_TOKEN and the room in HF_HOME"
            ) from error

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
