"""The lease on a payload's origin: which replica reads storage or compiles when no peer has the payload.

The others wait for the holder, and elect a successor if it fails.
"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from rfork.discovery.base import Discovery, LeaseHolder
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Intent, Status
from rfork.protocol.planner import keys_of
from rfork.settings import Settings
from rfork.swarm.offering.activity import Activity
from rfork.swarm.offering.seeder import Seeder

LONGEST_READ = 20
"""In `wait_timeout`s. A reader that spins in a loop looks busy for ever."""
_MAX_BAD_SEEDS = 2


class CandidateTracker:
    """`CandidateTracker` tracks the other candidates in one election, each by the URL that it advertises."""

    def __init__(self, key: str, settings: Settings) -> None:
        self.intents: dict[str, Intent] = {}
        """Of those that have not stalled."""
        self.stalled: dict[str, str] = {}
        """Those that are no longer waited for, and why."""
        self.to_ask: set[str] = set()
        """Where their statuses are."""
        self._key = key
        self._settings = settings
        self._statuses: dict[str, Status] = {}
        self._unanswered: Mapping[str, ForkError] = {}
        self._reached_at: dict[str, str] = {}
        self._since: dict[tuple[str, Intent | None], float] = {}
        self._readers: set[str] = set()

    def look(self, statuses: Mapping[str, Status], unanswered: Mapping[str, ForkError]) -> None:
        """Take in a survey."""
        self._statuses, self._unanswered = {status.url: status for status in statuses.values()}, unanswered
        self._reached_at |= {status.url: url for url, status in statuses.items()}
        self._readers = {url for url in self._readers if not self.has_gone(url)}
        self._since = {
            (url, intent): since
            for (url, intent), since in self._since.items()
            if url not in self._statuses or self._intent_of(url) == intent
        }
        self.intents, self.stalled, self.to_ask = {}, {}, set(self._readers)
        for url in self._statuses:
            if (intent := self._intent_of(url)) and not self.has_stalled(url):
                self.intents[url] = intent
            if intent == "reading":
                self._readers.add(url)

    def answers(self, url: str) -> bool:
        """Return whether the survey has its status."""
        return url in self._statuses

    def refuses(self, url: str) -> bool:
        """Return whether the question for its status failed at once, as behind a firewall that rejects."""
        return url in self._unanswered and self._unanswered[url].reason is Reason.UNREACHABLE

    def has_gone(self, url: str) -> bool:
        """Return whether it once answered, and now does not."""
        return not self.answers(url) and self._reached_at.get(url) in self._unanswered

    def has_stalled(self, url: str) -> bool:
        """Return whether to stop waiting for it. Each peer has its own clock, which the first call starts."""
        intent, timeout, now = self._intent_of(url), self._settings.wait_timeout, time.monotonic()
        waited = now - self._since.setdefault((url, intent), now)
        self.to_ask.add(self._reached_at.get(url, url))
        if intent != "reading":
            waited -= self._settings.stall_timeout  # A silent peer may hold its survey up for that long.
        if self._idle_seconds(url, waited) > timeout:
            self.stalled[url] = f"it has shown no progress for {timeout:g} s"
        elif waited > LONGEST_READ * timeout:
            self.stalled[url] = f"it is busy, but has not finished in {LONGEST_READ} times {timeout:g} s"
        return url in self.stalled

    def finished_in_vain(self, proven: Collection[str]) -> bool:
        """Return whether a reader has succeeded and lives. If its bytes are `proven` to arrive, the next may
        do better.
        """
        finished = [
            self._reached_at[url] in proven or url in proven
            for url in self._readers
            if (status := self._statuses.get(url))
            and not (self._intent_of(url) or status.draining or self._key in status.failed)
        ]
        return not all(finished) or len(finished) > _MAX_BAD_SEEDS

    def _intent_of(self, url: str) -> Intent | None:
        return self._statuses[url].intents.get(self._key) if self.answers(url) else None

    def _idle_seconds(self, url: str, waited: float) -> float:
        """A reader that does not say has idled all along. An instance's leader idles while its other ranks read."""
        status = self._statuses.get(url)
        if status is None or (idle := status.idle_seconds.get(self._key)) is None:
            return waited
        if idle > self._settings.wait_timeout / 2:
            for sibling in filter(None, status.siblings):
                if sibling != url and self.answers(sibling):
                    idle = min([idle, *self._statuses[sibling].idle_seconds.values()])
                elif sibling != url and sibling not in self._reached_at:
                    idle = min(idle, waited)  # It is yet to be asked.
                self.to_ask.add(sibling)
        return idle


