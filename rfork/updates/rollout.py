"""Moving many replicas to one version. It needs no torch."""

import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rfork.discovery import open_discovery
from rfork.discovery.crawler import Crawler, everyone
from rfork.errors import ForkError, Reason, SettingsError
from rfork.protocol.messages import ReplicaState, Status
from rfork.protocol.updates import MAX_HINTS, UPDATE_ROUTE, Order, Progress, is_published
from rfork.settings import Settings
from rfork.threads import ask_each

publishers_here: set[str] = set()
"""The URLs of this process's own, which replicas are told of."""

_LONGEST_POLL_SECONDS = 0.5
_SILENT_TIMEOUTS = 3
_UPDATES_OFF = ForkError(Reason.CANNOT_UPDATE, "it was started without `updates`")

Watcher = Callable[[Mapping[str, Progress]], None]
"""Is shown each replica's progress, by its URL, again and again."""


@dataclass(frozen=True)
class UpdateResult:
    """How an update ended for one replica."""

    url: str
    state: Literal["updated", "current", "skipped", "failed"]
    """`current`: it ran these tensors already. `skipped`: it runs another architecture."""
    reason: str | None = None
    detail: str = ""
    total_bytes: int = 0
    peer_bytes: int = 0
    storage_bytes: int = 0
    drain_seconds: float = 0
    """For which new requests waited while those that were running ended."""
    pause_seconds: float = 0
    """For which nothing was generated."""
    streamed: bool = False
    """The version did not fit into host memory, and was read during the pause."""

    @property
    def ok(self) -> bool:
        """False if it failed."""
        return self.state != "failed"


