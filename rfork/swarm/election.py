"""Choosing the one replica that reads storage when nobody has the weights, and its successor if it fails."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rfork.discovery import Discovery, LeaseHolder
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Intent, Status
from rfork.protocol.planner import keys_of
from rfork.settings import Settings
from rfork.swarm.candidates import LONGEST_READ, CandidateTracker
from rfork.swarm.offering.seeder import Seeder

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
class Step:
    """What a replica does next."""

    read_storage: bool = False
    wait_for: str | None = None
    """A URL, PLANNER or SUCCESSOR. With neither this nor `read_storage`: survey again at once."""
    ask: frozenset[str] = field(default=frozenset(), compare=False)
    """Peers that the next survey must include."""
    sample_peers: bool = field(default=False, compare=False)
    """A reader is at work, so the next survey need not reach everybody else."""
    unseen: bool = field(default=False, compare=False)
    """Only a planner has heard from `wait_for`, so the next survey should not wait for it."""


class Election:
    """A planner decides if there is one. Otherwise the peers do, by the intents in their statuses.

    A replica shows its claim first and looks second, so of two that claim at once, one sees the other.
    """

    def __init__(
        self,
        identity: Identity,
        discovery: Mapping[str, Discovery],
        seeder: Seeder | None,
        settings: Settings,
    ) -> None:
        """Without a seeder this replica cannot stand, but still waits for one that was elected."""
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
        self._url = seeder.url if seeder else None
        self._tracker = CandidateTracker(self.keys[0], settings)
        self._standing = self._disappointed = False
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
    ) -> Step:
        """From a survey that began after the previous step. `proven` are the seeds whose bytes have got here."""
        self._tracker.look(statuses, unanswered or {})
        step = self._decide(proven)
        for url, why in self._tracker.stalled.items():
            self.given_up[url] = ForkError(Reason.WAIT_TIMEOUT, why)
        return step

    def end(self) -> None:
        """Call once the weights are on offer, or never will be."""
        self._show(None)
        for method in self._discovery.values():
            method.release(self._identity)

    def _decide(self, proven: Collection[str]) -> Step:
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
            return self._stand_down(min(readers), sample_peers=True)
        if any(method.is_settling for method in self._discovery.values()):
            return self._stand_down(PLANNER)
        verdict = self._verdict()
        if verdict and verdict.holder and verdict.holder != self._url:
            if self._is_out_of_reach(verdict.holder, verdict):
                return self._read()
            return self._stand_down(verdict.holder, unseen=not self._tracker.answers(verdict.holder))
        rival = None if verdict else min(self._tracker.intents, default=None)
        if rival and (self._url is None or rival < self._url):
            return self._stand_down(rival)
        if self._url is None:
            return self._await_successor()
        if not self._standing:
            self._show("claiming")
            return self._look_again()
        return self._wait(rival) if rival else self._read()

    def _verdict(self) -> LeaseHolder | None:
        """A holder that has stalled still renews its claim, and a dead one's outlasts it. So it is taken away."""
        for method in self._discovery.values():
            if (verdict := method.elect(self._identity, self._url)) is None:
                continue
            holder = verdict.holder
            if not holder or holder == self._url:
                return verdict
            if not (self._tracker.has_stalled(holder) or self._tracker.has_gone(holder)):
                return verdict
            if self._url is None:
                return LeaseHolder(None)
            method.unseat(self._identity, holder)
            return method.elect(self._identity, self._url)
        return None

    def _is_out_of_reach(self, holder: str, verdict: LeaseHolder) -> bool:
        """Whether holders go on renewing their claims without ever answering. Then none can supply us."""
        last, self._unseen, now = self._unseen, verdict, time.monotonic()
        stall = self._settings.stall_timeout
        if self._tracker.answers(holder):
            self._unseen, self._renewed_unseen, self._succeeded_unseen_at = None, 0, None
        elif last and last.holder == holder:
            self._renewed_unseen += max(verdict.renewed_at - last.renewed_at, 0)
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

    def _await_successor(self) -> Step:
        now = time.monotonic()
        self._vacant_since = self._vacant_since or now
        patience = min(_SUCCESSION_SECONDS, self._settings.stall_timeout) if self.expects_successor else 0
        return self._wait(SUCCESSOR) if now - self._vacant_since < patience else self._read()

    def _read(self) -> Step:
        self._show("reading")
        return Step(read_storage=True)

    def _look_again(self) -> Step:
        return Step(ask=frozenset(self._tracker.to_ask))

    def _stand_down(self, winner: str, *, sample_peers: bool = False, unseen: bool = False) -> Step:
        if self._standing:
            self.end()
        if winner != PLANNER:
            self.expects_successor, self._vacant_since = True, None
            self._tracker.to_ask.add(winner)
        return self._wait(winner, sample_peers=sample_peers, unseen=unseen)

    def _wait(self, awaited: str, *, sample_peers: bool = False, unseen: bool = False) -> Step:
        self._waiting_since = self._waiting_since or time.monotonic()
        return Step(
            wait_for=awaited, ask=frozenset(self._tracker.to_ask), sample_peers=sample_peers, unseen=unseen
        )

    def _show(self, intent: Intent | None) -> None:
        self._standing = intent is not None
        if self._seeder:
            for key in self.keys:
                self._seeder.set_intent(key, intent)
