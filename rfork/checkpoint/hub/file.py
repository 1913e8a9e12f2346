"""A file on the Hub: reading its ranges, and leaving it in the Hub's cache as a download would.

The Hub redirects to a signed URL of its CDN. If it is asked for a range, it signs the URL for that range alone. So
it is asked with HEAD, once for as long as the signature lasts, and only the CDN is asked for ranges.
"""

import fcntl
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import numpy

from rfork.checkpoint.hub.requests import HubDown, Token, is_brief, patiently, why_failed
from rfork.checkpoint.ranges import DiskFile, StorageError, StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import FINE_TICK_SECONDS, take_stamps
from rfork.util.log import logger


class CacheEntry(NamedTuple):
    """`CacheEntry` says where huggingface_hub keeps one file."""

    blob: Path
    """Its name is the file's SHA-256."""
    link: Path


class CacheWriter:
    """`CacheWriter` takes a file's ranges in any order, from any thread. If it fails, the file is merely not cached."""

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
        """Write one range of the file. A call that outlasts `close` finds no file."""
        try:
            if self._error is None:
                with self._path.open("r+b") as file:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            self._error = error

    def close(self, *, complete: bool) -> None:
        """Install the file if it is complete.

        Peers may have supplied ranges, so the file enters the cache only if it has the Hub's SHA-256.
        """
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


_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_REQUEST_BYTES = 8 << 20
_RESOLVE_QUEUE_SECONDS = 2


class _NoRanges(CheckpointError):
    """The server answers with whole files, as some mirrors do."""


class HubFile(StoredFile):
    """`HubFile` is a file at a commit.

    From a mirror that serves no ranges, `download` brings it into the Hub's cache. Without `download`, such a
    mirror's answer is read from its start, which suits only a header.
    """

    def __init__(
        self,
        name: str,
        size: int,
        timeout: float,
        url: str,
        download: Callable[[], Path] | None,
        token: Token = None,
    ) -> None:
        super().__init__(name, size)
        self.cache_entry: CacheEntry | None = None
        self._timeout = timeout
        self._url = url
        self._download = download
        self._token = token
        self._resolving = threading.Lock()
        self._location: str | None = None
        """Where the Hub last sent us."""
        self._is_in_xet = False
        self._etags: dict[str, str] = {}
        """The first that each method was given."""
        self._downloading = threading.Lock()
        self._downloaded: DiskFile | None = None

    def comes_through_xet(self) -> bool:
        """Return whether huggingface_hub would download it with `hf_xet`, which is faster than ranges are."""
        from huggingface_hub.utils._runtime import is_xet_available

        with suppress(Exception):  # Ranges outlast an outage, and say what is wrong.
            return bool(is_xet_available() and self._resolve(self._timeout) and self._is_in_xet)
        return False

    def _fill(self, offset: int, buffer: memoryview) -> None:
        while buffer and self._downloaded is None:
            request = partial(self._request, offset, offset + min(len(buffer), _REQUEST_BYTES))
            try:
                part = patiently(request, self._timeout)
            except _NoRanges:
                self._download_whole()
                break
            except StorageError:
                raise
            except Exception as error:  # noqa: BLE001 - the HTTP library differs from release to release
                raise self._explained(error) from None
            # Unlike a memoryview, numpy lets go of the GIL while it copies.
            numpy.copyto(numpy.asarray(buffer[: len(part)]), numpy.frombuffer(part, numpy.uint8))
            offset, buffer = offset + len(part), buffer[len(part) :]
        if self._downloaded:
            self._downloaded.read_into(offset, buffer)

    def _download_whole(self) -> None:
        with self._downloading:
            if self._download and self._downloaded is None:
                try:
                    path = self._download()
                    [stamp] = take_stamps([path])
                except CheckpointError as error:
                    raise self._failed(str(error)) from error
                self._check_size(stamp.size)
                self._downloaded = DiskFile(path, stamp)

    def _request(self, start: int, end: int, timeout: float) -> bytearray:
        """One attempt. It gives as much of the range as arrived, which is at least a byte."""
        from huggingface_hub import get_session
        from huggingface_hub.utils._headers import build_hf_headers

        location = self._resolve(timeout)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if at_hub := urlsplit(location)[:2] == urlsplit(self._url)[:2]:  # The token is for the Hub alone.
            headers |= build_hf_headers(token=self._token)
        body, skipped = bytearray(), 0
        try:
            with get_session().stream(
                "GET", location, headers=headers, timeout=timeout, follow_redirects=True
            ) as answer:
                skipped = self._check_answer(answer, start, at_hub and not answer.history)
                for part in answer.iter_raw():
                    body += part
                    if len(body) >= skipped + end - start:
                        break
        except CheckpointError:
            raise
        except Exception:  # The HTTP library, and so the errors, differ from release to release.
            if len(body) <= skipped:
                self._location = None
                raise
        del body[skipped + end - start :], body[:skipped]
        if not body:
            raise HubDown("the answer is empty")
        return body

    def _resolve(self, timeout: float) -> str:
        from huggingface_hub import get_hf_file_metadata

        # Readers share one answer, but do not queue behind a Hub that is silent.
        is_first = self._resolving.acquire(timeout=_RESOLVE_QUEUE_SECONDS)
        try:
            if (location := self._location) is None:
                # By default the library asks for Xet's description of the file, in place of a URL.
                found = get_hf_file_metadata(self._url, self._token, timeout, headers={"Accept": "*/*"})
                self._check_etag("HEAD", found.etag)
                self._is_in_xet = found.xet_file_data is not None
                self._location = location = urljoin(self._url, found.location)
            return location
        finally:
            if is_first:
                self._resolving.release()

    def _check_answer(self, answer: Any, start: int, is_the_hubs: bool) -> int:
        """Gives the number of bytes in its body that come before `start`."""
        status = answer.status_code
        if status == 416:
            raise self._changed("it was truncated")
        if status not in (200, 206):
            if is_brief(status):
                raise HubDown(f"HTTP {status}", answer.headers)
            if is_the_hubs:
                answer.raise_for_status()
            self._location = None  # Its signature may have expired.
            raise HubDown(f"HTTP {status} from the CDN")
        if is_the_hubs:
            self._check_etag("GET", answer.headers.get("ETag"))
        if status == 200:
            if self._download:
                raise _NoRanges
            return start
        found = _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if not found or int(found[1]) != start:
            raise HubDown("the answer is of another range")
        self._check_size(int(found[2]))
        return 0

    def _check_etag(self, method: str, etag: str | None) -> None:
        """A commit never changes on the Hub, but a mirror may serve what it likes under one."""
        if etag and self._etags.setdefault(method, etag) != etag:
            raise self._changed("its ETag is another")

    def _explained(self, error: Exception) -> StorageError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            return self._failed(f"HTTP {status}: set HF_TOKEN, and accept the model's terms if it is gated")
        return self._changed("it was removed") if status == 404 else self._failed(why_failed(error))
