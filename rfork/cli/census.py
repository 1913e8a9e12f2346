"""Asking many seeds at once what they offer and how they loaded."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from rfork.discovery import open_discovery
from rfork.errors import ForkError, Reason
from rfork.net.client import Client
from rfork.protocol.messages import REPORTS_ROUTE, STATUS_ROUTE, Status
from rfork.report import RecentReports, Report
from rfork.settings import Settings
from rfork.threads import ask_each

ACCESS_SETTINGS = ("token_file", "tls_ca")
"""What a command needs to be let in by a seed."""


@dataclass(frozen=True)
class SeedState:
    status: Status
    reports: list[Report]


@dataclass
class Census:
    sources: dict[str, list[str] | ForkError] = field(default_factory=dict)
    """The seeds that each way of discovery named."""
    seeds: dict[str, SeedState] = field(default_factory=dict)
    silent: dict[str, ForkError] = field(default_factory=dict)
    """Seeds that gave no usable answer."""

    @property
    def failures(self) -> dict[str, ForkError]:
        return {
            label: found for label, found in self.sources.items() if isinstance(found, ForkError)
        } | self.silent


def take_census(settings: Settings) -> Census:
    """Of the seeds that `settings` lead to, and the other ranks of their instances."""
    ways = open_discovery(settings)
    with ExitStack() as stack:
        for way in ways.values():
            stack.enter_context(closing(way))
        census = Census(ask_each(ways, lambda label: ways[label].everyone(), settings.stall_timeout))
    named = [url for found in census.sources.values() if isinstance(found, list) for url in found]
    _add_seeds(census, named, settings)
    known = {*named, *(seed.status.url for seed in census.seeds.values())}
    siblings = [url for seed in census.seeds.values() for url in seed.status.siblings if url]
    _add_seeds(census, [url for url in siblings if url not in known], settings)
    return census


def _add_seeds(census: Census, urls: list[str], settings: Settings) -> None:
    client = Client(settings.security, settings.stall_timeout)
    seen = {_sameness(seed.status) for seed in census.seeds.values()}
    for url, answer in ask_each(urls, lambda url: _ask_seed(client, url), 2 * client.timeout).items():
        if isinstance(answer, ForkError):
            census.silent[url] = answer
        elif _sameness(answer.status) not in seen:
            seen.add(_sameness(answer.status))
            census.seeds[url] = answer


def _sameness(status: Status) -> tuple[str, ...]:
    """One seed may answer at two addresses, and two behind tunnels may both call themselves 127.0.0.1."""
    return status.url, *(offer.generation for offer in status.offers)


def _ask_seed(client: Client, url: str) -> SeedState:
    response = client.request("GET", url, STATUS_ROUTE)
    if response.status == 404:
        raise ForkError(
            Reason.BAD_RESPONSE, "it has no rfork status: a planner, vLLM's API or an RFork seed?"
        )
    status = response.parsed(Status)
    return SeedState(status, client.request("GET", url, REPORTS_ROUTE).parsed(RecentReports).reports)
