"""A process's table of peers, and the surveys that ask them for their statuses.

    with PeerTable(settings) as peers:
        statuses = peers.survey_everyone().wait().statuses

A survey asks all peers at once, so a silent one delays no other.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from random import SystemRandom
from typing import NamedTuple, Self

from rfork.discovery.base import Discovery
from rfork.discovery.local import SameHost
from rfork.discovery.planner.client import Planner
from rfork.discovery.static import DnsSeeds, FixedSeed
from rfork.errors import ForkError, Reason
from rfork.net.client import Client
from rfork.protocol.messages import STATUS_ROUTE, Status
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.pauses import Pauses

_MAX_AT_ONCE = 128
_MAX_REMEMBERED_PEERS = 16
# Lets a question's own timeout, which says more, come first.
_MARGIN_SECONDS = 1
_FIRST_ANSWERS_SECONDS = 0.25
# In `stall_timeout`s since the peer last caused one.
_SILENCE_REMEMBERED = 3

OnFailure = Callable[[str, ForkError, float], None]
"""Is given a peer or a discovery method that has failed, its error, and the seconds that this cost."""


class LookUp(NamedTuple):
    """`LookUp` is a question to one discovery method, which answers with seeds' URLs."""

    label: str
    ask: Callable[[], list[str]]
    topic: str = ""
    """Tells several questions to one method apart."""
    at_first: int | None = None
    """Ask only so many of its seeds, picked at random, unless a thorough `wait` needs the rest."""


class PeerTable:
    """A peer table is what one process knows of its peers: how to find them, and how they have behaved.

    All of the process's searches share it, from any thread. So a peer that is silent costs one timeout, not one
    for each search.
    """

    def __init__(self, settings: Settings) -> None:
        self.discovery = _open_discovery(settings)
        """The discovery methods, each under the label that a report gives it."""
        self.client = Client(settings.security, settings.stall_timeout)
        self.own_url: str | None = None
        self.suppliers: list[str] = []
        """The latest peers whose weights have reached this process. They are likely to have its caches too."""
        self.stalled: dict[str, ForkError] = {}
        """The latest peers that answered a survey, and then stalled when they were read."""
        self.asking_again: set[str] = set()
        """The questions to silent peers that are under way."""
        self._silences: dict[str, tuple[float, ForkError | None]] = {}
        self._lock = threading.Lock()

    def survey(
        self,
        look_ups: Iterable[LookUp] = (),
        urls: Iterable[str] = (),
        *,
        rank: int | None = None,
        on_failure: OnFailure = lambda *_: None,
        pauses: Pauses | None = None,
    ) -> "Survey":
        """Start asking the peers that the look-ups name, and those at `urls`.

        Args:
            rank: Of each peer's instance, ask this rank too. By default all its ranks are asked.
            pauses: Excuses the timeouts that pass while this process is not running.
        """
        return Survey(self, look_ups, urls, rank, on_failure, pauses or Pauses())

    def survey_everyone(self, also: Iterable[str] = (), *, rank: int | None = None) -> "Survey":
        """Start asking all peers that discovery names, and those at `also`."""
        look_ups = [LookUp(label, method.everyone) for label, method in self.discovery.items()]
        return self.survey(look_ups, also, rank=rank)

    def note_supplier(self, url: str) -> None:
        """Record that this peer's weights have arrived."""
        if url not in self.suppliers:
            with self._lock:
                self.suppliers = [*self.suppliers, url][-_MAX_REMEMBERED_PEERS:]

    def note_stall(self, url: str, error: ForkError) -> None:
        """Record that reading this peer has stalled."""
        self.note_silence(url, error)
        with self._lock:
            self.stalled = dict([*self.stalled.items(), (url, error.detached())][-_MAX_REMEMBERED_PEERS:])

    def note_silence(self, question: str, error: ForkError | None = None) -> None:
        """Have surveys go on asking this question, but hardly wait for it until it has been answered once."""
        now = time.monotonic()
        with self._lock:
            self._silences = {key: each for key, each in self._silences.items() if each[0] > now}
            forget_at = now + _SILENCE_REMEMBERED * self.client.timeout
            self._silences[question] = forget_at, error and error.detached()

    def note_answer(self, question: str) -> None:
        """Have surveys wait for this question again."""
        with self._lock:
            self._silences.pop(question, None)

    def silence_of(self, question: str) -> tuple[bool, ForkError | None]:
        """Return whether no answer is expected to this question, and the timeout that it last caused, if any."""
        forget_at, error = self._silences.get(question, (0, None))
        return (True, error) if forget_at > time.monotonic() else (False, None)

    def close(self) -> None:
        """Withdraw this process from discovery, and give back what a planner has lent it."""
        for method in self.discovery.values():
            method.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_discovery(settings: Settings) -> dict[str, Discovery]:
    scheme = settings.peer_scheme
    methods: dict[str, Discovery] = {
        url: DnsSeeds(url, scheme, settings.stall_timeout) if url.startswith("dns://") else FixedSeed(url)
        for url in settings.seeds
    }
    if settings.planner:
        methods[f"planner {settings.planner}"] = Planner(settings)
    return methods or {"this host": SameHost()}


