"""A rate limit shared by threads."""

import threading
import time

_BURST_SECONDS = 0.05


class Pacer:
    """`Pacer` spaces transfers out to a rate in bytes a second."""

    def __init__(self, rate: float | None = None) -> None:
        self.rate = rate
        self._lock = threading.Lock()
        self._free_at = 0.0

    def delay(self, count: int) -> float:
        """Book `count` bytes, and return the seconds to wait before moving them."""
        if self.rate is None:
            return 0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + count / self.rate
            return max(0.0, self._free_at - now)
