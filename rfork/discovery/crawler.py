"""Asking every seed that discovery names for its status, all at once, so that a silent one delays no other."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from random import SystemRandom  # vLLM seeds the global generator alike in every replica.
from typing import NamedTuple

from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason
from rfork.net.client import Client
from rfork.protocol.messages import STATUS_ROUTE, Status
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.pauses import Pauses

_MAX_AT_ONCE = 128
# Lets a question's own time-out, which says more, come first.
_MARGIN_SECONDS = 1
_FIRST_ANSWERS_SECONDS = 0.25


class LookUp(NamedTuple):
    """A question to one discovery method, which answers with seeds' URLs."""

    label: str
    ask: Callable[[], list[str]]
    topic: str = ""
    """Tells several questions to one method apart."""
    at_first: int | None = None
    """Ask only so many of its seeds, picked at random, unless a thorough `wait` needs the rest."""


def everyone(discovery: Mapping[str, Discovery]) -> list[LookUp]:
    """The look-ups that name all known seeds."""
    return [LookUp(label, method.everyone) for label, method in discovery.items()]


class Crawler:
    """Surveys the seeds, again and again, and remembers which were silent."""

    def __init__(
        self,
        settings: Settings,
        own_url: str | None = None,
        rank: int | None = None,
        on_failure: Callable[[str, ForkError, float], None] = lambda *_: None,
    ) -> None:
        """A seed's siblings are asked too: all of them, or the one of this `rank`."""
        self.client = Client(settings.security, settings.stall_timeout)
        self.own_url = own_url
        self.rank = rank
        self.on_failure = on_failure
        self.silent: set[str] = set()
        """Questions that have cost a time-out. They are asked again, but not waited for."""
        self.asking_again: set[str] = set()
        self.pauses = Pauses()

    def survey(self, look_ups: Iterable[LookUp], urls: Iterable[str] = ()) -> "Survey":
        """Start asking the seeds that the look-ups name, and those at `urls`."""
        return Survey(self, look_ups, urls)


class Survey:
    """One round of questions. Answers keep arriving after `wait` has returned."""

    def __init__(self, crawler: Crawler, look_ups: Iterable[LookUp], urls: Iterable[str]) -> None:
        self.named: dict[str, list[str]] = {}
        """The URLs that each discovery method gave."""
        self._crawler = crawler
        self._changed = threading.Condition()
        self._statuses: dict[str, Status] = {}
        self._failures: dict[str, ForkError] = {}
        self._asked = {crawler.own_url}
        self._awaited: dict[str, str] = {}
        self._queued: deque[Callable[[], None]] = deque()
        self._running = 0
        self._deadline = 0.0
        self._spared: list[str] = []
        self.started_at = time.monotonic()
        with self._changed:
            for url in urls:
                self._probe(url, follow_siblings=True)
            for look_up in look_ups:
                # Not the label alone, which for a fixed seed is also the question put to that seed.
                task = f"look-up {look_up.topic} in {look_up.label}"
                self._ask(look_up.label, task, partial(self._look_up, look_up))

    @property
    def statuses(self) -> dict[str, Status]:
        """By the URL that reached each seed."""
        with self._changed:
            return dict(self._statuses)

    @property
    def failures(self) -> dict[str, ForkError]:
        """Of the seeds and the discovery methods that have given no answer."""
        silence = ForkError(Reason.STALLED, f"no answer within {self._crawler.client.timeout:g} s")
        with self._changed:
            return dict.fromkeys(self._awaited.values(), silence) | self._failures

    @property
    def finished(self) -> bool:
        """Whether all have answered, or are past their time."""
        return not self._awaited or time.monotonic() > self._deadline

    def wait(
        self, enough: Callable[["Survey"], bool] = lambda _: False, *, thorough: bool = True
    ) -> "Survey":
        """Until it has finished, or the answers so far are `enough`."""
        with self._changed:
            while not enough(self):
                until = self._deadline
                if thorough and self._spared:
                    until = self.started_at + _FIRST_ANSWERS_SECONDS
                    if self.finished or time.monotonic() >= until:
                        while self._spared:
                            self._probe(self._spared.pop(), follow_siblings=True)
                        continue
                elif self.finished:
                    break
                self._changed.wait(until - time.monotonic())
        return self

    def _ask(self, source: str, task: str, ask: Callable[[], None]) -> None:
        """Call with the lock held."""
        if task in self._crawler.asking_again:
            return
        if task in self._crawler.silent:
            self._crawler.asking_again.add(task)
        else:
            self._awaited[task] = source
        self._queued.append(partial(self._run, source, task, ask))
        self._start_next()

    def _start_next(self) -> None:
        if self._queued and self._running < _MAX_AT_ONCE:
            self._running += 1
            self._deadline = time.monotonic() + self._crawler.client.timeout + _MARGIN_SECONDS
            threads.start("survey", self._queued.popleft())

    def _run(self, source: str, task: str, ask: Callable[[], None]) -> None:
        crawler, started = self._crawler, time.monotonic()
        try:
            ask()
            crawler.silent.discard(task)
        except ForkError as error:
            seconds = time.monotonic() - started
            if not crawler.pauses.since(started):
                crawler.on_failure(source, error, seconds)
                if error.reason is Reason.STALLED or seconds > 0.9 * crawler.client.timeout:
                    crawler.silent.add(task)
            with self._changed:
                self._failures[source] = error
        finally:
            crawler.asking_again.discard(task)
            with self._changed:
                self._awaited.pop(task, None)
                self._running -= 1
                self._start_next()
                self._changed.notify_all()

    def _look_up(self, look_up: LookUp) -> None:
        self.named[look_up.label] = urls = look_up.ask()
        first = urls
        if look_up.at_first is not None and len(urls) > look_up.at_first:
            first = SystemRandom().sample(urls, look_up.at_first)
        with self._changed:
            for url in first:
                self._probe(url, follow_siblings=True)
            self._spared += set(urls) - self._asked

    def _probe(self, url: str, follow_siblings: bool) -> None:
        if url not in self._asked:
            self._asked.add(url)
            self._ask(url, url, partial(self._ask_status, url, follow_siblings))

    def _ask_status(self, url: str, follow_siblings: bool) -> None:
        response = self._crawler.client.request("GET", url, STATUS_ROUTE)
        if response.status == 404:
            raise ForkError(
                Reason.UNVERIFIED_SEED, "it serves no rfork manifest, so its bytes cannot be checked"
            )
        status = response.parsed(Status)
        with self._changed:
            for rank, sibling in enumerate(status.siblings if follow_siblings else ()):
                if sibling and sibling != status.url and self._crawler.rank in (None, rank):
                    self._probe(sibling, follow_siblings=False)
            if status.url != self._crawler.own_url:
                self._statuses[url] = status
