"""The sets of files that `--cache-dir` keeps across the daemon's restarts.

Each is one file: a line with the format's version, the manifest's fingerprint and its length; then the manifest as it
is sent; then its segment.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from rfork.caches.manifest import FileManifest
from rfork.errors import ForkError, Reason, SettingsError
from rfork.payload import Payload
from rfork.payload.segment import HostBuffer
from rfork.protocol.identity import Identity, digest_of
from rfork.protocol.messages import MAX_MANIFEST_BYTES
from rfork.util.files import write_atomically
from rfork.util.log import logger

_SUFFIX = ".rfork-set-v1"
_HEADER = re.compile(rb"rfork set 1 ([0-9a-f]{32}) (\d{1,9})\n")
_LONGEST_HEADER = 64
_ABANDONED_AFTER_SECONDS = 3600


class DiskCache:
    """A disk cache holds sets of files in a directory, up to a number of bytes. Other files there are left alone."""

    def __init__(self, folder: Path, limit: int) -> None:
        """Open the directory, and make it if need be. Raise SettingsError if it cannot be written."""
        self._folder, self._limit = folder, limit
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            detail = f"cannot write into --cache-dir {folder}: {error.strerror}. Name a writable directory"
            raise SettingsError(detail) from None
        for draft in folder.glob(".rfork-*"):  # A daemon was killed while it wrote.
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(draft)

    def path_of(self, subject: Identity) -> Path:
        """Return the file for the one set of this identity."""
        return self._folder / f"{digest_of(subject.as_dict())}{_SUFFIX}"

    def files(self) -> dict[Path, int]:
        """Return the size of each set's file, the most recently used first."""
        found = {}
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):
                if path.is_file():
                    found[path] = path.stat()
        return {
            path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)
        }

    def read(self, path: Path) -> tuple[FileManifest, HostBuffer]:
        """Return a set whose bytes match their digests. Raise ForkError otherwise. The caller checks its signature."""
        try:
            with path.open("rb") as file:
                header = _HEADER.fullmatch(file.readline(_LONGEST_HEADER))
                if header is None or int(header[2]) > MAX_MANIFEST_BYTES:
                    raise ForkError(Reason.BAD_MANIFEST, "its first line is damaged")
                manifest = FileManifest.parse(file.read(int(header[2])), header[1].decode())
                if os.fstat(file.fileno()).st_size - file.tell() != manifest.nbytes:
                    raise ForkError(Reason.DIGEST_MISMATCH, "it has another length than its manifest says")
                file.readinto((buffer := HostBuffer(manifest.nbytes)).view)
        except OSError as error:
            raise ForkError(Reason.STORAGE_FAILED, str(error.strerror)) from None
        if len(Payload(manifest, [buffer]).wrong_among(np.arange(len(manifest.chunks)))):
            raise ForkError(Reason.DIGEST_MISMATCH, "its bytes do not match their digests")
        return manifest, buffer

    def write(
        self, path: Path, manifest: FileManifest, content: memoryview, in_use: Collection[Path]
    ) -> None:
        """Store a set, after removing the oldest files that are not `in_use` until it fits. A failure is logged."""
        header = f"rfork set 1 {manifest.fingerprint} {len(manifest.body)}\n".encode()
        self.trim(
            {path, *in_use}, len(header) + len(manifest.body) + len(content) - self.files().get(path, 0)
        )
        try:
            write_atomically(path, header, manifest.body, content)
        except OSError as error:
            logger.warning("rfork: cannot keep a set in --cache-dir %s: %s", self._folder, error.strerror)

    def trim(self, in_use: Collection[Path], room: int = 0) -> None:
        """Remove the oldest files that are not `in_use`, until `room` more bytes fit within the limit."""
        files = self.files()
        excess = sum(files.values()) + room - self._limit
        for path in reversed(files):
            if excess > 0 and path not in in_use:
                self.remove(path)
                excess -= files[path]

    def note_use(self, path: Path) -> None:
        """Make a set the most recently used."""
        with suppress(OSError):
            os.utime(path)

    def remove(self, path: Path) -> None:
        """Delete a set's file."""
        with suppress(OSError):
            path.unlink()
