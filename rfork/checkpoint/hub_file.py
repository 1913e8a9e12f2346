"""Ranges of a file on the Hugging Face Hub."""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rfork.checkpoint.hub_cache.writer import CacheEntry
from rfork.checkpoint.ranges import DiskFile, StorageError, first_line
from rfork.checkpoint.remote_file import Outage, RemoteFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import take_stamps

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class _NoRanges(Exception):
    """The server answers with whole files, as some mirrors do."""


class HubFile(RemoteFile):
    """A file at a commit. `download` brings it into the hub's cache, for a mirror that serves no ranges."""

    def __init__(self, name: str, size: int, timeout: float, url: str, download: Callable[[], Path]) -> None:
        super().__init__(name, size, timeout)
        self.cache_entry: CacheEntry | None = None
        self._url = url
        self._download = download
        self._redirect: str | None = None
        """Where the hub last sent us. It limits the rate of requests, and its content network does not."""
        self._etag: str | None = None
        self._downloading = threading.Lock()
        self._downloaded: DiskFile | None = None

    def _fill(self, offset: int, buffer: memoryview) -> None:
        if self._downloaded is None:
            try:
                return super()._fill(offset, buffer)
            except _NoRanges:
                pass
        return self._whole_file().read_into(offset, buffer)

    def _whole_file(self) -> DiskFile:
        with self._downloading:
            if self._downloaded is None:
                try:
                    path = self._download()
                    [stamp] = take_stamps([path])
                except CheckpointError as error:
                    raise self._failed(str(error)) from error
                self._check_size(stamp.size)
                self._downloaded = DiskFile(path, stamp)
            return self._downloaded

    def _request(self, start: int, end: int) -> memoryview:
        from huggingface_hub import get_session
        from huggingface_hub.utils._headers import build_hf_headers

        redirect = self._redirect
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if redirect is None:  # The token is for the hub alone.
            headers |= build_hf_headers()
        try:
            with get_session().stream(
                "GET", redirect or self._url, headers=headers, timeout=self._timeout, follow_redirects=True
            ) as answer:
                self._check_status(answer, asked_the_hub=redirect is None and not answer.history)
                self._check_range(answer, start)
                if redirect is None:
                    self._take_note(answer)
                return _body(answer, end - start)
        except (StorageError, _NoRanges):
            raise
        except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
            self._redirect = None  # Its signature may have expired.
            raise Outage(first_line(error)) from error

    def _check_status(self, answer: Any, asked_the_hub: bool) -> None:
        status = answer.status_code
        if status == 200:
            raise _NoRanges
        if status == 416:
            raise self._changed("it was truncated")
        if asked_the_hub and status in (401, 403):
            raise self._failed(f"HTTP {status}: set HF_TOKEN, and accept the model's terms if it is gated")
        if asked_the_hub and status == 404:
            raise self._changed("it was removed")
        if status != 206:
            raise Outage(f"HTTP {status}")

    def _check_range(self, answer: Any, start: int) -> None:
        found = _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if not found or int(found[1]) != start:
            raise Outage("the answer is of another range")
        self._check_size(int(found[2]))

    def _take_note(self, answer: Any) -> None:
        """A commit never changes on the hub, but a mirror may serve what it likes under one."""
        headers = (answer.history or [answer])[0].headers
        etag = headers.get("X-Linked-ETag") or (None if answer.history else headers.get("ETag"))
        self._etag = self._etag or etag
        if etag and etag != self._etag:
            raise self._changed("its ETag is another")
        if answer.history and answer.url.netloc != answer.history[0].url.netloc:
            self._redirect = str(answer.url)


def _body(answer: Any, nbytes: int) -> memoryview:
    body = bytearray()
    for part in answer.iter_raw():
        body += part
        if len(body) > nbytes:
            break
    return memoryview(body)
