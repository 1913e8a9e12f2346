"""One file of a checkpoint, with all that can be known of it without reading it through."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rfork import threads
from rfork.checkpoint.downloads import Downloads
from rfork.checkpoint.ranges import DiskFile, StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.samples import sample_file
from rfork.checkpoint.stamps import Stamp, opened_unchanged, take_stamps
from rfork.protocol.identity import digest_of

# Network storage is only fast with many reads in flight.
READERS = 16
_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class LocalFile:
    """A file that is at hand."""

    path: Path
    stamp: Stamp
    samples: str

    @property
    def key(self) -> str:
        """Equal on every host that mounts this very file, until it is edited."""
        if self.stamp.is_made_up:
            return digest_of([self.stamp, str(self.path), _THIS_PROCESS])
        # A mounted bucket has times in whole seconds, and numbers its inodes as it meets them.
        return digest_of([self.stamp, self.samples, self.stamp.is_coarse and str(self.path.resolve())])


@dataclass(frozen=True)
class File:
    """A file in a folder, on the hub or in an object store."""

    size: int | None = None
    origin: str | None = None
    """What fixes its bytes in remote storage: a commit with a name, or an ETag."""
    sha256: str | None = None
    local: LocalFile | None = None
    remote: StoredFile | None = field(default=None, compare=False, repr=False)

    def open(self) -> StoredFile:
        """This very version, to read ranges of. Raises CheckpointError if its size is not known."""
        if self.local:
            return DiskFile(self.local.path, self.local.stamp)
        if self.remote is None:
            raise CheckpointError(f"the hub gives no size for {self.origin}: check HF_ENDPOINT")
        return self.remote


Files = dict[str, File]
"""By the name that the loader knows each by."""


def hub_origin(commit: str, name: str) -> str:
    """The `origin` of a file of the hub."""
    return f"hub:{commit}/{name}"


def describe_local(paths: Mapping[str, Path]) -> Files:
    """Stamps and samples these files. Raises CheckpointError."""
    downloads = Downloads()

    def describe(path: Path, stamp: Stamp) -> File:
        with opened_unchanged(path, stamp) as file:
            local = LocalFile(path, stamp, sample_file(file, stamp.size))
        if download := downloads.find(path, stamp):
            return File(stamp.size, hub_origin(download.commit, download.name), download.sha256, local)
        return File(stamp.size, local=local)

    stamps = take_stamps(list(paths.values()))
    with threads.pool("content", READERS) as pool:
        return dict(zip(paths, pool.map(describe, paths.values(), stamps), strict=True))
