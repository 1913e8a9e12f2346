"""What a client asks of one planner, and how it asks on rfork's own routes."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic import BaseModel

from rfork.errors import ForkError, Reason, printable
from rfork.net.client import Client, Response
from rfork.protocol import planner as wire
from rfork.protocol.groups import TARGETS_ROUTE, GroupState, KeptTargets
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Status
from rfork.settings import Settings

_MISSED_HEARTBEATS = 3
_LEAST_LIFETIME = 1


class Declined(ForkError):
    """This error means that the planner works, but will not do this. It is no outage."""

    def __init__(self, detail: str) -> None:
        super().__init__(Reason.DISCOVERY_FAILED, detail)


class Routes(ABC):
    """`Routes` is the client of one planner, through one family of routes. Deadlines are on the monotonic clock."""

    longest_silence = math.inf
    """Seconds that may pass between heartbeats, whatever `heartbeat_interval` says."""
    is_settling = False
    """What the planner said of itself at the last look-up."""

    def __init__(self, url: str, settings: Settings) -> None:
        self._url = url
        self._settings = settings

    @abstractmethod
    def find(self, identity: Identity, deadline: float) -> list[str]:
        """Return the URLs of the seeds that are worth asking for `identity`, best first."""

    def find_again(self, identities: Sequence[Identity], deadline: float) -> list[str]:
        """Do the same for any of several identities, each of which has been asked for before."""
        return [url for identity in identities for url in self.find(identity, deadline)]

    @abstractmethod
    def page(self, after: str, deadline: float) -> wire.Page:
        """Return the page of all seeds that follows the cursor `after`."""

    @abstractmethod
    def announce(self, status: Status, deadline: float) -> None:
        """Send one heartbeat with this process's offers."""

    @abstractmethod
    def withdraw(self, status: Status, deadline: float) -> None:
        """Take this process off the planner's list."""

    @abstractmethod
    def elect(self, claim: wire.Claim, deadline: float) -> wire.ClaimResponse | None:
        """Make or renew a claim to read storage. None means that this planner holds no elections."""

    @abstractmethod
    def resign(self, resignation: wire.Resignation, deadline: float) -> None:
        """Give a claim up."""

    def keep_report(self, kept: wire.KeptReport, deadline: float) -> None:  # noqa: B027
        """Leave a report with the planner, if it keeps any."""

    def exchange_target(self, group_state: GroupState, deadline: float) -> KeptTargets | None:
        """Leave a group's target with the planner, and get those of its served name. It returns None if it
        keeps none.
        """
        return None

    def reports(self, query: wire.ReportQuery, deadline: float) -> wire.ReportPage:
        """Return one page of the reports that it has kept."""
        raise Declined(f"the planner at {self._url} keeps no reports: run rfork-planner")

    def _client(self, deadline: float) -> Client:
        return Client(self._settings.security, max(round(deadline - time.monotonic(), 2), 0.01))


def accepted(response: Response) -> Response:
    """Return the response if its status is 200. Any other raises."""
    if response.status in (400, 413, 422, 429):
        raise Declined(f"HTTP {response.status}: {printable(response.body[:200].decode(errors='replace'))}")
    response.checked()
    return response


class OwnRoutes(Routes):
    """`OwnRoutes` is the client for rfork-planner's own, versioned routes."""

    longest_silence: float = wire.PROMPT_SECONDS

    def are_spoken(self, deadline: float) -> bool:
        """Return whether the planner has these routes."""
        response = self._client(deadline).request("GET", self._url, wire.HELLO_ROUTE)
        if response.status in (400, 404, 405, 501):
            return False
        response.parsed(wire.Hello)
        return True

    def find(self, identity: Identity, deadline: float) -> list[str]:
        return self._look_up(identity, None, deadline)

    def find_again(self, identities: Sequence[Identity], deadline: float) -> list[str]:
        first, *others = identities
        repeats = [wire.keys_of(other)[0] for other in others[: wire.MAX_REPEATED_KEYS]]
        return self._look_up(first, repeats, deadline)

    def _look_up(self, identity: Identity, repeats: list[str] | None, deadline: float) -> list[str]:
        lookup = wire.Lookup(key=wire.keys_of(identity)[0], marks=wire.marks_of(identity), repeats=repeats)
        found = self._post(wire.LOOKUP_ROUTE, lookup, deadline).parsed(wire.Found)
        self.is_settling = found.settling
        return list(dict.fromkeys(found.complete + found.partial + found.repeated + found.nearest))

    def page(self, after: str, deadline: float) -> wire.Page:
        return (
            self._client(deadline)
            .request("GET", self._url, wire.SEEDS_ROUTE, query={"after": after})
            .parsed(wire.Page)
        )

    def announce(self, status: Status, deadline: float) -> None:
        lifetime = max(_MISSED_HEARTBEATS * self._settings.heartbeat_interval, _LEAST_LIFETIME)
        answer = self._post(wire.HEARTBEAT_ROUTE, wire.Heartbeat.of(status, lifetime), deadline)
        self.longest_silence = answer.parsed(wire.Acknowledgement).again_in or math.inf

    def withdraw(self, status: Status, deadline: float) -> None:
        self._post(wire.WITHDRAW_ROUTE, wire.Withdrawal(url=status.url), deadline)

    def elect(self, claim: wire.Claim, deadline: float) -> wire.ClaimResponse:
        return self._post(wire.ELECT_ROUTE, claim, deadline).parsed(wire.ClaimResponse)

    def resign(self, resignation: wire.Resignation, deadline: float) -> None:
        self._post(wire.RESIGN_ROUTE, resignation, deadline)

    def keep_report(self, kept: wire.KeptReport, deadline: float) -> None:
        self._post(wire.REPORTS_ROUTE, kept.abridged(), deadline)

    def reports(self, query: wire.ReportQuery, deadline: float) -> wire.ReportPage:
        asked = query.model_dump(exclude_none=True)
        response = self._client(deadline).request("GET", self._url, wire.REPORTS_ROUTE, query=asked)
        return accepted(response).parsed(wire.ReportPage)

    def exchange_target(self, group_state: GroupState, deadline: float) -> KeptTargets:
        return self._post(TARGETS_ROUTE, group_state, deadline).parsed(KeptTargets)

    def _post(self, route: str, message: BaseModel, deadline: float) -> Response:
        return accepted(self._client(deadline).request("POST", self._url, route, body=message))
