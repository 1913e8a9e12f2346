"""One file of a checkpoint, with all that can be known of it without reading it through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from rfork.checkpoint.hashing import remembered
from rfork.checkpoint.hub.downloads import Download, Downloads
from rfork.checkpoint.local_file import LocalFile
from rfork.checkpoint.ranges import StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import READERS, Stamp, take_stamps
from rfork.util import threads

# Small downloads are checked at once, up to this many bytes. That covers the files that Git LFS does not hold.
_CHECKED_AT_ONCE_BYTES = 32 << 20


@dataclass(frozen=True)
class File:
    """`File` is a file in a directory, on the Hub or in an object store."""

    size: int | None = None
    origin: str | None = None
    """What fixes its bytes in remote storage: a commit with a name, or one version of an object."""
    sha256: str | None = None
    local: LocalFile | None = None
    remote: StoredFile | None = field(default=None, compare=False, repr=False)

    def open(self) -> StoredFile:
        """Open this very version of the file, to read ranges of it. It raises CheckpointError if its size is
        not known.
        """
        if self.local:
            return self.local.open()
        if self.remote is None:
            raise CheckpointError(f"the hub gives no size for {self.origin}: check HF_ENDPOINT")
        return self.remote


Files = dict[str, File]
"""By the name that the loader knows each by."""


def hub_origin(commit: str, name: str) -> str:
    """Return the `origin` of a file of the Hub."""
    return f"hub:{commit}/{name}"


def describe_local(paths: Mapping[str, Path]) -> Files:
    """Stamp and sample these local files, and return their descriptions. It raises CheckpointError."""
    stamps, downloads = dict(zip(paths, take_stamps(list(paths.values())), strict=True)), Downloads()
    by_size = sorted(stamps, key=lambda name: stamps[name].size)
    totals = accumulate(stamps[name].size for name in by_size)
    small = {name for name, total in zip(by_size, totals, strict=True) if total <= _CHECKED_AT_ONCE_BYTES}

    def describe(name: str) -> File:
        return _describe(paths[name], stamps[name], downloads.find(paths[name], stamps[name]), name in small)

    return dict(zip(paths, threads.map_parallel("content", describe, paths, READERS), strict=True))


def _describe(path: Path, stamp: Stamp, download: Download | None, is_small: bool) -> File:
    local = LocalFile.examine(path, stamp, download.own_directory if download else None)
    sha256 = remembered(local)
    if download and (
        (download.is_untouched and local.blocks is None)
        or sha256 == download.etag
        or (is_small and download.has_content(local.open().read(0, stamp.size)))
    ):
        return File(stamp.size, hub_origin(download.commit, download.name), download.sha256 or sha256, local)
    return File(stamp.size, sha256=sha256, local=local)
