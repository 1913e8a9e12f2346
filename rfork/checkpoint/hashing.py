"""Hashing files in full, once: each SHA-256 is remembered under the file's stamp, in this user's cache."""

import fcntl
import hashlib
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rfork import threads
from rfork.checkpoint.files import LocalFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import opened_unchanged
from rfork.progress import Progress
from rfork.protocol.identity import digest_of

_THREADS = 8
_BLOCK_BYTES = 4 << 20
_LOCK_POLL_SECONDS = 0.05


def remembered(file: LocalFile) -> str | None:
    """The file's SHA-256, if this user has worked it out before."""
    with suppress(OSError, ValueError), _entry(file).open() as entry:
        sha256, check = entry.read(256).split()
        if check == digest_of([file.key, sha256]):
            return sha256
    return None


def hash_files(files: Sequence[LocalFile], timeout: float) -> dict[LocalFile, str]:
    """Raises CheckpointError if a file changes, or if nothing arrives from storage for `timeout`."""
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
    with opened_unchanged(file.path, file.stamp) as opened:
        while block := opened.read(_BLOCK_BYTES):
            digest.update(block)
            tell(len(block))
    sha256 = digest.hexdigest()
    with suppress(OSError):
        _entry(file).write_text(f"{sha256} {digest_of([file.key, sha256])}\n")
    return sha256


@contextmanager
def _locked(file: LocalFile, timeout: float, tell: Callable[[int], None]) -> Iterator[None]:
    """So the ranks of one host read a file once. Without the lock the result is the same, so it is optional."""
    descriptor, deadline = None, time.monotonic() + timeout
    with suppress(OSError):
        _entry(file).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(_entry(file), os.O_RDWR | os.O_CREAT, 0o600)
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


def _entry(file: LocalFile) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - never raises
    return Path(cache, "rfork", "sha256-v1", file.key)
