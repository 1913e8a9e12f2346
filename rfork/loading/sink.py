"""The sink of a load: the memory that its sources fill."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

from rfork.errors import ForkError, Reason
from rfork.loading.search import Kind, LoadRequest, Search
from rfork.payload import Payload, Segment


class Sink(ABC, Generic[Kind]):
    """A sink says what a load asks its peers for, and gives the memory that their bytes go into.

    Most sinks define only `kind`, `request` and `allocate`. Every method reports a failure as a ForkError.
    """

    kind: type[Kind]
    """The class of manifest that describes this sink's bytes."""

    @abstractmethod
    def request(self) -> LoadRequest:
        """Return what to ask peers for. It is called before each search."""

    def allocate(self, manifest: Kind) -> Sequence[Segment]:
        """Return memory for the segments that a seed's manifest lists."""
        raise ForkError(Reason.UNSUPPORTED_MODEL, "there is no place for a seed's bytes")

    def prefill(self, payload: Payload) -> None:
        """Fill and `accept` the chunks that this process already has, so that they are not fetched."""

    def commit(self, search: Search[Kind]) -> None:
        """Finish a fork whose bytes have all been verified.

        The search's payload is what will be published, unless this method releases it.
        """

    def reset(self) -> None:
        """Undo whatever the sources so far have written, before the next one is tried."""

    def describe(self) -> Payload:
        """Return the payload to publish, when no search holds one."""
        raise ForkError(Reason.INCOMPLETE, "there is no payload to offer")
