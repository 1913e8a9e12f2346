"""Finding the replicas that a command is aimed at. It needs no torch."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import BaseModel

from rfork.discovery.peers import PeerTable
from rfork.discovery.planner.client import Planner
from rfork.discovery.static import is_gone
from rfork.errors import ForkError, Reason, SettingsError
from rfork.net.client import Client
from rfork.protocol.groups import MEMBERS_ROUTE, RELEARNING_SECONDS, Members
from rfork.protocol.messages import ReplicaState, Status
from rfork.settings import Settings
from rfork.util.threads import ask_each

_UPDATES_OFF = ForkError(Reason.CANNOT_UPDATE, "it was started without `updates`")
_OTHER_RELEASE = ForkError(
    Reason.CANNOT_UPDATE, "it runs an earlier release of rfork: restart it on this one"
)

_Answer = TypeVar("_Answer", bound=BaseModel)


@dataclass(frozen=True)
class Aim:
    """`Aim` says which replicas a command is for, and how it goes through them."""

    served_name: str | None = None
    names_seeds: bool = False
    """Whether `seeds` was given with the command, and so stands for exactly those replicas."""
    count: int | None = None
    at_a_time: int | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        for name in ("count", "at_a_time"):
            if (number := getattr(self, name)) is not None and not (type(number) is int and number > 0):
                raise SettingsError(f"`{name}` must be a number of replicas, from 1")
        if self.served_name is not None and not (isinstance(self.served_name, str) and self.served_name):
            raise SettingsError("`served_name` must be a name that the replicas serve")


@dataclass
class Fleet:
    """A fleet is the replicas that a command can reach, each by one URL."""

    settings: Settings
    is_exact: bool
    """Whether they are those that the user listed, and no others."""
    replicas: dict[str, ReplicaState] = field(default_factory=dict)
    failures: dict[str, ForkError] = field(default_factory=dict)
    """Of what may be a replica, and so could stay behind unnoticed."""
    skipped: dict[str, ForkError] = field(default_factory=dict)
    """Replicas of an engine that rfork cannot update."""
    statuses: dict[str, Status] = field(default_factory=dict)

    @classmethod
    def find(cls, settings: Settings, aim: Aim) -> "Fleet":
        """Find the replicas that a command is aimed at. It raises RforkError if there is no replica."""
        if settings.security.token is None:
            raise SettingsError("an update needs the replicas' token: set `token_file` or RFORK_TOKEN")
        if aim.names_seeds:
            if not settings.seeds:
                raise SettingsError("`seeds` names no replica: give their addresses, or leave it out")
            settings = settings.model_copy(update={"planner": None})
        fleet = cls(settings, aim.names_seeds and not any(url.startswith("dns://") for url in settings.seeds))
        asked = fleet.look_around()
        if not (fleet.replicas or fleet.failures or fleet.skipped):
            raise ForkError(
                Reason.NO_SEED, f"no replica with `updates` was found. Asked: {', '.join(asked)}"
            ).with_remedy("Start the replicas with `updates`, and name them in `seeds` or `planner`.")
        return fleet

    @property
    def client(self) -> Client:
        """Return a client for requests to the replicas."""
        return Client(self.settings.security, self.settings.stall_timeout)

    def look_around(self, also: Collection[str] = ()) -> list[str]:
        """Add what discovery names now, and the seeds at `also`. It returns the names of the discovery methods."""
        with PeerTable(self.settings) as peers:
            for planner in (method for method in peers.discovery.values() if isinstance(method, Planner)):
                with suppress(ForkError):  # The survey meets the outage too.
                    time.sleep(max(RELEARNING_SECONDS - planner.age(), 0))
            survey = peers.survey_everyone(also).wait()
        named = self.settings.seeds
        self._add(survey.statuses)
        for source, error in survey.failures.items():
            if source not in self.replicas and (source in named or not is_gone(error)):
                self.failures[source] = error
        updatable = {self.statuses[url].url for url in self.replicas}
        for url in filter(self.statuses.__contains__, named if self.is_exact else ()):
            # Only the workers of an engine have siblings.
            status = self.statuses[url]
            if status.siblings and updatable.isdisjoint(status.siblings) and not status.no_updates:
                self.failures.setdefault(url, _UPDATES_OFF)
        return list(peers.discovery)

    def others_like(self, urls: Collection[str]) -> tuple[set[str], bool]:
        """Return the further replicas of their served names that these know of, and whether there can be no more."""
        # Each surveys its peers, and so may wait for a silent one.
        client = Client(self.settings.security, 2 * self.settings.stall_timeout)
        asked = (
            {self.replicas[url].served_name: url for url in urls}.values() if self.settings.planner else urls
        )
        answers = self.ask(sorted(asked)[:4], "GET", MEMBERS_ROUTE, Members, client=client).values()
        told = [answer for answer in answers if isinstance(answer, Members)]
        others = {url for members in told for url in members.urls} - {self.statuses[url].url for url in urls}
        return others, len(told) == len(answers) and all(members.is_complete for members in told)

    def ask(
        self,
        urls: Collection[str],
        method: str,
        route: str,
        answer: type[_Answer],
        body: BaseModel | None = None,
        client: Client | None = None,
    ) -> dict[str, _Answer | ForkError]:
        """Send one request to all of these replicas at once."""
        using = client or self.client
        return ask_each(
            urls, lambda url: using.request(method, url, route, body=body).parsed(answer), using.timeout
        )

    def _add(self, statuses: dict[str, Status]) -> None:
        # One seed may answer at two addresses.
        known = {status.url: url for url, status in self.statuses.items()}
        for url in sorted(statuses, key=lambda url: url not in self.settings.seeds):
            status = statuses[url]
            self.statuses[url := known.setdefault(status.url, url)] = status
            if status.no_updates:
                if url in self.settings.seeds or status.siblings[:1] == [status.url]:
                    self.skipped[url] = ForkError(Reason.CANNOT_UPDATE, status.no_updates)
            elif status.replica and status.replica.served_name is None:
                self.failures[url] = _OTHER_RELEASE
            elif status.replica:
                self.replicas[url] = status.replica
