"""The `planner` setting: seeds and elections through rfork-planner, or seeds through an RFork planner."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from rfork.discovery.base import Discovery, LeaseHolder
from rfork.discovery.planner.announcer import Announcer
from rfork.discovery.planner.failover import Action, Failover
from rfork.errors import ForkError, Reason
from rfork.protocol.groups import GroupState, KeptTargets
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Status
from rfork.protocol.planner import (
    MAX_REPORTS_A_PAGE,
    Claim,
    ClaimResponse,
    KeptReport,
    Page,
    ReportPage,
    ReportQuery,
    Resignation,
    keys_of,
)
from rfork.report import Report
from rfork.settings import Settings

_MAX_PAGES = 100
# Between a waiting rank's look-ups, and between its questions about another's claim.
_WAITERS_PAUSE_SECONDS = 1.45


class Planner(Discovery):
    """`Planner` is the discovery method that asks a planner for seeds, and lets it elect the storage reader."""

    is_keyed = True

    def __init__(self, settings: Settings) -> None:
        self._lease_seconds = settings.stall_timeout
        self._failover = Failover(settings, on_change=lambda: self._announcer.repeat())
        self._announcer: Announcer = Announcer(settings, self._failover)
        self._rulings: dict[tuple[str, ...], ClaimResponse] = {}
        self._epoch: str | None = None
        self._found_at: dict[str, float] = {}
        self._lost: dict[tuple[str, ...], tuple[float, LeaseHolder]] = {}
        """When another replica was last named the holder."""
        self._unsettled_since: float | None = None

    def find(self, identity: Identity) -> list[str]:
        self._found_at[identity.key] = time.monotonic()
        return self._find(lambda routes, deadline: routes.find(identity, deadline))

    def find_again(self, identities: Sequence[Identity]) -> list[str] | None:
        # Nobody is elected while the planner settles, so look-ups may take that share too.
        pause = _WAITERS_PAUSE_SECONDS / 2 if self.is_settling else _WAITERS_PAUSE_SECONDS
        if (now := time.monotonic()) - self._found_at.get(identities[0].key, -pause) < pause:
            return None
        self._found_at[identities[0].key] = now
        urls = self._find(lambda routes, deadline: routes.find_again(identities, deadline))
        if not self.is_settling:
            self._announcer.put_off_prompt_heartbeat(2 * pause)
        return urls

    def _find(self, ask: Action[list[str]]) -> list[str]:
        started = time.monotonic()
        try:
            urls, settling = self._failover.call(
                lambda routes, deadline: (ask(routes, deadline), routes.is_settling)
            )
        except ForkError:
            self._note_settling(started, self.may_be_starting)
            raise
        self._note_settling(started, settling)
        return urls

    def everyone(self) -> list[str]:
        urls: list[str] = []
        after = ""
        for _ in range(_MAX_PAGES):
            page = self._page(after)
            urls += page.seeds
            if page.after is None:
                return list(dict.fromkeys(urls))
            after = page.after
        raise ForkError(Reason.DISCOVERY_FAILED, f"the list of seeds goes on after {_MAX_PAGES} pages")

    def age(self) -> float:
        """Return the seconds since the planner started or lost its state, if it says."""
        return math.inf if (age := self._page("").age) is None else age

    @property
    def may_be_starting(self) -> bool:
        """Return whether it is down in a way that may soon end."""
        return self._failover.is_down and self._failover.may_be_starting

    def exchange_target(self, group_state: GroupState) -> KeptTargets | None:
        """Leave a group's target with the planner, and get those of its served name. It returns None if it
        keeps none.
        """
        kept = self._failover.call(lambda routes, deadline: routes.exchange_target(group_state, deadline))
        if kept and kept.epoch != self._epoch:
            self._epoch = kept.epoch
            self._announcer.repeat()  # It may have restarted, and a command must find every replica.
        return kept

    def announce(self, status: Status) -> None:
        self._announcer.announce(status)

    def keep_report(self, load_id: str, url: str | None, report: Report) -> None:
        self._announcer.report(KeptReport(id=load_id, url=url, report=report))

    def reports(self, pattern: str, page_size: int = MAX_REPORTS_A_PAGE) -> Iterator[KeptReport]:
        """Return the kept reports whose host, address, model or version matches, the last to arrive first."""
        query = ReportQuery(of=pattern, limit=min(page_size, MAX_REPORTS_A_PAGE))
        for _ in range(_MAX_PAGES):
            page = self._report_page(query)
            yield from page.reports
            if page.before is None:
                return
            query = query.model_copy(update={"before": page.before})

    def flush(self) -> None:
        deadline = time.monotonic() + self._failover.patience
        if not self._failover.is_down:
            self._announcer.flush(deadline)
        self._failover.await_leases(deadline)

    def elect(self, identity: Identity, candidate: str | None) -> LeaseHolder | None:
        keys = keys_of(identity)
        if (lost := self._lost.get(keys)) and time.monotonic() - lost[0] < _WAITERS_PAUSE_SECONDS:
            return lost[1]
        claim = Claim(
            keys=keys, candidate=candidate, lifetime=self._lease_seconds, previous=self._rulings.get(keys)
        )
        try:
            ruling = self._failover.call(lambda routes, deadline: routes.elect(claim, deadline))
        except ForkError:
            ruling = None
        if candidate is not None:
            self._follow_up(claim, ruling)
        if ruling is None:
            return None
        self._rulings[keys], now = ruling, time.monotonic()
        verdict = LeaseHolder(ruling.holder, ruling.expires_at or 0)
        if ruling.holder not in (None, candidate):
            self._lost[keys] = now, verdict
        return verdict

    def unseat(self, identity: Identity, holder: str) -> None:
        resignation = Resignation(keys=keys_of(identity), candidate=holder)
        self._lost.pop(resignation.keys, None)
        with suppress(ForkError):
            self._failover.call(lambda routes, deadline: routes.resign(resignation, deadline))

    def release(self, identity: Identity) -> None:
        keys = keys_of(identity)
        self._rulings.pop(keys, None)
        self._lost.pop(keys, None)
        self._found_at.pop(identity.key, None)
        self._announcer.resign(keys)
        self.flush()

    def close(self) -> None:
        self._announcer.close()
        self.flush()
        self._failover.close()

    def _note_settling(self, started: float, settling: bool) -> None:
        """One outage is waited for once, for `stall_timeout`, however many loads it meets."""
        self._unsettled_since = since = (self._unsettled_since or started) if settling else None
        self.is_settling = since is not None and time.monotonic() - since < self._lease_seconds

    def _follow_up(self, claim: Claim, ruling: ClaimResponse | None) -> None:
        latest = ruling or claim.previous
        won = latest is not None and latest.holder == claim.candidate
        if won or ruling is None:
            self._announcer.keep(claim.model_copy(update={"previous": latest if won else None}))
        else:
            self._announcer.forget(claim.keys)

    def _page(self, after: str) -> Page:
        return self._failover.call(lambda routes, deadline: routes.page(after, deadline))

    def _report_page(self, query: ReportQuery) -> ReportPage:
        return self._failover.call(lambda routes, deadline: routes.reports(query, deadline))
