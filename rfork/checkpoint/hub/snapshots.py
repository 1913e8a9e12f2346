"""A directory of the Hugging Face cache, whose path names the commit that it holds."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rfork.checkpoint.files import File, Files, hub_origin
from rfork.checkpoint.hub.downloads import COMMIT
from rfork.checkpoint.locations import HubCommit, LocalFolder
from rfork.checkpoint.selection import has_weights

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

_MODEL_PREFIX = "models--"
_UNSHARDED = {"model.safetensors", "consolidated.safetensors"}
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")


def commit_at(folder: Path) -> HubCommit | None:
    """Return the commit whose snapshot this is, if it is one."""
    folder = folder.resolve()
    repository = folder.parent.parent
    if not (
        COMMIT.fullmatch(folder.name)
        and folder.parent.name == "snapshots"
        and repository.name.startswith(_MODEL_PREFIX)
    ):
        return None
    name = repository.name.removeprefix(_MODEL_PREFIX).replace("--", "/")
    return HubCommit(name, folder.name, str(repository.parent))


def cached_tree(hub: HubCommit) -> "list[RepoFile]":
    """Return the listing that a download has left in the cache, if any."""
    from huggingface_hub import get_cached_repo_tree

    with suppress(Exception):  # Its errors differ from release to release.
        return get_cached_repo_tree(hub.repository, revision=hub.commit, cache_dir=hub.snapshot.parents[2])
    return []


def has_cached_weights(hub: HubCommit) -> bool:
    """Return whether the snapshot holds weights, and not just some shards of them."""
    return hub.snapshot.is_dir() and has_weights(hub.snapshot) and not lacks_shards(hub.snapshot)


def lacks_shards(snapshot: Path) -> bool:
    """Return whether it is left from a download that was cut short, and so has no weights that could be loaded."""
    names = [path.name for path in snapshot.glob("*") if path.exists()]
    sets = Counter(match.groups() for name in names if (match := _SHARD.fullmatch(name)))
    is_whole = any(count >= int(total) for (_, total, _), count in sets.items())
    return bool(sets) and not is_whole and _UNSHARDED.isdisjoint(names)


class HubSnapshot(LocalFolder):
    """A snapshot is a directory of the Hub's cache.

    Under HF_HUB_OFFLINE, vLLM takes a Hub id for one. It may lack the weights.
    """

    def __init__(self, path: Path, hub: HubCommit, *, stands_for_weights: bool) -> None:
        """Unless it `stands_for_weights`, the commit names only weights that are here."""
        super().__init__(path)
        self._hub = hub
        self._stands_for_weights = stands_for_weights

    def commit_name(self, files: Files) -> str | None:
        if not files:
            return self._hub.commit_name(files) if self._stands_for_weights else None
        hub = self._hub
        listing = {file.path: File(file.size, hub_origin(hub.commit, file.path)) for file in cached_tree(hub)}
        if any(name.endswith(".index.json") and not self.locate(name).exists() for name in listing):
            return None  # It would have to be downloaded.
        hub.listing = listing
        return hub.commit_name(files)
