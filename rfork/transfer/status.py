"""The status of a submitted transfer."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from rfork.errors import Reason
from rfork.transfer.types import TransferError, TransferState


class TransferStatus(ABC):
    """`TransferStatus` is the handle of a submitted transfer, by which to wait for it."""

    error: TransferError | None = None
    """Why the transfer failed."""

    @abstractmethod
    def wait(self, timeout_ms: float | None = None) -> TransferState:
        """Wait for the transfer and return its state, which is IN_PROGRESS if `timeout_ms` passes first.

        Without one, the agent's timeout still ends a stall.
        """

    def is_completed(self) -> bool:
        """Return whether the transfer has succeeded."""
        return self.wait(0) is TransferState.SUCCESS


class PolledStatus(TransferStatus):
    """`PolledStatus` is an engine's transfer, which advances while somebody waits for it.

    The poll sleeps: an engine's own blocking calls spin on a core that its I/O threads need.
    """

    def __init__(self, timeout: float, on_success: Callable[[], None]) -> None:
        self._timeout = timeout
        self._on_success = on_success
        self._lock = threading.Lock()
        self._state = TransferState.IN_PROGRESS
        self._progressed_at = time.monotonic()
        self._left = -1

    @abstractmethod
    def _advance(self) -> int:
        """Collect finished parts, start more, and return how many are left. Raises TransferError."""

    def wait(self, timeout_ms: float | None = None) -> TransferState:
        deadline = time.monotonic() + (float("inf") if timeout_ms is None else timeout_ms / 1000)
        while self._poll() is TransferState.IN_PROGRESS and (now := time.monotonic()) < deadline:
            time.sleep(min(max((now - self._progressed_at) / 8, 0.0002), 0.01, deadline - now))
        return self._state

    def _poll(self) -> TransferState:
        with self._lock:
            if self._state is not TransferState.IN_PROGRESS:
                return self._state
            try:
                left = self._advance()
                if left == 0:
                    self._on_success()
                    self._state = TransferState.SUCCESS
                elif left != self._left:
                    self._left, self._progressed_at = left, time.monotonic()
                elif time.monotonic() - self._progressed_at > self._timeout:
                    raise TransferError(f"no progress for {self._timeout:g} s", Reason.STALLED)
            except TransferError as error:
                self.error, self._state = error, TransferState.FAILURE
            return self._state
