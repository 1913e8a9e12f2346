"""The interface that every discovery method implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from rfork.protocol.identity import Identity
from rfork.protocol.messages import Status
from rfork.report import Report


@dataclass(frozen=True)
class LeaseHolder:
    """`LeaseHolder` is the outcome of one round of the election of a storage reader."""

    holder: str | None
    """URL of the replica that reads storage, or None if nobody does."""
    renewed_at: float = field(default=0, compare=False)
    """Grows, in seconds, only for as long as the holder is known to have kept its claim alive."""


class Discovery(ABC):
    """A discovery method names the peers that are worth asking.

    One process uses one instance, from several threads. Failures are ForkErrors, within a deadline.
    """

    is_keyed = False
    """Whether what `find` gives depends on the identity, so that each name of its content is worth asking for."""
    is_settling = False
    """Whether the last `find` may have missed seeds that the next will name. Never true for long."""

    def find(self, identity: Identity) -> list[str]:
        """Return the URLs that are worth asking for `identity`, best first.

        They are hints: each seed's own status decides.

        With no match, a few seeds of similar weights let the report say what differs.
        """
        return self.everyone()

    def find_again(self, identities: Sequence[Identity]) -> list[str] | None:
        """Do as `find` does for any of these identities, for a caller that polls.

        It returns None if it is too soon for the answer to be new.
        """
        return [url for identity in identities for url in self.find(identity)]

    @abstractmethod
    def everyone(self) -> list[str]:
        """Return the URLs of all known seeds."""

    def announce(self, status: Status) -> None:  # noqa: B027
        """Make this process findable, with its offers as they are now. Never blocks on the network."""

    def keep_report(self, load_id: str, url: str | None, report: Report) -> None:  # noqa: B027
        """Have a load's report outlast this process, in place of its last one. Never blocks on the network."""

    def flush(self) -> None:  # noqa: B027
        """Wait until what was announced has been sent, or has failed."""

    def elect(self, identity: Identity, candidate: str | None) -> LeaseHolder | None:
        """Say who reads storage, making it `candidate` if nobody does and keeping that claim alive.

        None means that there is no arbiter, and the peers settle it among themselves.
        """
        return None

    def unseat(self, identity: Identity, holder: str) -> None:  # noqa: B027
        """Free the claim of a replica that has stalled or died, if it still holds it."""

    def release(self, identity: Identity) -> None:  # noqa: B027
        """Give up the claim of a load that has ended, and whatever `find` has leased for it."""

    def close(self) -> None:  # noqa: B027
        """Withdraw the announcement and release everything."""
