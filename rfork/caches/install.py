"""Putting a set's entries into their directories: whole, never over a local one, and never through a link."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rfork.caches.cache import Cache
from rfork.caches.file_set import FileSet
from rfork.caches.manifest import STAGING_PREFIX, SetEntry
from rfork.errors import ForkError, Reason

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)
# Locks of directories do not reach across the hosts of a shared volume, so age counts too.
_ABANDONED_AFTER_SECONDS = 600


def install(files: FileSet, caches: Iterable[Cache]) -> Counter[str]:
    """Install the entries of these caches, and count them by cache. It raises ForkError.

    All are written aside first, so a full disk installs none. Many processes may do this at once.
    """
    by_name, installed = {cache.name: cache for cache in caches}, Counter[str]()
    wanted = [
        (by_name[entry.cache], entry, views) for entry, views in files.contents if entry.cache in by_name
    ]
    staging: dict[str, Path] = {}
    staged: list[tuple[Cache, SetEntry]] = []
    try:
        with ExitStack() as stack:
            for cache, entry, views in wanted:
                if _is_there(cache.folder / entry.name):
                    continue
                if cache.name not in staging:
                    staging[cache.name] = stack.enter_context(_staging_folder(cache.folder))
                _stage(cache, entry, views, Path(files.manifest.folders[cache.name]), staging[cache.name])
                staged.append((cache, entry))
            for cache, entry in staged:
                path = staging[cache.name] / entry.name
                if cache.adopt(path) and _move(path, cache.folder, entry.name):
                    installed[cache.name] += 1
    except OSError as error:
        raise ForkError(
            Reason.CANNOT_INSTALL, f"cannot write into {cache.folder}: {error.strerror}"
        ) from error
    return installed


def _is_there(path: Path) -> bool:
    """Libraries make an entry's directory before they look into it."""
    return path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists())


@contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError), _opened(other) as descriptor:
            if time.time() - os.fstat(descriptor).st_mtime > _ABANDONED_AFTER_SECONDS:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory("", STAGING_PREFIX, parent, True) as name, _opened(name) as descriptor:
        with suppress(OSError):  # NFS locks no directories.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Path(name)


@contextmanager
def _opened(folder: Path | str, inside: int | None = None) -> Iterator[int]:
    descriptor = os.open(folder, _FOLDER, dir_fd=inside)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _stage(cache: Cache, entry: SetEntry, views: list[memoryview], packed_in: Path, staging: Path) -> None:
    for file, view in zip(entry.files, views, strict=True):
        path = staging / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o777 if file.executable else 0o666, exist_ok=False)
        path.write_bytes(cache.relocate(file.name, bytes(view), packed_in))
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns))  # Build tools compare them.


def _move(staged: Path, folder: Path, name: str) -> bool:
    """False if something else has its place, or a link stands on the way."""
    *parents, last = name.split("/")
    try:
        with ExitStack() as stack:
            descriptor = stack.enter_context(_opened(folder.resolve()))
            for parent in parents:
                with suppress(FileExistsError):
                    os.mkdir(parent, dir_fd=descriptor)
                descriptor = stack.enter_context(_opened(parent, descriptor))
            if _is_there(folder / name):
                return False
            os.rename(staged, last, dst_dir_fd=descriptor)
    except OSError as error:
        if error.errno not in _TAKEN:
            raise
        return False
    return True