class Rollout:
    """The replicas of a batch all stage the version before any of them pauses. A failed batch is the last."""

    def __init__(
        self, model: str, settings: Settings, label: str | None = None, watcher: Watcher | None = None
    ) -> None:
        """`label` is the `weights_version` of a stored checkpoint. Raises RforkError if there is no replica."""
        if not 0 < len(model) <= 4096 or not model.isprintable():
            raise SettingsError("MODEL must be a folder, a hub id, a URI or NAME@VERSION")
        if settings.security.token is None:
            raise SettingsError("an update needs the replicas' token: set `token_file` or RFORK_TOKEN")
        if Path(model).is_dir():
            model = str(Path(model).absolute())
        self._settings = settings
        self._watcher = watcher or (lambda _: None)
        self._crawler = Crawler(settings)
        self._progress: dict[str, Progress] = {}
        self._replicas: dict[str, ReplicaState] = {}
        self._heard_at: dict[str, float] = {}
        self._under_way: list[str] = []
        seeds = self._look_around(model)
        last = max((replica.ticket[0] for replica in self._replicas.values() if replica.ticket), default=0)
        self._order = Order(
            ticket=(last + 1, uuid.uuid4().hex),
            model=model,
            label=label,
            seeds=seeds[:MAX_HINTS],
            wait_seconds=settings.wait_timeout,
        )

    def run(self, at_a_time: int | None = None) -> list[UpdateResult]:
        """Each replica's result. If this is interrupted, those that have not begun to switch stay as they are."""
        waiting = sorted(self._replicas)
        try:
            while waiting:
                first = self._read(waiting) if self._order.pin is None else []
                room = (at_a_time or len(self._replicas)) - len(first)
                batch, waiting = first + waiting[:room], waiting[room:]
                self._update(batch)
                if waiting and (culprit := next(filter(self._has_failed, batch), None)):
                    self._fail(waiting, Reason.CANNOT_UPDATE, f"it was not tried, since {culprit} failed")
                    break
        finally:
            self._call_off()
        return [self._result(url) for url in sorted(self._progress)]

    def _look_around(self, model: str) -> list[str]:
        """Find the replicas. Gives the seeds that are worth asking for the version."""
        discovery = open_discovery(self._settings)
        try:
            survey = self._crawler.survey(everyone(discovery)).wait()
        finally:
            for method in discovery.values():
                method.close()
        statuses, failures = survey.statuses, survey.failures
        by_own_url: dict[str, str] = {}
        for url in sorted(statuses, key=lambda url: url not in self._settings.seeds):
            by_own_url.setdefault(statuses[url].url, url)  # One seed may answer at two addresses.
        self._replicas = {url: state for url in by_own_url.values() if (state := statuses[url].replica)}
        self._progress = dict.fromkeys(self._replicas, Progress())
        # Whatever is silent may be a replica, which would stay behind unnoticed.
        self._progress |= {source: Progress().failed(error) for source, error in failures.items()}
        for url in filter(statuses.__contains__, self._settings.seeds):
            if _runs_a_model(statuses[url]) and not self._is_updatable(statuses[url], by_own_url):
                self._progress[url] = Progress().failed(_UPDATES_OFF)
        if not self._progress:
            raise ForkError(
                Reason.NO_SEED, f"no replica with `updates` was found. Asked: {', '.join(discovery)}"
            ).with_remedy("Start the replicas with `updates`, and name them in `seeds` or `planner`.")
        offering = [s for s in statuses.values() if any(offer.model == model for offer in s.offers)]
        offering.sort(key=lambda status: status.replica is not None)
        return list(dict.fromkeys([*publishers_here, *(status.url for status in offering)]))

    def _is_updatable(self, status: Status, by_own_url: Mapping[str, str]) -> bool:
        return any(by_own_url.get(rank or "") in self._replicas for rank in (status.url, *status.siblings))

    def _read(self, waiting: list[str]) -> list[str]:
        """Have one replica read a stored checkpoint, so that all get the very same. Those tried leave `waiting`."""
        while waiting and not is_published(self._order.model):
            self._follow([url := waiting.pop(0)], "stage")
            if (error := self._progress[url].error) is None:
                self._pin([url])
                return [url]
            architecture = self._replicas[url].architecture
            for other in [u for u in waiting if error.reason in (Reason.VERSION_MISMATCH, Reason.SUPERSEDED)]:
                if error.reason is Reason.SUPERSEDED or self._replicas[other].architecture == architecture:
                    self._fail([other], error.reason, error.detail)
                    waiting.remove(other)
        return []

    def _update(self, batch: list[str]) -> None:
        self._follow(batch, "stage")
        staged = [url for url in batch if self._progress[url].state == "staged"]
        digests = {pin.digest for url in staged if (pin := self._progress[url].pin)} - {None}
        if any(self._progress[url].reason == Reason.SUPERSEDED for url in batch):
            self._fail(staged, Reason.SUPERSEDED, "another update was ordered")
        elif len(digests) > 1:
            self._fail(staged, Reason.CANNOT_UPDATE, "the replicas found different tensors under this name")
        elif staged:
            self._pin(staged)
            self._follow(staged, "apply")

    def _pin(self, staged: list[str]) -> None:
        holders = [url for url in staged if not self._progress[url].streams]
        seeds = list(dict.fromkeys([*self._order.seeds[: MAX_HINTS // 2], *holders]))[:MAX_HINTS]
        pin = self._order.pin or self._progress[staged[0]].pin
        self._order = self._order.model_copy(update={"pin": pin, "seeds": seeds})

    def _follow(self, urls: list[str], step: str) -> None:
        """Send the order until all have got that far. Those that have are kept from giving up on the others."""
        started = time.monotonic()
        self._heard_at |= dict.fromkeys(urls, started)
        self._under_way += [url for url in urls if url not in self._under_way]
        patience = _SILENT_TIMEOUTS * self._settings.stall_timeout
        while asked := [url for url in urls if not self._progress[url].has_ended]:
            for url, answer in self._send(asked, step).items():
                if isinstance(answer, Progress):
                    self._progress[url], self._heard_at[url] = answer, time.monotonic()
                    if answer.has_ended:
                        self._under_way.remove(url)
                elif answer.reason is not Reason.STALLED or time.monotonic() - self._heard_at[url] > patience:
                    self._progress[url] = self._progress[url].failed(answer)
            self._watcher(self._progress)
            done = ("staged", "failed") if step == "stage" else ("updated", "current", "failed")
            if all(self._progress[url].state in done for url in urls):
                return
            time.sleep(min(0.02 + (time.monotonic() - started) / 30, _LONGEST_POLL_SECONDS))

    def _send(self, urls: Collection[str], step: str) -> dict[str, Progress | ForkError]:
        order, client = self._order.model_copy(update={"step": step}), self._crawler.client
        return ask_each(
            urls,
            lambda url: client.request("POST", url, UPDATE_ROUTE, body=order).parsed(Progress),
            client.timeout,
        )

    def _call_off(self) -> None:
        """Or they would hold what they have staged until they give up on us."""
        with suppress(KeyboardInterrupt):
            self._send(
                [url for url in self._under_way if self._progress[url].reason != Reason.STALLED], "cancel"
            )

    def _fail(self, urls: Collection[str], reason: Reason, detail: str) -> None:
        self._progress |= {url: self._progress[url].failed(ForkError(reason, detail)) for url in urls}

    def _has_failed(self, url: str) -> bool:
        """A refusal by a replica of another architecture counts only at the end, if nobody took the version."""
        return self._progress[url].state == "failed" and not self._is_of_another_kind(url, so_far=True)

    def _is_of_another_kind(self, url: str, *, so_far: bool = False) -> bool:
        if self._progress[url].reason != Reason.VERSION_MISMATCH or url in self._settings.seeds:
            return False
        takers = {
            replica.architecture
            for other, replica in self._replicas.items()
            if self._progress[other].state in ("updated", "current")
        }
        return bool(takers or so_far) and self._replicas[url].architecture not in takers

    def _result(self, url: str) -> UpdateResult:
        progress = self._progress[url]
        state: Literal["updated", "current", "skipped", "failed"] = "failed"
        if progress.state == "updated" or progress.state == "current":
            state = progress.state
        elif self._is_of_another_kind(url):
            state = "skipped"
        counts = {"total_bytes", "peer_bytes", "storage_bytes", "drain_seconds", "pause_seconds"}
        fields = progress.model_dump(include={"reason", "detail", *counts})
        return UpdateResult(url, state, streamed=progress.streams, **fields)


def _runs_a_model(status: Status) -> bool:
    """Only the workers of an engine have siblings."""
    return bool(status.siblings)
