"""A mirror's view of its peers: the status of every seed that discovery names, and of their other ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from rfork.discovery import Discovery
from rfork.errors import ForkError, Reason
from rfork.log import logger
from rfork.net.client import Client
from rfork.protocol.messages import STATUS_ROUTE, Status
from rfork.settings import Settings
from rfork.threads import ask_each
from seed_server.seed.backoff import Backoff

_Answer = TypeVar("_Answer")


class Lookout:
    def __init__(self, discovery: Mapping[str, Discovery], settings: Settings, own_url: str) -> None:
        self._discovery = discovery
        self._client = Client(settings.security, settings.stall_timeout)
        self._own_url = own_url
        self._stalled = Backoff()
        self._complaints: dict[str, Reason] = {}

    def look(self) -> dict[str, Status]:
        """By the URL that reached each seed."""
        failures: dict[str, ForkError] = {}
        named = self._ask_each(self._discovery, lambda label: self._discovery[label].everyone(), failures)
        urls = {url for found in named.values() for url in found}
        statuses = self._ask_each(urls - {self._own_url}, self._status_at, failures)
        known = urls | {status.url for status in statuses.values()}
        siblings = {url for status in statuses.values() for url in status.siblings if url}
        statuses |= self._ask_each(siblings - known, self._status_at, failures)
        self._note(failures)
        return {url: status for url, status in statuses.items() if status.url != self._own_url}

    def _status_at(self, url: str) -> Status:
        return self._client.request("GET", url, STATUS_ROUTE).parsed(Status)

    def _ask_each(
        self, sources: Iterable[str], ask: Callable[[str], _Answer], failures: dict[str, ForkError]
    ) -> dict[str, _Answer]:
        outcomes = ask_each(filter(self._stalled.allows, sources), ask, self._client.timeout)
        failures |= {source: error for source, error in outcomes.items() if isinstance(error, ForkError)}
        return {source: answer for source, answer in outcomes.items() if not isinstance(answer, ForkError)}

    def _note(self, failures: dict[str, ForkError]) -> None:
        for source, error in failures.items():
            if self._complaints.get(source) is not error.reason:
                logger.info("rfork: the mirror has no news from %s: %s", source, error)
            # A refusal costs nothing, and a replica that comes back there should be seen at once.
            if error.reason is Reason.STALLED:
                self._stalled.failed(source)
        paused = {s: reason for s, reason in self._complaints.items() if not self._stalled.allows(s)}
        self._complaints = paused | {source: error.reason for source, error in failures.items()}
