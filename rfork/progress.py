"""A log line now and then during a long load."""

import time

from rfork.errors import printable
from rfork.log import format_bytes, logger

_EVERY_SECONDS = 2


class Progress:
    """Counts the bytes of one task."""

    def __init__(self, subject: str, total_bytes: int) -> None:
        self._subject = printable(subject)
        self._total = max(total_bytes, 1)
        self._done = 0
        self._started = self._logged_at = time.monotonic()

    def add(self, count: int) -> None:
        """Count more, and log if it is time."""
        self._done += count
        if (now := time.monotonic()) - self._logged_at >= _EVERY_SECONDS:
            self._logged_at = now
            logger.info(
                "rfork: %s: %d%%, %s of %s, %s/s",
                self._subject,
                100 * self._done // self._total,
                format_bytes(self._done),
                format_bytes(self._total),
                format_bytes(self._done / (now - self._started)),
            )
