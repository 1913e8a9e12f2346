"""Exponential backoff, which every retry in rfork takes its pauses from."""

import time
from random import SystemRandom

# vLLM seeds the global generator alike in every replica, so they would all retry at the same moment.
_random = SystemRandom()


class Backoff:
    """A backoff gives the pauses between the attempts at one thing. Each is `factor` times the one before.

    A pause is shortened by up to half, at random, so that processes which failed together do not return together.
    """

    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self._first, self._longest, self._factor = first, longest, factor
        self.reset()

    def reset(self) -> None:
        """Start again from the first pause, as after a success."""
        self._pause, self.due_at = self._first, 0.0

    def next_pause(self) -> float:
        """Return the seconds to wait after a failure. `is_due` is False until they have passed."""
        pause = min(self._pause, self._longest) * _random.uniform(0.5, 1)
        self._pause, self.due_at = min(self._factor * self._pause, self._longest), time.monotonic() + pause
        return pause

    @property
    def is_due(self) -> bool:
        """Return whether the latest pause has passed."""
        return time.monotonic() >= self.due_at


class BackoffTable:
    """A backoff table keeps a backoff for each name that has failed lately, such as a peer's URL."""

    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self._shape = first, longest, factor
        self._backoffs: dict[str, Backoff] = {}

    def allows(self, name: str) -> bool:
        """Return whether this name may be tried now."""
        return (backoff := self._backoffs.get(name)) is None or backoff.is_due

    def failed(self, name: str) -> None:
        """Begin the name's next pause, and forget the names that have not failed for long."""
        stale_before = time.monotonic() - self._shape[1]
        self._backoffs = {n: each for n, each in dict(self._backoffs).items() if each.due_at > stale_before}
        self._backoffs.setdefault(name, Backoff(*self._shape)).next_pause()
