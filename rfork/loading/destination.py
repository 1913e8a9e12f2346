"""What a caller of `load` supplies: where a payload goes, and where it comes from if no peer has it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic

from rfork.errors import ForkError, Reason
from rfork.loading.search import Kind, Search, Wanted
from rfork.payload import Payload, Segment
from rfork.swarm.offering.publication import Publication

Origin = Callable[[Callable[[Payload], None]], object]
"""Fills the destination when no peer can: it reads storage, downloads or compiles.

To share chunks meanwhile, it passes an unfilled payload to the function that it is given, and vouches for each.
"""


class Destination(ABC, Generic[Kind]):
    """The memory that a load fills. Most need only `kind`, `wanted` and `place`. Failures are ForkErrors."""

    kind: type[Kind]
    must_seed = False
    """Whether the load fails if the payload cannot be offered."""
    obeys_fallback = True
    """Whether the setting `fallback` can forbid its origin."""
    publication: Publication | None = None
    """Set once the payload is on offer."""

    @abstractmethod
    def wanted(self) -> Wanted:
        """Asked before each search."""

    def place(self, manifest: Kind) -> Sequence[Segment]:
        """Memory for a seed's segments."""
        raise ForkError(Reason.UNSUPPORTED_MODEL, "there is no place for a seed's bytes")

    def prefill(self, payload: Payload) -> None:
        """Fill and `accept` the chunks that are at hand, which are then not fetched."""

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
