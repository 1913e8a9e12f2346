"""The processes that load one model together, and so must take each step together."""

from typing import TypeVar

from rfork.errors import ForkError, Reason

_Value = TypeVar("_Value")


class Ranks:
    """`Ranks` stands for the processes that take each step of a load together.

    This base class is one that loads alone. An inference engine overrides `gather`.
    """

    rank = 0
    leads = True
    """Whether this rank speaks for its instance in an election."""

    def gather(self, tag: str, value: _Value) -> list[_Value]:
        """Return every rank's value for the step named `tag`."""
        return [value]

    def agree_on_failure(self, tag: str, own: ForkError | None) -> ForkError | None:
        """Return this rank's failure, or else one that blames the first rank that has one."""
        told = self.gather(tag, own and f"rank {self.rank} got {own.reason}: {own.detail}")
        blamed = next(filter(None, told), None)
        return own or (ForkError(Reason.RANK_FAILED, blamed) if blamed else None)
