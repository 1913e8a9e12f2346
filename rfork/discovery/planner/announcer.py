"""The thread that keeps a planner told of this process's offers, claims and reports.

One thread sends them all, in order: a finished offer arrives before its claim goes, and no renewal
overtakes a resignation.
"""

import math
import threading
import time
from concurrent.futures import Future
from functools import partial

from rfork.discovery.planner.failover import Action, Failover
from rfork.discovery.planner.routes import Declined, Routes
from rfork.errors import ForkError
from rfork.protocol.messages import Status
from rfork.protocol.planner import Claim, KeptReport, Resignation
from rfork.report import MAX_RECENT_REPORTS
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.log import logger

_COALESCE_SECONDS = 0.03
_RENEWALS_PER_LEASE = 4
_LONGEST_RENEWAL_PAUSE = 1


class Announcer:
    """`Announcer` sends heartbeats and renews claims, on a thread that starts at first use. Only `flush` blocks."""

    def __init__(self, settings: Settings, failover: Failover) -> None:
        self._failover = failover
        self._heartbeat_interval = settings.heartbeat_interval
        self._renewal_interval = min(settings.stall_timeout / _RENEWALS_PER_LEASE, _LONGEST_RENEWAL_PAUSE)
        self._changed = threading.Condition()
        self._thread: Future[None] | None = None
        self._status: Status | None = None
        self._claims: dict[tuple[str, ...], Claim] = {}
        self._resignations: dict[tuple[str, ...], Resignation] = {}
        self._reports: dict[str, KeptReport] = {}
        """Those that no planner has taken yet."""
        self._heartbeat_due = self._renewal_due = 0.0
        self._prompt_due = math.inf
        """Of the earlier heartbeat that a planner has asked for, so that it soon knows us again after a restart."""
        self._rounds_asked = self._rounds_done = 0
        self._closed = False
        self._last_complaint = ""

    def announce(self, status: Status) -> None:
        """Send `status` now, and at every heartbeat from now on."""
        with self._changed:
            if not self._closed:
                self._status, self._heartbeat_due = status, 0
                self._wake()

    def keep(self, claim: Claim) -> None:
        """Renew a claim while it `_stands`. Its `previous` is the ruling that it won, if any."""
        with self._changed:
            if self._closed:
                return
            is_new = claim.keys not in self._claims
            self._claims[claim.keys] = claim
            self._resignations.pop(claim.keys, None)
            if is_new:
                self._wake()

    def forget(self, keys: tuple[str, ...]) -> None:
        """Stop renewing a claim that another replica won."""
        with self._changed:
            self._claims.pop(keys, None)

    def resign(self, keys: tuple[str, ...]) -> None:
        """Stop renewing a claim, and tell the planner that it is given up."""
        with self._changed:
            claim = self._claims.pop(keys, None)
            if claim and claim.candidate:
                self._resignations[keys] = Resignation(keys=keys, candidate=claim.candidate)
                self._wake()

    def report(self, kept: KeptReport) -> None:
        """Send a report now, or once a planner is back."""
        with self._changed:
            if not self._closed:
                self._reports[kept.id] = kept
                if len(self._reports) > MAX_RECENT_REPORTS:
                    del self._reports[next(iter(self._reports))]
                self._wake()

    def put_off_prompt_heartbeat(self, seconds: float) -> None:
        """Put off the heartbeat that the planner has asked for.

        A look-up has shown that the planner has not restarted, and the next will come within this time.
        """
        with self._changed:
            self._prompt_due = max(self._prompt_due, time.monotonic() + seconds)

    def repeat(self) -> None:
        """Say everything again, now."""
        with self._changed:
            self._heartbeat_due = self._renewal_due = 0
            if self._reports and not self._closed:
                self._wake()
            self._changed.notify_all()

    def close(self) -> None:
        """Withdraw the announcement, resign every claim, and let the thread end."""
        with self._changed:
            if self._thread is not None and not self._closed:
                for keys in list(self._claims):
                    self.resign(keys)
                self._wake()
            self._closed = True

    def flush(self, deadline: float) -> None:
        """Wait until all that was asked so far has been sent, or has failed."""
        with self._changed:
            asked = self._rounds_asked
            self._changed.wait_for(lambda: self._rounds_done >= asked, deadline - time.monotonic())

    def _wake(self) -> None:
        self._rounds_asked += 1
        self._changed.notify_all()
        if self._thread is None:
            self._thread = threads.start("planner-announcer", self._run)

    def _run(self) -> None:
        closed = False
        while not closed:
            with self._changed:
                while self._rounds_done == self._rounds_asked and (idle := self._idle_seconds()) > 0:
                    self._changed.wait(min(idle, threading.TIMEOUT_MAX))
                asked, closed, actions = self._rounds_asked, self._closed, self._take_actions()
            for action in actions:
                self._send(action)
            with self._changed:
                self._rounds_done = asked
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed, _COALESCE_SECONDS)

    def _idle_seconds(self) -> float:
        heartbeat = min(self._heartbeat_due, self._prompt_due) if self._status else math.inf
        renewal = self._renewal_due if self._claims else math.inf
        return min(heartbeat, renewal) - time.monotonic()

    def _take_actions(self) -> list[Action[object]]:
        now = time.monotonic()
        actions: list[Action[object]] = []
        if now >= min(self._heartbeat_due, self._prompt_due):
            self._heartbeat_due, self._prompt_due = 0, math.inf
        # A replica that was drained may go on serving, so updates have to find it.
        has_left = self._status and self._status.draining and not self._status.replica
        if self._status and (self._closed or (has_left and now >= self._heartbeat_due)):
            self._heartbeat_due = math.inf  # A drained process may be killed at any moment.
            actions.append(partial(_withdraw, self._status))
        elif self._status and now >= self._heartbeat_due:
            self._heartbeat_due = now + self._heartbeat_interval
            actions.append(partial(self._beat, self._status, now))
        if now >= self._renewal_due:
            self._renewal_due = now + self._renewal_interval
            actions += [partial(_renew, claim) for claim in self._claims.values() if self._stands(claim)]
        actions += [partial(_resign, resignation) for resignation in self._resignations.values()]
        self._resignations.clear()
        return actions + [partial(self._leave_report, kept) for kept in self._reports.values()]

    def _leave_report(self, kept: KeptReport, routes: Routes, deadline: float) -> None:
        try:
            routes.keep_report(kept, deadline)
        except Declined as error:
            logger.warning("rfork: the planner declined a load's report: %s", error.detail)
        with self._changed:
            if self._reports.get(kept.id) is kept:
                del self._reports[kept.id]

    def _stands(self, claim: Claim) -> bool:
        """Won, or given to us by the peers during an outage. Renewing any other could win it unnoticed."""
        intents = self._status.intents if self._status else {}
        return claim.previous is not None or any(intents.get(key) == "reading" for key in claim.keys)

    def _beat(self, status: Status, started: float, routes: Routes, deadline: float) -> None:
        try:
            routes.announce(status, deadline)
        finally:
            with self._changed:
                self._prompt_due = started + routes.longest_silence

    def _send(self, action: Action[object]) -> None:
        try:
            self._failover.call(action)
        except Declined as error:
            if error.detail != self._last_complaint:
                logger.warning("rfork: the planner declined an announcement: %s", error.detail)
            self._last_complaint = error.detail
        except ForkError:
            pass  # The fail-over has logged the outage, and calls `repeat` when it ends. What we held expires.


def _withdraw(status: Status, routes: Routes, deadline: float) -> None:
    routes.withdraw(status, deadline)


def _renew(claim: Claim, routes: Routes, deadline: float) -> None:
    routes.elect(claim, deadline)


def _resign(resignation: Resignation, routes: Routes, deadline: float) -> None:
    routes.resign(resignation, deadline)
