"""Leaving a file that was read in ranges in the hub's cache, as a download would have."""

import fcntl
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rfork.checkpoint.stamps import FINE_TICK_SECONDS
from rfork.util.log import logger


class CacheEntry(NamedTuple):
    """Where huggingface_hub keeps one file."""

    blob: Path
    """Its name is the file's SHA-256."""
    link: Path


class CacheWriter:
    """Takes a file's ranges in any order, from any thread. If it fails, the file is merely not cached."""

    def __init__(self, entry: CacheEntry) -> None:
        """Raises OSError if the cache cannot be written, or another process is writing this file."""
        self._entry = entry
        self._path = entry.blob.with_suffix(".rfork-incomplete")
        self._error: OSError | None = None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self._path.open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._lock.fileno()), self._path.stat()):
                raise FileExistsError(entry.blob)
        except OSError:
            self._lock.close()
            raise

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """A call that outlasts `close` finds no file."""
        try:
            if self._error is None:
                with self._path.open("r+b") as file:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            self._error = error

    def close(self, *, complete: bool) -> None:
        """Peers may have supplied ranges, so the file enters the cache only if it has the hub's SHA-256."""
        try:
            if complete:
                self._install()
        except OSError as error:
            logger.info("rfork: %s is not kept in the hub's cache: %s", self._entry.link.name, error)
        finally:
            with self._lock, suppress(OSError):
                if os.path.samestat(os.fstat(self._lock.fileno()), self._path.stat()):
                    self._path.unlink()

    def _install(self) -> None:
        if self._error:
            raise self._error
        blob, link = self._entry
        with self._path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                raise OSError("its SHA-256 is not the one that the hub lists")
        # In the order, and with the times, by which a download is known to be untouched.
        link.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        if not blob.exists():
            self._path.rename(blob)
            time.sleep(FINE_TICK_SECONDS)
        link.symlink_to(os.path.relpath(blob, link.parent))
