"""Reading ranges of a checkpoint's file, wherever it is stored, and trying a failed request again."""

import os
import time
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy
from xxhash import xxh3_128

from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import Stamp, open_regular
from rfork.errors import ForkError, Reason
from rfork.util.backoff import Backoff
from rfork.util.threads import within

_BLOCK_BYTES = 1 << 20
_DIGEST_BYTES = 16


class StorageError(ForkError, CheckpointError):
    """This error means that a range could not be read.

    The reason is `storage_changed` if no other reader could do better.
    """


class StoredFile(ABC):
    """`StoredFile` is one version of one file. Any number of threads may read it at once, and it needs no closing."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        """Its path or URI, for messages."""
        self.size = size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes from `offset` on. Nothing is written to it after the call has ended.

        It raises StorageError if storage fails, or if the file is too short or is no longer this version.
        """
        if offset < 0 or offset + buffer.nbytes > self.size:
            raise StorageError(
                Reason.STORAGE_CHANGED,
                f"{self.name} is truncated: it has {self.size} bytes, "
                f"and bytes {offset} to {offset + buffer.nbytes} are needed",
            )
        if buffer.nbytes:
            self._fill(offset, buffer.cast("B"))

    def read(self, offset: int, nbytes: int) -> bytes:
        """Return a short range, such as a header. It ends early where the file does."""
        buffer = bytearray(max(0, min(nbytes, self.size - offset)))
        self.read_into(min(offset, self.size), memoryview(buffer))
        return bytes(buffer)

    @abstractmethod
    def _fill(self, offset: int, buffer: memoryview) -> None: ...

    def _changed(self, how: str) -> StorageError:
        return StorageError(Reason.STORAGE_CHANGED, f"{self.name} changed while it was being read: {how}")

    def _failed(self, why: str) -> StorageError:
        return StorageError(Reason.STORAGE_FAILED, f"cannot read {self.name}: {why}")

    def _check_size(self, size: int) -> None:
        if size != self.size:
            verb = "was truncated" if size < self.size else "has grown"
            raise self._changed(f"it {verb} from {self.size} to {size} bytes")


class DiskFile(StoredFile):
    """`DiskFile` is a file in a directory, pinned by its stamp, and by the result of `digest_blocks` if that is given.

    The kernel reads straight into the buffer, and cannot be interrupted: whoever waits for the thread that
    reads needs a deadline of its own, for a volume that hangs.
    """

    def __init__(self, path: Path, stamp: Stamp, blocks: bytes | None = None) -> None:
        super().__init__(str(path), stamp.size)
        self.path = path
        self._stamp = stamp
        self._blocks = blocks

    def _fill(self, offset: int, buffer: memoryview) -> None:
        try:
            with open_regular(self.path) as file:
                self._check(Stamp.of(file))
                done = 0
                while done < len(buffer) and (
                    count := os.preadv(file.fileno(), [buffer[done:]], offset + done)
                ):
                    done += count
                is_intact = self._has_its_digests(file, offset, buffer)
            with open_regular(self.path) as again:
                self._check(Stamp.of(again))
        except FileNotFoundError:
            raise self._changed("it was removed") from None
        except OSError as error:
            raise self._failed(error.strerror or str(error)) from error
        if done < len(buffer):
            self._check_size(offset + done)
        if not is_intact:
            raise self._changed("it was written to")

    def _has_its_digests(self, file: BinaryIO, offset: int, data: memoryview) -> bool:
        """Whether each block that `data` lies in is as it was. The rest of the outer two is read for this."""
        if self._blocks is None:
            return True
        end = offset + len(data)
        for start in range(offset - offset % _BLOCK_BYTES, end, _BLOCK_BYTES):
            stop = start + _BLOCK_BYTES
            digest = xxh3_128(os.pread(file.fileno(), max(offset - start, 0), start))
            digest.update(data[max(start - offset, 0) : stop - offset])
            digest.update(os.pread(file.fileno(), max(stop - end, 0), end))
            if not self._blocks.startswith(digest.digest(), start // _BLOCK_BYTES * _DIGEST_BYTES):
                return False
        return True

    def _check(self, stamp: Stamp) -> None:
        self._check_size(stamp.size)
        if stamp != self._stamp:
            raise self._changed("it was written to or replaced")


def digest_blocks(file: BinaryIO) -> bytes:
    """Read the file through, and return the XXH3 of each MiB."""
    digests = bytearray()
    for start in range(0, os.fstat(file.fileno()).st_size, _BLOCK_BYTES):
        digest = xxh3_128()  # Unlike the constructor, `update` releases the GIL.
        digest.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
        digests += digest.digest()
    return bytes(digests)


def first_line(error: BaseException) -> str:
    """Return what a library's error says, without its advice and its debugging aids."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


_REQUEST_BYTES = 8 << 20
_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4
REQUEST_TIMEOUTS = 30
"""How many times the limit on a silence one request may take in all, so that a trickle ends too."""


class Outage(Exception):
    """This error means that a request failed in a way that another attempt may not."""


class RemoteFile(StoredFile):
    """`RemoteFile` is a file behind ranged requests, each tried up to four times. `timeout` limits each silence."""

    def __init__(self, name: str, size: int, timeout: float) -> None:
        super().__init__(name, size)
        self._timeout = timeout

    @abstractmethod
    def _request(self, start: int, end: int) -> memoryview:
        """One attempt. Raises Outage, or StorageError where trying again is futile."""

    def _fill(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _REQUEST_BYTES):
            piece = buffer[start : start + _REQUEST_BYTES]
            answer = self._request_until_answered(offset + start, offset + start + len(piece))
            # Unlike a memoryview, numpy lets go of the GIL while it copies.
            numpy.copyto(numpy.asarray(piece), numpy.frombuffer(answer, numpy.uint8))

    def _request_until_answered(self, start: int, end: int) -> memoryview:
        backoff, attempts = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, factor=4), 0
        while True:
            try:
                return within(self._timeout * REQUEST_TIMEOUTS, partial(self._request_whole, start, end))
            except StorageError:
                raise
            except ForkError as overrun:
                raise self._failed(f"bytes {start} to {end}: {overrun.detail}") from None
            except Outage as outage:
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise self._failed(
                        f"bytes {start} to {end} failed {attempts} times: {outage}"
                    ) from outage
            time.sleep(backoff.next_pause())

    def _request_whole(self, start: int, end: int, _deadline: float) -> memoryview:
        answer = self._request(start, end)
        if answer.nbytes != end - start:
            raise Outage(f"the answer has {answer.nbytes} bytes")
        return answer
