"""Making a request to the Hugging Face Hub or its CDN, once or until an outage has passed.

huggingface_hub tries a download six times. It pauses for 23 s in all, or for as long as a 429 says, and gives each
retry a timeout of 60 s. vLLM repeats some of those calls once. `patiently` outlasts both.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

from rfork.checkpoint.ranges import first_line
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, printable
from rfork.util import threads
from rfork.util.backoff import Backoff
from rfork.util.log import logger

Token = str | bool | None

_DEADLINE_SECONDS = 1800
"""For one request with all its retries. The Hub counts requests in windows of five minutes."""
_RETRIES, _LEAST_SECONDS = 5, 50
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8
_RETRY_TIMEOUT_SECONDS = 60
_OUTAGE_SECONDS = 60
_RATE_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s)\"']*")
_LOGGERS = ("httpx", "httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http")

_Result = TypeVar("_Result")

needs_hub: ContextVar[bool] = ContextVar("rfork_needs_hub", default=False)
"""Whether the requests of this thread must reach the Hub, even if the cache could answer them."""
_down_until = 0.0
_retrying: set[object] = set()
_exiting = threading.Event()
# Unlike `atexit`, this runs before Python waits for the threads of pools.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


class HubDown(CheckpointError):
    """This error means that the Hub fails, limits our rate, refuses connections or is silent, so a later attempt may
    succeed.
    """

    def __init__(self, why: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(why)
        self.asked_seconds = _asked_seconds(headers or {})
        """How long the Hub has told us to wait."""


def is_brief(status: int) -> bool:
    """Return whether this HTTP status says that the server cannot answer just now."""
    return status in (408, 429) or status >= 500


def note_outage(is_down: bool = True) -> None:
    """Remember for a minute that the Hub is down, or forget it."""
    global _down_until
    _down_until = time.monotonic() + _OUTAGE_SECONDS * is_down


def is_known_down() -> bool:
    """Return whether this process has lately given up on the Hub, and has had no answer since."""
    return time.monotonic() < _down_until


def is_retrying() -> bool:
    """Return whether a request is waiting for the Hub to recover. That wait has its own deadline."""
    return bool(_retrying)


def once(request: Callable[[], _Result], seconds: float) -> _Result:
    """Make one attempt at a request, of at most `seconds`.

    It raises HubDown, or the request's own error if that is final.
    """

    def run(_deadline: float) -> _Result:
        needs_hub.set(True)
        return request()

    try:
        result = threads.within(seconds, run)
    except CheckpointError:
        raise
    except ForkError as overrun:
        raise HubDown(overrun.detail) from None
    except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
        if outage := as_outage(error):
            raise outage from None
        raise
    note_outage(False)
    return result


def patiently(request: Callable[[float], _Result], timeout: float, retries: int = _RETRIES) -> _Result:
    """Call `request(timeout)` until it is answered: at least `retries` more times, and for at least 50 s.

    The timeout limits each silence, and grows after the first attempt. It raises as `once` does.
    """
    from huggingface_hub import constants

    started = time.monotonic()
    timeout = max(timeout, constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    deadline, backoff = started + _DEADLINE_SECONDS, Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    with _as_retrying() as note_retry:
        while True:
            try:
                return once(lambda: request(timeout), deadline - time.monotonic())  # noqa: B023
            except HubDown as outage:
                pause, now = outage.asked_seconds + backoff.next_pause(), time.monotonic()
                if (retries <= 0 and now - started >= _LEAST_SECONDS) or now + pause >= deadline:
                    note_outage()
                    asked = f", and it asks for {pause:.0f} s more" if outage.asked_seconds else ""
                    raise HubDown(f"{outage}, after {now - started:.0f} s of retries{asked}") from None
                note_retry(f"{outage}, so it is asked again in {pause:.1f} s")
                if _exiting.wait(pause):
                    raise
            retries, timeout = retries - 1, max(timeout, _RETRY_TIMEOUT_SECONDS)


def why_failed(error: BaseException) -> str:
    """Return what a library's error says, without the signature that a URL in it may have."""
    return _QUERY.sub(r"\1", first_line(error))


@contextmanager
def _as_retrying() -> Iterator[Callable[[str], None]]:
    """Of the requests that wait side by side, only the first is logged."""
    request = object()

    def note_retry(why: str) -> None:
        if not _retrying:
            logger.warning("rfork: waiting for the hub: %s", printable(why))
        _retrying.add(request)

    try:
        yield note_retry
    finally:
        _retrying.discard(request)


def as_outage(error: Exception) -> HubDown | None:
    """Return the outage that an error of huggingface_hub shows, or None if the error would only be repeated."""
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    for cause in (error, error.__cause__):
        if (answer := getattr(cause, "response", None)) is not None:
            status = answer.status_code
            return HubDown(f"HTTP {status}", answer.headers) if is_brief(status) else None
        if isinstance(cause, OfflineModeIsEnabled | HFValidationError):
            return None
    is_local = isinstance(error, OSError) and error.errno
    return None if is_local else HubDown(why_failed(error.__cause__ or error))


def _asked_seconds(headers: Mapping[str, str]) -> float:
    if limit := _RATE_LIMIT.search(headers.get("RateLimit", "")):
        return float(limit[1])
    if (value := headers.get("Retry-After", "").strip()).isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0


def _hide_signatures(record: logging.LogRecord) -> bool:
    """These libraries log whole URLs, and whoever has a signed one can download the file."""
    if "signature=" in (message := record.getMessage()).lower():
        record.msg, record.args = _QUERY.sub(r"\1", message), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_hide_signatures)
