"""Hashing files in full, once: each SHA-256 is remembered under the file's key, in this user's cache."""

import fcntl
import hashlib
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rfork.checkpoint.local_file import LocalFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import CLOCK_SKEW, SECOND, open_regular, opened_unchanged
from rfork.protocol.identity import digest_of
from rfork.report.progress import Progress
from rfork.util import threads

_THREADS = 8
_BLOCK_BYTES = 8 << 20
_LOCK_POLL_SECONDS = 0.05
_ENTRIES = "sha256-v2"
_SLOWEST_HASH_BYTES_A_SECOND = 10 << 20


def remembered(file: LocalFile) -> str | None:
    """Return the file's SHA-256, if it has been worked out before."""
    for entry in _entries(file):
        if sha256 := _read_entry(entry, file):
            return sha256
    # A v1 entry was made with no regard for memory maps. It is right if the hashing began after the kernel had
    # written the file back, which takes about half a minute: from then on, a write changes the stamp.
    old = _user_cache() / "sha256-v1" / file.key
    sound_after = file.stamp.ctime + CLOCK_SKEW + file.stamp.size * SECOND // _SLOWEST_HASH_BYTES_A_SECOND
    with suppress(OSError):
        if old.stat().st_mtime_ns > sound_after:
            return _read_entry(old, file)
    return None


def hash_files(files: Sequence[LocalFile], timeout: float) -> dict[LocalFile, str]:
    """Return the SHA-256 of each file.

    It raises CheckpointError if a file changes, or if nothing arrives from storage for `timeout`.
    """
    progress = Progress(f"hashing {files[0].path.parent}", sum(file.stamp.size for file in files))
    waiting, hashes = list(files), dict[LocalFile, str]()
    news: queue.SimpleQueue[int | CheckpointError] = queue.SimpleQueue()

    def work() -> None:
        try:
            while True:
                file = waiting.pop(0)
                with _locked(file, timeout, news.put):
                    hashes[file] = remembered(file) or _hash(file, news.put)
                news.put(0)
        except CheckpointError as error:
            news.put(error)
        except IndexError:
            return

    # Not an executor, whose threads would keep a stopping process alive until their files end.
    for _ in files[:_THREADS]:
        threads.start("hash", work)
    try:
        while len(hashes) < len(set(files)):
            if isinstance(item := news.get(timeout=timeout), CheckpointError):
                raise item
            progress.add(item)
    except queue.Empty:
        raise CheckpointError(
            f"hashing {files[0].path.parent} made no progress in {timeout:g} s: check its volume"
        ) from None
    finally:
        waiting.clear()
    return hashes


def _hash(file: LocalFile, tell: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    source, buffer = file.open(), memoryview(bytearray(min(_BLOCK_BYTES, file.stamp.size)))
    with opened_unchanged(file.path, file.stamp):
        for offset in range(0, source.size, _BLOCK_BYTES):
            source.read_into(offset, block := buffer[: source.size - offset])
            digest.update(block)
            tell(len(block))
    sha256 = digest.hexdigest()
    for entry in _entries(file):
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(f"{sha256} {digest_of([file.key, sha256])}\n")
    return sha256


def _read_entry(entry: Path, file: LocalFile) -> str | None:
    with suppress(OSError, ValueError), open_regular(entry) as opened:
        sha256, check = opened.read(256).decode().split()
        if check == digest_of([file.key, sha256]):
            return sha256
    return None


@contextmanager
def _locked(file: LocalFile, timeout: float, tell: Callable[[int], None]) -> Iterator[None]:
    """So the ranks of one host read a file once. Without the lock the result is the same, so it is optional."""
    entry, descriptor, deadline = _entries(file)[0], None, time.monotonic() + timeout
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(entry, os.O_RDWR | os.O_CREAT, 0o600)
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            tell(0)
            time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.
            os.close(descriptor)


def _entries(file: LocalFile) -> list[Path]:
    return [directory / _ENTRIES / file.key for directory in (_user_cache(), file.shared_hashes) if directory]


def _user_cache() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - never raises
    return Path(cache, "rfork")
