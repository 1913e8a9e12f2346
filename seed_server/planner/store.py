"""What the planner keeps, and the few atomic steps that a store must offer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rfork.errors import RforkError

KIND_PREFIX = "kind:"
"""Pools whose names start with this can be listed."""

LEAST_COST = 1024


class StoreUnavailable(RforkError):
    """This error means that the store is down, frozen or refusing."""


class StoreFull(RforkError):
    """This error means that the store is at its capacity."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the planner holds as many {what} as it can")


@dataclass(frozen=True)
class Capacity:
    """`Capacity` is the most that a store holds: bytes of seeds, a number of claims, and bytes of reports."""

    seed_bytes: int = 64 << 20
    claims: int = 1 << 16
    report_bytes: int = 32 << 20


@dataclass(frozen=True, slots=True)
class SeedEntry:
    """`SeedEntry` is one seed, as a store sees it."""

    name: str
    record: str
    pools: dict[str, int]
    """The pools that it is handed out from, and its load in each."""

    @property
    def cost(self) -> int:
        """Return its share of `Capacity.seed_bytes`. The floor bounds the number of seeds as well."""
        return max(len(self.record) + sum(map(len, self.pools)), LEAST_COST)


class PlannerStore(ABC):
    """A store holds a planner's state. Each method is atomic, shows nothing expired, and may raise StoreUnavailable."""

    @abstractmethod
    async def put(self, entry: SeedEntry, lifetime: float) -> None:
        """Add or replace a seed, or raise StoreFull."""

    @abstractmethod
    async def remove(self, name: str) -> None:
        """Forget a seed, if it is known."""

    @abstractmethod
    async def record(self, name: str) -> str | None:
        """Return a seed's record, or None if it is gone."""

    @abstractmethod
    async def page(self, after: str, count: int) -> list[tuple[str, str]]:
        """Return the names that sort after `after`, in order, each with its record."""

    @abstractmethod
    async def pick(self, pool: str, count: int, *, charge: bool) -> list[str]:
        """Return the least loaded names of a pool, least first.

        `charge` adds 1, 1/2, 1/3... to their loads until their next `put`. Equal charges would never
        reorder a pool that fits into one answer.
        """

    @abstractmethod
    async def kinds(self, count: int) -> list[str]:
        """Return the names of pools that start with KIND_PREFIX: a random sample, if there are more than `count`."""

    @abstractmethod
    async def claim(self, name: str, candidate: str, lifetime: float, *, renew: bool = True) -> str:
        """Give a free claim to `candidate`, or renew its own. It returns the holder, or raises StoreFull."""

    @abstractmethod
    async def holders(self, names: list[str]) -> list[str | None]:
        """Return who holds each of these claims, or None where nobody does."""

    @abstractmethod
    async def expiry(self, name: str) -> float | None:
        """Return when a claim runs out, in seconds on the store's own clock. It returns None if nobody holds it."""

    @abstractmethod
    async def resign(self, name: str, holder: str) -> bool:
        """Free a claim, if `holder` has it."""

    @abstractmethod
    async def keep_report(self, name: str, record: str, lifetime: float) -> None:
        """Add or replace a report, and drop the oldest until all fit. Every report has the same lifetime."""

    @abstractmethod
    async def reports(self, before: int | None, count: int) -> list[tuple[int, str]]:
        """Return the reports with stamps below `before`, the highest first. Each that is kept gets a higher stamp."""
