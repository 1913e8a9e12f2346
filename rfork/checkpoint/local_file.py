"""A file on a volume, pinned to one version: by its stamp, or by its bytes where a stamp proves nothing."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from xxhash import xxh3_128

from rfork.checkpoint.ranges import DiskFile, digest_blocks
from rfork.checkpoint.samples import sample_file
from rfork.checkpoint.stamps import Stamp, opened_unchanged, track_writes
from rfork.protocol.identity import digest_of

_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class LocalFile:
    """`LocalFile` is one version of a file. Two of these are equal only if the file has not changed between them."""

    path: Path
    stamp: Stamp
    samples: str
    blocks: bytes | None = field(default=None, repr=False)
    """The digests of all its blocks, if it can be written to without a change of its stamp."""
    shared_hashes: Path | None = field(default=None, compare=False)
    """A directory beside a download, in which its hash is remembered for all who mount it."""

    @classmethod
    def examine(cls, path: Path, stamp: Stamp, shared_hashes: Path | None) -> Self:
        """Return the file with a stamp from `take_stamps`. It raises CheckpointError."""
        with opened_unchanged(path, stamp) as file:
            blocks = None if track_writes(file) else digest_blocks(file)
            return cls(path, stamp, sample_file(file, stamp.size), blocks, shared_hashes)

    @property
    def key(self) -> str:
        """Return a name that no other bytes have. It is equal on every host that mounts this very file."""
        if self.blocks is not None:
            return xxh3_128(self.blocks).hexdigest()
        if self.stamp.is_made_up:
            return digest_of([self.stamp, str(self.path), _THIS_PROCESS])
        # A mounted bucket has times in whole seconds, and numbers its inodes as it meets them.
        return digest_of([self.stamp, self.samples, self.stamp.is_coarse and str(self.path.resolve())])

    def open(self) -> DiskFile:
        """Open this version of the file, to read ranges of it."""
        return DiskFile(self.path, self.stamp, self.blocks)
