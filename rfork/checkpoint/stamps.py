"""Opening a checkpoint's files, and their stamps: the metadata by which a change to a file shows."""

import ctypes
import errno
import fcntl
import json
import os
import signal
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from rfork.checkpoint.json_limits import MAX_JSON_BYTES, check_json_limits
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.util import threads

# The values of f_type in statfs(2).
_IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)  # tmpfs, ramfs, hugetlbfs
_ON_LOCAL_DISK = (0xEF53, 0x58465342, 0x9123683E)  # ext4, XFS, Btrfs
_OVERLAY = 0x794C7630
_FS_IOC_FIEMAP = 0xC020660B
_SYNC_AND_MAP_ONE_BYTE = struct.pack("QQIIII", 0, 1, 1, 0, 0, 0)


def track_writes(file: BinaryIO) -> bool:
    """Make any later write to the file change its ctime. Return False where that cannot be done.

    A write through a memory map changes a file's times only when it makes a clean page dirty. Later writes to that
    page go unrecorded until the kernel has written it back. A file system in memory never writes back.
    """
    descriptor = file.fileno()
    kind = _file_system(descriptor)
    if kind in _IN_MEMORY:
        return False
    if kind in _ON_LOCAL_DISK and _has_no_writer(descriptor):
        return True  # This spares a file that was just copied the wait for its write-back.
    with suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)  # Waits for a long write(), which set the times when it began.
        file.seek(0)
    try:
        if kind == _OVERLAY:
            # An overlay hides its layers' types, may ignore fsync, and grants a lease beside a mapping. This
            # request reaches the real file, writes it back, and fails unless the file is on a disk.
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, _SYNC_AND_MAP_ONE_BYTE)
        else:
            os.fdatasync(descriptor)
    except OSError as error:
        return kind != _OVERLAY and error.errno in (errno.EINVAL, errno.EROFS)  # A read-only image.
    return True


def _file_system(descriptor: int) -> int:
    info = (ctypes.c_ulong * 32)()
    if ctypes.CDLL(None, use_errno=True).fstatfs(descriptor, info):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(info[0]) & 0xFFFFFFFF


def _has_no_writer(descriptor: int) -> bool:
    """The kernel grants a read lease only to the file's owner, and only if nobody has it open for writing."""
    try:
        # A writer that comes meanwhile causes a signal. SIGIO would end the process, and SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


# Network storage is only fast with many reads in flight.
READERS = 16
SECOND = 10**9
FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2
CLOCK_SKEW = 300 * SECOND
# Reproducible images give every file a time at or near 1970 or 1980.
_EARLIEST_REAL_TIME = 10**9 * SECOND
_NOT_FILES = {stat.S_IFDIR: "directory", stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}


class Stamp(NamedTuple):
    """`Stamp` is a file's metadata, less its device number, which differs between the hosts of a shared volume."""

    size: int
    mtime: int
    ctime: int
    """Tools put the modification time back, but cannot set this."""
    inode: int
    """`touch` and `chmod -R` give different files the same times."""

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        """Return the stamp of an open file. NFS asks the server anew on opening, and not on `stat`."""
        info = os.fstat(file.fileno())
        return cls(info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)

    @property
    def is_coarse(self) -> bool:
        """Return whether the file system keeps whole seconds."""
        return self.ctime % SECOND == 0

    @property
    def is_made_up(self) -> bool:
        """Return whether the time says nothing of the file's history."""
        return self.ctime < _EARLIEST_REAL_TIME


def open_regular(path: Path) -> BinaryIO:
    """Open a file for unbuffered reading. It raises OSError for a FIFO, a device or a directory, without blocking."""
    _check_regular(path, path.stat())  # Merely opening a device can have an effect.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except BlockingIOError:
        # A file server holds a lease on it, which the kernel revokes within its own timeout.
        descriptor = os.open(path, os.O_RDONLY)
    try:
        _check_regular(path, os.fstat(descriptor))
        os.set_blocking(descriptor, True)
    except OSError:
        os.close(descriptor)
        raise
    return os.fdopen(descriptor, "rb", buffering=0)


def _check_regular(path: Path, info: os.stat_result) -> None:
    if not stat.S_ISREG(info.st_mode):
        kind = _NOT_FILES.get(stat.S_IFMT(info.st_mode), "device")
        raise OSError(errno.EINVAL, f"it is a {kind}, not a regular file", str(path))


def read_json(path: Path) -> Any:
    """Return the value in a JSON file. It raises CheckpointError, quickly, whatever is wrong with the file."""
    with unreadable_named(path), open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} has {size} bytes, too many for a JSON file: download it again")
        text = file.read()
    try:
        check_json_limits(text)
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged, or is not JSON ({error}): download it again") from None


def take_stamps(paths: Sequence[Path]) -> list[Stamp]:
    """Stamp these files, and wait until the file system's clock has moved on: an edit in a stamp's own tick would not
    show.
    """
    stamps = threads.map_parallel("stamp", _stamp, paths, READERS)
    if stamps:
        recent = time.time_ns() - CLOCK_SKEW
        is_coarse = any(stamp.is_coarse and stamp.ctime > recent for stamp in stamps)
        time.sleep(_COARSE_TICK_SECONDS if is_coarse else FINE_TICK_SECONDS)
    return stamps


def _stamp(path: Path) -> Stamp:
    with unreadable_named(path), open_regular(path) as file:
        track_writes(file)  # NFS and ZFS set the times only when they write a page back.
        return Stamp.of(file)


@contextmanager
def opened_unchanged(path: Path, stamp: Stamp) -> Iterator[BinaryIO]:
    """Open a file, and raise CheckpointError unless it has this stamp both before and after it is read."""
    with unreadable_named(path), open_regular(path) as file:
        if Stamp.of(file) != stamp:
            raise changed(path)
        yield file
        with open_regular(path) as again:
            if Stamp.of(again) != stamp:
                raise changed(path)


def changed(path: Path | str) -> CheckpointError:
    """Return the error for a file that did not hold still."""
    return CheckpointError(f"{path} changed while it was being read: start again once nothing writes to it")


@contextmanager
def unreadable_named(path: Path | str) -> Iterator[None]:
    """Turn an OSError into a CheckpointError that names the file."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename or path}: {error.strerror or error}. Check the path and its permissions"
        ) from error
