"""How much host memory the daemon may still fill with weights."""

from rfork.errors import ForkError, Reason
from rfork.util.log import format_bytes
from rfork.util.memory import available_memory

MARGIN_BYTES = 400 << 20
"""Left free for the process itself."""


class Budget:
    """What `--max-memory` and the container allow, and what is `used`."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = 0

    @property
    def room(self) -> int:
        """Asked anew each time, as other processes come and go. Below zero if they have taken the margin."""
        free = available_memory() - MARGIN_BYTES
        return free if self.limit is None else min(free, self.limit - self.used)

    def check(self, subject: str, nbytes: int, promised: int = 0) -> None:
        """Raises ForkError, with the remedy, unless that much fits beside what is `promised` to others."""
        if nbytes <= (room := self.room - promised):
            return
        needs = f"{subject} needs {format_bytes(nbytes)} of memory"
        if self.limit is not None and nbytes > (left := self.limit - self.used - promised):
            detail = f"{needs}, and --max-memory leaves {format_bytes(max(left, 0))}: raise it"
        else:
            detail = f"{needs}, and {format_bytes(max(room, 0))} can be had here: give the seed more memory"
        raise ForkError(Reason.OUT_OF_MEMORY, f"{detail}, or hold fewer models")
