"""Moving many replicas to one version. It needs no torch."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rfork.errors import ForkError, Reason, SettingsError, printable
from rfork.protocol.groups import GROUP_ROUTE, ExactVersion, Membership, Target
from rfork.protocol.updates import MAX_HINTS, UPDATE_ROUTE, Order, Pin, UpdateProgress, is_published
from rfork.updates.fleet import Aim, Fleet

publishers_here: set[str] = set()
"""The URLs of this process's own, which replicas are told of."""

_LONGEST_POLL_SECONDS = 0.5
_SILENT_TIMEOUTS = 3
_REFUSALS = (Reason.VERSION_MISMATCH, Reason.CANNOT_UPDATE)

Watcher = Callable[[Mapping[str, UpdateProgress]], None]
"""Is shown each replica's progress, by its URL, again and again."""


@dataclass(frozen=True)
class UpdateResult:
    """`UpdateResult` says how an update ended for one replica."""

    url: str
    state: Literal["updated", "current", "planned", "skipped", "failed"]
    """`current`: it ran these tensors already. `planned`: a dry run found nothing against it. `skipped`: the
    command was not aimed at it, or its engine takes no updates."""
    reason: str | None = None
    """The reason code, if it failed or was skipped."""
    detail: str = ""
    total_bytes: int = 0
    """The size of the version."""
    peer_bytes: int = 0
    """What the replica's first host took from peers."""
    storage_bytes: int = 0
    """What it read from storage."""
    drain_seconds: float = 0
    """How long new requests waited while those that were running ended."""
    pause_seconds: float = 0
    """How long nothing was generated."""
    streamed: bool = False
    """The version did not fit into host memory, and was read during the pause."""
    served_name: str | None = None

    @property
    def ok(self) -> bool:
        """Return False if the update failed."""
        return self.state != "failed"


def order_for(model: str, label: str | None, digest: str | None, *, weights_only: bool) -> Order:
    """Return the order for a model as the user names it. A rollout adds the ticket. It raises SettingsError."""
    if not 0 < len(model) <= 4096 or not model.isprintable():
        raise SettingsError("MODEL must be a folder, a hub id, a URI or NAME@VERSION")
    name = str(Path(model).absolute()) if Path(model).is_dir() else model
    return Order(ticket=(0, "0" * 32), model=name, label=label, digest=digest, weights_only=weights_only)