class Survey:
    """A survey is one round of questions to peers. Answers keep arriving after `wait` has returned."""

    def __init__(
        self,
        table: PeerTable,
        look_ups: Iterable[LookUp],
        urls: Iterable[str],
        rank: int | None,
        on_failure: OnFailure,
        pauses: Pauses,
    ) -> None:
        self.named: dict[str, list[str]] = {}
        """The URLs that each discovery method gave."""
        self._table, self._rank, self._on_failure, self._pauses = table, rank, on_failure, pauses
        self._changed = threading.Condition()
        self._statuses: dict[str, Status] = {}
        self._failures: dict[str, ForkError] = {}
        self._asked = {table.own_url}
        self._awaited: dict[str, str] = {}
        """The peer or the discovery method of each question that has no answer yet."""
        self._deadlines: dict[str, float] = {}
        self._not_expected: set[str] = set()
        self._queued: deque[tuple[str, str, Callable[[], None], float]] = deque()
        self._running = 0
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
        """Return the statuses so far, each under the URL that reached its seed."""
        with self._changed:
            return dict(self._statuses)

    @property
    def failures(self) -> dict[str, ForkError]:
        """Return the errors of the seeds and the discovery methods that have given no answer."""
        silence = ForkError(Reason.STALLED, f"no answer within {self._table.client.timeout:g} s")
        with self._changed:
            silent = (
                source
                for task, source in self._awaited.items()
                if task not in self._not_expected or self._table.silence_of(task)[1]
            )
            return dict.fromkeys(silent, silence) | self._failures

    @property
    def finished(self) -> bool:
        """Return whether all have answered, or are past their time."""
        return time.monotonic() > self._deadline

    @property
    def _deadline(self) -> float:
        with self._changed:
            return max(self._deadlines.values(), default=0)

    def wait(
        self, enough: Callable[["Survey"], bool] = lambda _: False, *, thorough: bool = True
    ) -> "Survey":
        """Wait until the survey has finished, or the answers so far are `enough`."""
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
            for task, source in self._awaited.items() if self.finished else ():
                if error := self._table.silence_of(task)[1]:
                    self._on_failure(source, error, 0)
        return self

    def _ask(self, source: str, task: str, ask: Callable[[], None]) -> None:
        """Call with the lock held."""
        self._awaited[task] = source
        seconds = self._table.client.timeout + _MARGIN_SECONDS
        if self._table.silence_of(task)[0]:
            self._not_expected.add(task)
            if task in self._table.asking_again:
                return
            self._table.asking_again.add(task)
            seconds = _FIRST_ANSWERS_SECONDS  # It may have recovered.
        self._queued.append((source, task, ask, seconds))
        self._start_next()

    def _start_next(self) -> None:
        if self._queued and self._running < _MAX_AT_ONCE:
            source, task, ask, seconds = self._queued.popleft()
            self._running += 1
            self._deadlines[task] = time.monotonic() + seconds
            threads.start("survey", self._run, source, task, ask)

    def _run(self, source: str, task: str, ask: Callable[[], None]) -> None:
        table, started = self._table, time.monotonic()
        try:
            ask()
            table.note_answer(task)
        except ForkError as error:
            seconds = time.monotonic() - started
            if not self._pauses.since(started):
                self._on_failure(source, error, seconds)
                if error.reason is Reason.STALLED or seconds > 0.9 * table.client.timeout:
                    table.note_silence(task, error)
            with self._changed:
                self._failures[source] = error
        finally:
            table.asking_again.discard(task)
            with self._changed:
                self._awaited.pop(task, None)
                self._deadlines.pop(task, None)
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
        response = self._table.client.request("GET", url, STATUS_ROUTE)
        if response.status == 404:
            raise ForkError(
                Reason.UNVERIFIED_SEED, "it serves no rfork manifest, so its bytes cannot be checked"
            )
        status = response.parsed(Status)
        with self._changed:
            for rank, sibling in enumerate(status.siblings if follow_siblings else ()):
                if sibling and sibling != status.url and self._rank in (None, rank):
                    self._probe(sibling, follow_siblings=False)
            if status.url != self._table.own_url:
                self._statuses[url] = status
