"""A checkpoint's file behind HTTP range requests, and how a failed request is tried again."""

import time
from abc import abstractmethod
from functools import partial

import numpy

from rfork.checkpoint.ranges import StorageError, StoredFile
from rfork.errors import ForkError
from rfork.util.backoff import Backoff
from rfork.util.threads import within

_REQUEST_BYTES = 8 << 20
_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4
REQUEST_TIMEOUTS = 30
"""How many times the limit on a silence one request may take in all, so that a trickle ends too."""


class Outage(Exception):
    """A request failed in a way that another attempt may not."""


class RemoteFile(StoredFile):
    """A file behind ranged requests, each tried up to four times. `timeout` limits each silence."""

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
