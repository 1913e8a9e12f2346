"""How far a long load has come."""

import time
from typing import Annotated

from pydantic import BaseModel, Field

from rfork.errors import printable
from rfork.util.log import format_bytes, logger

_EVERY_SECONDS = 2
_Text = Annotated[str, Field(max_length=4096)]
Bytes = Annotated[int, Field(ge=0, lt=1 << 62)]


class Loading(BaseModel):
    """`Loading` is a load that has not ended, as a seed's status lists it."""

    model: _Text
    model_version: _Text = ""
    rank: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    phase: _Text
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    bytes: Bytes = 0
    """That have arrived. Those that other code reads from storage cannot be counted."""
    total_bytes: Bytes = 0
    """0 until it is known."""

    def summary(self) -> str:
        """Return the progress as a line for the log."""
        moved = (
            f", {format_bytes(self.bytes)} of {format_bytes(self.total_bytes)}" if self.total_bytes else ""
        )
        return f"phase={self.phase} seconds={self.seconds:.0f}{moved}"


class Progress:
    """`Progress` counts the bytes of one task, and logs them now and then."""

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
