"""File stamps: what the file system says of a file, which no edit can leave as it was."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from rfork.checkpoint.safetensors_file import CheckpointError

SECOND = 10**9
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2
_CLOCK_SKEW = 300 * SECOND
# Reproducible images give every file a time at or near 1970 or 1980.
_EARLIEST_REAL_TIME = 10**9 * SECOND


class Stamp(NamedTuple):
    """A file's metadata, less its device number, which differs between the hosts of a shared volume."""

    size: int
    mtime: int
    ctime: int
    """Tools put the modification time back, but cannot set this."""
    inode: int
    """`touch` and `chmod -R` give different files the same times."""

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        """Of an open file, since NFS asks the server anew on opening, and not on `stat`."""
        info = os.fstat(file.fileno())
        return cls(info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)

    @property
    def is_coarse(self) -> bool:
        """Whether the file system keeps whole seconds."""
        return self.ctime % SECOND == 0

    @property
    def is_made_up(self) -> bool:
        """Whether the time says nothing of the file's history."""
        return self.ctime < _EARLIEST_REAL_TIME


def take_stamps(paths: Sequence[Path]) -> list[Stamp]:
    """Returns once the file system's clock has moved on: an edit in a stamp's own tick would not show."""
    stamps = []
    for path in paths:
        with unreadable_named(path), path.open("rb", buffering=0) as file:
            stamps.append(Stamp.of(file))
    if fresh := [stamp for stamp in stamps if stamp.ctime > time.time_ns() - _CLOCK_SKEW]:
        time.sleep(_COARSE_TICK_SECONDS if all(s.is_coarse for s in fresh) else _FINE_TICK_SECONDS)
    return stamps


@contextmanager
def opened_unchanged(path: Path, stamp: Stamp) -> Iterator[BinaryIO]:
    """Raises CheckpointError unless the file has this stamp both before and after it is read."""
    with unreadable_named(path), path.open("rb", buffering=0) as file:
        if Stamp.of(file) != stamp:
            raise changed(path)
        yield file
        with path.open("rb", buffering=0) as again:
            if Stamp.of(again) != stamp:
                raise changed(path)


def changed(path: Path | str) -> CheckpointError:
    """The error for a file that did not hold still."""
    return CheckpointError(f"{path} changed while it was being read: start again once nothing writes to it")


@contextmanager
def unreadable_named(path: Path | str) -> Iterator[None]:
    """Turns an OSError into a CheckpointError that names the file."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename or path}: {error.strerror or error}. Check the path and its permissions"
        ) from error