class Rollout:
    """A rollout takes the chosen replicas to one version.

    One replica switches and is probed first. The replicas of a batch all stage before any of them pauses.
    """

    def __init__(self, fleet: Fleet, order: Order, aim: Aim, watcher: Watcher | None = None) -> None:
        self._fleet = fleet
        self._aim = aim
        self._watcher = watcher or (lambda _: None)
        self._progress = {source: UpdateProgress().failed(error) for source, error in fleet.failures.items()}
        self._skipped = {url: UpdateProgress().failed(why) for url, why in fleet.skipped.items()}
        self._heard_at: dict[str, float] = {}
        self._under_way: list[str] = []
        self._is_read = is_published(order.model)
        self._has_passed_gate = False
        last = max((replica.ticket[0] for replica in fleet.replicas.values() if replica.ticket), default=0)
        offering = [
            s for s in fleet.statuses.values() if any(offer.model == order.model for offer in s.offers)
        ]
        offering.sort(key=lambda status: status.replica is not None)
        seeds = list(dict.fromkeys([*publishers_here, *(status.url for status in offering)]))[:MAX_HINTS]
        fields = {
            "ticket": (last + 1, uuid.uuid4().hex),
            "seeds": seeds,
            "wait_seconds": fleet.settings.wait_timeout,
        }
        self._order = order.model_copy(update=fields)

    def choose(self) -> list[str]:
        """Return the replicas that the command is aimed at. It raises ForkError if that is ambiguous."""
        fleet, wanted = self._fleet, self._aim.served_name
        by_name = replicas_by_name(fleet, wanted)
        if len(by_name) > 1 and not fleet.is_exact:
            by_name = self._those_that_could_take_it(by_name)
        urls = sorted(url for found in by_name.values() for url in found)
        if count := self._aim.count:  # A canary grows by repeating the command with a greater count.
            urls = sorted(
                sorted(urls, key=lambda url: fleet.replicas[url].version != self._order.model)[:count]
            )
        return urls

    def run(self, urls: list[str]) -> list[UpdateResult]:
        """Carry the update out, and return each replica's result.

        If this is interrupted, those that have not begun to switch stay as they are.
        """
        aim, fleet = self._aim, self._fleet
        try:
            if aim.dry_run:
                self._follow(urls, "check")
            elif self._update_all(urls) and aim.count is None and self._has_passed_gate:
                self._make_it_the_target(urls)
        finally:
            self._call_off()
        return [self._result(url) for url in sorted({*self._progress, *self._skipped, *fleet.replicas})]

    def _those_that_could_take_it(self, by_name: dict[str, list[str]]) -> dict[str, list[str]]:
        replicas = self._fleet.replicas
        kinds = {(name, replicas[url].architecture): url for name, urls in by_name.items() for url in urls}
        self._follow(list(kinds.values()), "check")
        verdicts = {kind: self._progress.pop(url) for kind, url in kinds.items()}
        self._under_way.clear()
        # A replica that could not tell may be one that can.
        takers = {name for (name, _), verdict in verdicts.items() if verdict.reason not in _REFUSALS}
        if len(takers) > 1 and not all(verdict.error for verdict in verdicts.values()):
            raise ambiguous(takers, f"could take {self._order.model}")
        takers = takers if len(takers) == 1 else set()
        for name, urls in by_name.items():
            found = {url: verdicts[name, replicas[url].architecture] for url in urls if name not in takers}
            (self._skipped if takers else self._progress).update(found)
        return {name: by_name[name] for name in takers}

    def _update_all(self, urls: list[str]) -> bool:
        """False if a failure stopped it before all had been tried."""
        self._progress |= dict.fromkeys(urls, UpdateProgress())
        waiting, at_a_time = list(urls), self._aim.at_a_time
        while waiting:
            first = [] if self._is_read else self._read(waiting)
            room = (at_a_time or len(urls)) - len(first)
            batch, waiting = first + waiting[:room], waiting[room:]
            if not self._update(batch) or (at_a_time and any(map(self._has_failed, batch))):
                culprit = next(filter(self._has_failed, batch))
                self._fail(waiting, Reason.CANNOT_UPDATE, f"it was not tried, since {culprit} failed")
                return False
        return True

    def _read(self, waiting: list[str]) -> list[str]:
        """Have one replica read a stored checkpoint, so that all get the very same. Those tried leave `waiting`."""
        replicas = self._fleet.replicas
        while waiting:
            self._follow([url := waiting.pop(0)], "stage")
            if (error := self._progress[url].error) is None:
                self._pin([url])
                return [url]
            for other in list(waiting):
                is_alike = replicas[other].architecture == replicas[url].architecture
                if error.reason is Reason.SUPERSEDED or (
                    error.reason is Reason.VERSION_MISMATCH and is_alike
                ):
                    self._fail([other], error.reason, error.detail)
                elif self._aim.at_a_time:
                    self._fail([other], Reason.CANNOT_UPDATE, f"it was not tried, since {url} failed")
                else:
                    continue
                waiting.remove(other)
        return []

    def _update(self, batch: list[str]) -> bool:
        """False if the first replica to switch failed."""
        self._follow(batch, "stage")
        staged = [url for url in batch if self._progress[url].state == "staged"]
        digests = {pin.digest for url in staged if (pin := self._progress[url].pin)} - {None}
        if any(self._progress[url].reason == Reason.SUPERSEDED for url in batch):
            self._fail(staged, Reason.SUPERSEDED, "another update was ordered")
            return False
        if len(digests) > 1:
            self._fail(staged, Reason.CANNOT_UPDATE, "the replicas found different tensors under this name")
            return False
        if not staged:
            return True
        self._pin(staged)
        if not self._has_passed_gate:
            first = min(staged, key=lambda url: self._progress[url].is_current)
            staged.remove(first)
            self._follow([first], "probe", staged)
            if self._has_failed(first):
                self._fail(staged, Reason.CANNOT_UPDATE, f"it was not tried, since {first} failed")
                return False
            self._has_passed_gate = True
        self._follow(staged, "apply")
        return True

    def _make_it_the_target(self, urls: list[str]) -> None:
        """Unless the user named only a part of the group. Then update whoever has turned up meanwhile."""
        fleet, pin = self._fleet, self._order.pin
        done = [url for url in urls if not self._has_failed(url)]
        others, is_complete = fleet.others_like(done)
        others -= {fleet.statuses[url].url for url in urls}
        if pin is None or (fleet.is_exact and (others or not is_complete)) or not self._is_whole_group(urls):
            return
        told = fleet.ask(done, "GET", GROUP_ROUTE, Membership).values()
        before = [m.previous for m in told if isinstance(m, Membership) and m.previous]
        commonest = Counter((each.model, each.digest) for each in before).most_common(1)
        target = Target(
            ticket=self._order.ticket,
            version=ExactVersion(
                model=self._order.model, identity=pin.identity, names=pin.names, digest=pin.digest
            ),
            previous=next((each for each in before if (each.model, each.digest) == commonest[0][0]), None),
        )
        answers = fleet.ask(done, "PUT", GROUP_ROUTE, Membership, target)
        if not any(isinstance(answer, Membership) for answer in answers.values()):
            self._fail(done, Reason.UNREACHABLE, "it was updated, but could not be told the group's target")
        elif others:
            fleet.look_around(others)
            latecomers = sorted(url for url in fleet.replicas if fleet.statuses[url].url in others)
            if self._update_all(latecomers):
                fleet.ask(latecomers, "PUT", GROUP_ROUTE, Membership, target)

    def _is_whole_group(self, urls: list[str]) -> bool:
        replicas = self._fleet.replicas
        names = {replicas[url].served_name for url in urls}
        return all(url in urls for url, replica in replicas.items() if replica.served_name in names)

    def _pin(self, staged: list[str]) -> None:
        holders = [url for url in staged if not self._progress[url].streams]
        seeds = list(dict.fromkeys([*self._order.seeds[: MAX_HINTS // 2], *holders]))[:MAX_HINTS]
        pin: Pin | None = (
            self._order.pin if self._is_read and self._order.pin else self._progress[staged[0]].pin
        )
        self._order, self._is_read = self._order.model_copy(update={"pin": pin, "seeds": seeds}), True

    def _follow(self, urls: list[str], step: str, staged: Collection[str] = ()) -> None:
        """Send the order until all have got that far. Those that have, and the `staged`, are kept from giving up."""
        started = reminded_at = time.monotonic()
        self._progress = dict.fromkeys(urls, UpdateProgress()) | self._progress
        self._heard_at |= dict.fromkeys(urls, started)
        self._under_way += [url for url in urls if url not in self._under_way]
        stall = self._fleet.settings.stall_timeout
        while asked := [url for url in urls if not self._progress[url].has_ended]:
            if time.monotonic() - reminded_at > _LONGEST_POLL_SECONDS:
                reminded_at = time.monotonic()
                self._send(staged, "stage")
            for url, answer in self._send(asked, step).items():
                if isinstance(answer, UpdateProgress):
                    self._progress[url], self._heard_at[url] = answer, time.monotonic()
                    if answer.has_ended:
                        self._under_way.remove(url)
                elif (
                    answer.reason is not Reason.STALLED
                    or time.monotonic() - self._heard_at[url] > _SILENT_TIMEOUTS * stall
                ):
                    self._progress[url] = self._progress[url].failed(answer)
            self._watcher(self._progress)
            if all(
                p.has_ended or p.state == "staged" == f"{step}d"
                for p in map(self._progress.__getitem__, urls)
            ):
                return
            time.sleep(min(0.02 + (time.monotonic() - started) / 30, _LONGEST_POLL_SECONDS))

    def _send(self, urls: Collection[str], step: str) -> dict[str, UpdateProgress | ForkError]:
        return self._fleet.ask(
            urls, "POST", UPDATE_ROUTE, UpdateProgress, self._order.model_copy(update={"step": step})
        )

    def _call_off(self) -> None:
        """Or they would hold what they have staged until they give up on us."""
        with suppress(KeyboardInterrupt):
            if not self._aim.dry_run:
                self._send(
                    [url for url in self._under_way if self._progress[url].reason != Reason.STALLED], "cancel"
                )

    def _fail(self, urls: Collection[str], reason: Reason, detail: str) -> None:
        self._progress |= {url: self._progress[url].failed(ForkError(reason, detail)) for url in urls}

    def _has_failed(self, url: str) -> bool:
        return self._progress[url].state == "failed"

    def _result(self, url: str) -> UpdateResult:
        progress = self._progress.get(url) or self._skipped.get(url, UpdateProgress())
        state: Literal["updated", "current", "planned", "skipped", "failed"] = "failed"
        if url not in self._progress:
            state = "skipped"
        elif progress.state == "updated" or progress.state == "current" or progress.state == "planned":
            state = progress.state
        counts = {"total_bytes", "peer_bytes", "storage_bytes", "drain_seconds", "pause_seconds"}
        fields = progress.model_dump(include={"reason", "detail", *counts})
        served_name = replica.served_name if (replica := self._fleet.replicas.get(url)) else None
        return UpdateResult(url, state, streamed=progress.streams, served_name=served_name, **fields)


def replicas_by_name(fleet: Fleet, wanted: str | None) -> dict[str, list[str]]:
    """Return the replicas under each served name, or under the `wanted` one. It raises ForkError if nobody
    serves that.
    """
    by_name = defaultdict(list)
    for url, replica in sorted(fleet.replicas.items()):
        by_name[replica.served_name or ""].append(url)
    if wanted is None or not by_name:
        return by_name
    if wanted not in by_name:
        detail = f"no replica with `updates` serves `{printable(wanted)}`. They serve {_listed(by_name)}"
        raise ForkError(Reason.NO_SEED, detail)
    return {wanted: by_name[wanted]}


def ambiguous(names: Collection[str], what: str) -> ForkError:
    """Return the refusal of a command that several served models could be meant by."""
    detail = f"nothing was changed, as several served models {what}: {_listed(names)}. Choose one with --served-name"
    return ForkError(Reason.CANNOT_UPDATE, detail)


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"`{printable(name, 200)}`" for name in sorted(names))
