"""A checkpoint's file behind HTTP range requests, and how a failed request is tried again."""

import random
import time
from abc import abstractmethod
from functools import partial

import numpy

from rfork.checkpoint.ranges import StorageError, StoredFile
from rfork.errors import ForkError
from rfork.util.threads import within

_REQUEST_BYTES = 8 << 20
_PAUSES_SECONDS = (0.25, 1, 4)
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
        pauses = list(_PAUSES_SECONDS)
        while True:
            try:
                return within(self._timeout * REQUEST_TIMEOUTS, partial(self._request_whole, start, end))
            except StorageError:
                raise
            except ForkError as overrun:
                raise self._failed(f"bytes {start} to {end}: {overrun.detail}") from None
            except Outage as outage:
                if not pauses:
                    attempts = len(_PAUSES_SECONDS) + 1
                    raise self._failed(
                        f"bytes {start} to {end} failed {attempts} times: {outage}"
                    ) from outage
            time.sleep(pauses.pop(0) * random.uniform(0.5, 1))

    def _request_whole(self, start: int, end: int, _deadline: float) -> memoryview:
        answer = self._request(start, end)
        if answer.nbytes != end - start:
            raise Outage(f"the answer has {answer.nbytes} bytes")
        return answer
