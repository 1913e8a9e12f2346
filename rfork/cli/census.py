"""Asking many seeds at once what they offer and how they loaded."""

from dataclasses import dataclass, field

from rfork.discovery.peers import PeerTable
from rfork.discovery.static import is_not_listening
from rfork.errors import ForkError, Reason
from rfork.protocol.messages import REPORTS_ROUTE, Status
from rfork.report import RecentReports, Report
from rfork.settings import Settings
from rfork.util.threads import ask_each

ACCESS_SETTINGS = ("token_file", "insecure", "tls_ca")
"""What a command needs to be let in by a seed."""
_NO_SEED = ForkError(Reason.BAD_RESPONSE, "it has no rfork status: a planner, vLLM's API or an RFork seed?")


@dataclass(frozen=True)
class SeedState:
    """`SeedState` says what one seed offers, and its recent loads."""

    status: Status
    reports: list[Report]


@dataclass
class Census:
    """`Census` holds all that the seeds and the discovery methods answered."""

    sources: dict[str, list[str] | ForkError] = field(default_factory=dict)
    """The seeds that each discovery method named."""
    seeds: dict[str, SeedState] = field(default_factory=dict)
    silent: dict[str, ForkError] = field(default_factory=dict)
    """Seeds that gave no usable answer."""
    absent: set[str] = field(default_factory=set)
    """Those of them that only a planner or DNS named, and at which nothing listens."""

    @property
    def outages(self) -> dict[str, ForkError]:
        """Return the failures, but for pods that have not started or have gone."""
        return {source: error for source, error in self.failures.items() if source not in self.absent}

    @property
    def failures(self) -> dict[str, ForkError]:
        """Return the failures of the discovery methods and of the seeds."""
        return {
            label: found for label, found in self.sources.items() if isinstance(found, ForkError)
        } | self.silent


def take_census(settings: Settings) -> Census:
    """Ask the seeds that `settings` lead to, and the other ranks of their instances."""
    with PeerTable(settings) as peers:
        survey = peers.survey_everyone().wait()
    discovery, failures, client = peers.discovery, survey.failures, peers.client
    census = Census({label: survey.named.get(label, []) for label in discovery})
    for source, error in failures.items():
        if source in discovery and source not in survey.named:
            census.sources[source] = error
        else:
            census.silent[source] = _NO_SEED if error.reason is Reason.UNVERIFIED_SEED else error
    census.absent = {url for url, why in census.silent.items() if is_not_listening(why)} - {*settings.seeds}
    # One seed may answer at two addresses, and two behind tunnels may both call themselves 127.0.0.1.
    named = [url for label in discovery for url in survey.named.get(label, ())]
    statuses, urls = survey.statuses, dict[tuple[str, ...], str]()
    for url in filter(statuses.__contains__, (*named, *statuses)):
        urls.setdefault((statuses[url].url, *(offer.generation for offer in statuses[url].offers)), url)

    def reports_at(url: str) -> list[Report]:
        return client.request("GET", url, REPORTS_ROUTE).parsed(RecentReports).reports

    for url, answer in ask_each(urls.values(), reports_at, client.timeout).items():
        if isinstance(answer, ForkError):
            census.silent[url] = answer
        else:
            census.seeds[url] = SeedState(statuses[url], answer)
    return census
