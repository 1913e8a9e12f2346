"""Leaving alone what keeps failing, for twice as long each time."""

import time

_FIRST_SECONDS = 2
_LONGEST_SECONDS = 300


class Backoff:
    """The pauses of things that have failed, by name."""

    def __init__(self) -> None:
        self._pauses: dict[str, tuple[float, float]] = {}
        """The length of each one's latest pause, and its end."""

    def allows(self, name: str) -> bool:
        """Whether it may be tried now."""
        return time.monotonic() >= self._pauses.get(name, (0, 0))[1]

    def failed(self, name: str) -> None:
        """Begin its next pause."""
        now = time.monotonic()
        self._pauses = {n: pause for n, pause in self._pauses.items() if now < pause[1] + _LONGEST_SECONDS}
        length = min(2 * self._pauses[name][0], _LONGEST_SECONDS) if name in self._pauses else _FIRST_SECONDS
        self._pauses[name] = length, now + length