PLANNER = "the planner"
SUCCESSOR = "a successor"

# In `wait_timeout`s. Readers that crash and restart could otherwise succeed each other for ever.
_LONGEST_WAIT = 3 * LONGEST_READ
_SUCCESSION_SECONDS = 2
# Of `stall_timeout`. A holder that has died renews its claim once more at most.
_RENEWING_UNSEEN = 0.75
_RENEWING_REFUSED_SECONDS = 1.5
_SECOND_HOLDERS_SECONDS = 1


@dataclass(frozen=True)
class LeaseStep:
    """`LeaseStep` says what a replica does next."""

    read_storage: bool = False
    wait_for: str | None = None
    """A URL, PLANNER or SUCCESSOR. With neither this nor `read_storage`: survey again at once."""
    ask: frozenset[str] = field(default=frozenset(), compare=False)
    """Peers that the next survey must include."""
    sample_peers: bool = field(default=False, compare=False)
    """A reader is at work, so the next survey need not reach everybody else."""
    unseen: bool = field(default=False, compare=False)
    """Only a planner has heard from `wait_for`, so the next survey should not wait for it."""


class Lease:
    """A lease is the right to use one payload's origin, as one replica sees it.

    A planner grants it if there is one. Otherwise the peers elect its holder, by the intents in their statuses. A
    replica shows its claim first and looks second, so of two that claim at once, one sees the other.
    """

    def __init__(
        self,
        identity: Identity,
        discovery: Mapping[str, Discovery],
        seeder: Seeder | None,
        settings: Settings,
        *,
        can_be_elected: bool = True,
    ) -> None:
        """A replica without a seeder cannot be elected either, but it still waits for one that was."""
        self._identity = identity
        # Fine-tunes that share a `weights_version` do not wait for each other. The Python API keeps its one key.
        self.keys = (identity.key,) if identity.traits.get("layout") == "module" else keys_of(identity)
        self.given_up: dict[str, ForkError] = {}
        """Those that are no longer waited for, though they live."""
        self.expects_successor = False
        """Whether other replicas are about to elect one of themselves."""
        self._discovery = discovery
        self._seeder = seeder
        self._settings = settings
        self._url = seeder.url if seeder and can_be_elected else None
        self._is_in_use = False
        self._tracker = CandidateTracker(self.keys[0], settings)
        self._is_candidate = self._disappointed = False
        self._waiting_since: float | None = None
        self._vacant_since: float | None = None
        self._unseen: LeaseHolder | None = None
        self._renewed_unseen = 0.0
        self._succeeded_unseen_at: float | None = None

    def step(
        self,
        statuses: Mapping[str, Status],
        unanswered: Mapping[str, ForkError] | None = None,
        proven: Collection[str] = (),
    ) -> LeaseStep:
        """Decide what to do next, from a survey that began after the previous step.

        `proven` are the seeds whose bytes have got here.
        """
        self._tracker.look(statuses, unanswered or {})
        step = self._decide(proven)
        for url, why in self._tracker.stalled.items():
            self.given_up[url] = ForkError(Reason.WAIT_TIMEOUT, why)
        return step

    def show_progress(self, milestone: Callable[[], object]) -> None:
        """Tell the waiting peers how the origin gets on. Every rank calls this, as the elected one may finish first."""
        if seeder := self._seeder:
            self._is_in_use, activity = True, Activity(milestone)
            for key in self.keys:
                seeder.origins[key] = activity
                if key in seeder.failed_keys:
                    seeder.failed_keys.remove(key)

    def note_failure(self) -> None:
        """Tell the waiting peers that the origin has failed here, if it was in use, so that they elect a successor."""
        if self._seeder and self._is_in_use:
            self._seeder.failed_keys.extend(self.keys)

    def end(self) -> None:
        """Give the lease up, once the payload is on offer or never will be."""
        if self._seeder and self._is_in_use:
            self._is_in_use = False
            for key in self.keys:
                self._seeder.origins.pop(key, None)
        self._show(None)
        for method in self._discovery.values():
            method.release(self._identity)

    def _decide(self, proven: Collection[str]) -> LeaseStep:
        longest = _LONGEST_WAIT * self._settings.wait_timeout
        if self._waiting_since is not None and time.monotonic() - self._waiting_since > longest:
            self.given_up["waiting"] = ForkError(
                Reason.WAIT_TIMEOUT, f"no peer has finished in {longest:g} s"
            )
            return self._read()
        # If a second look finds nothing of use either, a successor would fare no better, and N replicas would
        # read storage one after another.
        was_disappointed, self._disappointed = self._disappointed, self._tracker.finished_in_vain(proven)
        if self._disappointed:
            return self._read() if was_disappointed else self._look_again()
        if readers := [url for url, intent in self._tracker.intents.items() if intent == "reading"]:
            self._unseen, self._renewed_unseen, self._succeeded_unseen_at = None, 0, None
            return self._yield_to(min(readers), sample_peers=True)
        if any(method.is_settling for method in self._discovery.values()):
            return self._yield_to(PLANNER)
        granted = self._ask_planners()
        if granted and granted.holder and granted.holder != self._url:
            if self._is_out_of_reach(granted.holder, granted):
                return self._read()
            return self._yield_to(granted.holder, unseen=not self._tracker.answers(granted.holder))
        competitor = None if granted else min(self._tracker.intents, default=None)
        if competitor and (self._url is None or competitor < self._url):
            return self._yield_to(competitor)
        if self._url is None:
            return self._await_successor()
        if not self._is_candidate:
            self._show("claiming")
            return self._look_again()
        return self._wait(competitor) if competitor else self._read()

    def _ask_planners(self) -> LeaseHolder | None:
        """A holder that has stalled still renews its claim, and a dead one's outlasts it. So it is taken away."""
        for method in self._discovery.values():
            if (granted := method.elect(self._identity, self._url)) is None:
                continue
            holder = granted.holder
            if not holder or holder == self._url:
                return granted
            if not (self._tracker.has_stalled(holder) or self._tracker.has_gone(holder)):
                return granted
            if self._url is None:
                return LeaseHolder(None)
            method.unseat(self._identity, holder)
            return method.elect(self._identity, self._url)
        return None

    def _is_out_of_reach(self, holder: str, granted: LeaseHolder) -> bool:
        """Whether holders go on renewing their claims without ever answering. Then none can supply us."""
        last, self._unseen, now = self._unseen, granted, time.monotonic()
        stall = self._settings.stall_timeout
        if self._tracker.answers(holder):
            self._unseen, self._renewed_unseen, self._succeeded_unseen_at = None, 0, None
        elif last and last.holder == holder:
            self._renewed_unseen += max(granted.renewed_at - last.renewed_at, 0)
        elif last and self._succeeded_unseen_at is None:
            self._succeeded_unseen_at = now
        # Silence may be overload. A refusal is not, and two silent holders in a row are unlikely to be.
        is_shut_out = self._tracker.refuses(holder) and self._renewed_unseen > _RENEWING_REFUSED_SECONDS
        is_second = now - (self._succeeded_unseen_at or now) > _SECOND_HOLDERS_SECONDS
        if not (is_shut_out or is_second or self._renewed_unseen >= _RENEWING_UNSEEN * stall):
            return False
        detail = "the planner hears from it, but it does not answer this replica"
        self.given_up[holder] = ForkError(Reason.UNREACHABLE, detail)
        return True

    def _await_successor(self) -> LeaseStep:
        now = time.monotonic()
        self._vacant_since = self._vacant_since or now
        timeout = min(_SUCCESSION_SECONDS, self._settings.stall_timeout) if self.expects_successor else 0
        return self._wait(SUCCESSOR) if now - self._vacant_since < timeout else self._read()

    def _read(self) -> LeaseStep:
        self._show("reading")
        return LeaseStep(read_storage=True)

    def _look_again(self) -> LeaseStep:
        return LeaseStep(ask=frozenset(self._tracker.to_ask))

    def _yield_to(self, winner: str, *, sample_peers: bool = False, unseen: bool = False) -> LeaseStep:
        if self._is_candidate:
            self.end()
        if winner != PLANNER:
            self.expects_successor, self._vacant_since = True, None
            self._tracker.to_ask.add(winner)
        return self._wait(winner, sample_peers=sample_peers, unseen=unseen)

    def _wait(self, awaited: str, *, sample_peers: bool = False, unseen: bool = False) -> LeaseStep:
        self._waiting_since = self._waiting_since or time.monotonic()
        return LeaseStep(
            wait_for=awaited, ask=frozenset(self._tracker.to_ask), sample_peers=sample_peers, unseen=unseen
        )

    def _show(self, intent: Intent | None) -> None:
        self._is_candidate = intent is not None
        if self._seeder and self._url:
            for key in self.keys:
                self._seeder.set_intent(key, intent)
