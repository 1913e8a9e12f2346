"""Keeping a worker whose weights rfork cannot restore from answering after a sleep that has discarded them."""

from collections.abc import Callable, Iterable

from torch import nn

from rfork.errors import ForkError
from rfork.weights.layouts.state import values_of

_REMEDY = "Wake the `weights` tag alone, then reload or send the weights, and then wake the rest."


class UnrestoredWeights:
    """This guard takes a restorer's place where none could be made. It notices whether somebody brings weights."""

    def __init__(self, why: ForkError, models: Callable[[], Iterable[nn.Module]]) -> None:
        self.failure: ForkError | None = None
        """It is set from the sleep until somebody has brought weights."""
        self._why, self._models = why, models
        self._when_mapped: list[str] | None = None

    def discarded(self) -> None:
        """Take in that a sleep discards the weights."""
        detail = f"the weights that the sleep discarded could not be restored: {self._why.detail}"
        self.failure, self._when_mapped = self._why.reworded(detail).with_remedy(_REMEDY), None

    def after_waking(self, *, is_awake: bool) -> None:
        """Call after each step of waking from the one that maps the weights. It raises if they are still missing."""
        if self.failure is None:
            return
        # A trainer's worker extension writes to the model without any event.
        now = [values_of(parameter) for model in self._models() for parameter in model.parameters()]
        if self._when_mapped is None:
            self._when_mapped = now
        elif now != self._when_mapped:
            self.failure = None
        if self.failure and is_awake:
            raise self.failure.detached()
