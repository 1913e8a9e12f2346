"""What a caller of `load` supplies: where a payload goes, and where it comes from if no peer has it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from rfork.errors import ForkError, Reason
from rfork.loading.search import Kind, Search, Wanted
from rfork.payload.payload import Payload
from rfork.payload.segment import Segment
from rfork.swarm.offering.publication import Publication


class Destination(ABC, Generic[Kind]):
    """The memory that a load fills. Only `wanted` and `place` must be written. Failures are ForkErrors."""

    kind: type[Kind]
    must_seed = False
    """Whether the load fails if the payload cannot be offered."""
    publication: Publication | None = None
    """Set once the payload is on offer."""

    @abstractmethod
    def wanted(self) -> Wanted:
        """Asked before each search."""

    @abstractmethod
    def place(self, manifest: Kind) -> Sequence[Segment]:
        """Memory for a seed's segments."""

    def adopt(self, search: Search[Kind]) -> None:
        """Every byte has been verified. Unless this releases the search's payload, that is what is offered."""

    def search_again(self, search: Search[Kind]) -> bool:
        """After a search in vain, change what is wanted if that could help."""
        return False

    def fill_otherwise(self, search: Search[Kind], failure: ForkError) -> ForkError | None:
        """Try seeds that hold the bytes in another form. Gives the failure that remains, if any."""
        return failure

    def reset(self) -> None:
        """Undo what a failed fork has done, before the origin fills it."""

    def describe(self) -> Payload:
        """The payload to offer, if no search holds it."""
        raise ForkError(Reason.INCOMPLETE, "there is no payload to offer")


class Origin(ABC):
    """Makes a payload that no peer has: it reads storage, downloads or compiles."""

    @abstractmethod
    def fill(self, relay: Callable[[Payload], None]) -> None:
        """Fill the destination. To share chunks meanwhile, `relay` an unfilled payload, and vouch for each."""


@dataclass
class FunctionOrigin(Origin):
    """An origin that is one call, and shares nothing until it has returned."""

    function: Callable[[], object]

    def fill(self, relay: Callable[[Payload], None]) -> None:
        self.function()
