"""A replica's first rank, which takes each update through its steps: for a command, or to catch up with its group."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from rfork.errors import ForkError, Reason, printable
from rfork.protocol.groups import EXCHANGE_SECONDS, GroupState, Membership, Target
from rfork.protocol.messages import Ticket
from rfork.protocol.updates import Order, UpdateProgress, is_published
from rfork.updates.group import GroupView
from rfork.updates.source import VersionSource, as_fork_error, is_on_offer
from rfork.updates.updater import Updater
from rfork.util import threads
from rfork.util.backoff import Backoff
from rfork.util.log import format_bytes, logger

_POLL_SECONDS = 0.02
_POLL_RANKS_SECONDS = 0.25
_MOST_JOBS_KEPT = 16
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 10, 600
_SUPERSEDED = ForkError(Reason.SUPERSEDED, "another update was ordered")


class InferenceEngine(ABC):
    """An engine is what runs a replica's ranks. Its methods are called from background threads, and raise ForkError."""

    @abstractmethod
    def stage(self, order: Order) -> list[UpdateProgress]:
        """Run `Updater.stage` on every rank, between two steps."""

    @abstractmethod
    def run_trials(self, order: Order) -> None:
        """Run `Updater.run_trials` on every rank."""

    @abstractmethod
    def cancel(self, order: Order) -> None:
        """Run `Updater.cancel` on every rank."""

    @abstractmethod
    def switch(self, order: Order, *, pauses: bool) -> UpdateProgress:
        """Run `Updater.apply` on every rank. If it `pauses`, running requests end first and new ones wait."""

    def open(self, failure: ForkError | None) -> None:  # noqa: B027
        """Begin to answer requests. Given a failure, stop instead."""


@dataclass(eq=False)
class _Job:
    order: Order
    progress: UpdateProgress = field(default_factory=UpdateProgress)
    step: str = "stage"
    heard_at: float | None = None
    """When its command last spoke. None if the replica began it by itself."""


class Replica:
    """`Replica` is the state machine that takes one replica through the steps of its orders.

    Of two orders, the one with the greater ticket is the last to be applied, in whatever order they come.
    """

    def __init__(self, updater: Updater) -> None:
        """Call on the first rank of a replica that listens."""
        self.updater = updater
        content = updater.start.content if isinstance(updater.start, VersionSource) else None
        self.group = GroupView(updater.node, updater.group, content, self._membership)
        self.obstacle: str | None = None
        """Why it never will have an engine."""
        self._engine: InferenceEngine | None = None
        self._lock = threading.RLock()
        self._jobs: dict[Ticket, _Job] = {}
        self._checks: dict[Ticket, _Job] = {}
        self._current: _Job | None = None
        self._thread: Future[None] | None = None
        self._catching_up = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        self._closed = threading.Event()

    def find_target(self) -> Target | None:
        """Ask around for the version that a replica of this group has to start on, if it is not running that."""
        if isinstance(self.updater.start, ForkError) or self.obstacle:
            return None
        self.group.look_for_target()
        return self._unmet_target()

    def serve(self, engine: InferenceEngine) -> None:
        """Reach the group's target, open the engine, and follow the target from then on, all in the background."""
        self._engine = engine
        threads.start("group", self._follow_target, engine)

    def close(self) -> None:
        """Stop following the target."""
        self._closed.set()

    def take(self, order: Order) -> UpdateProgress:
        """Begin or go on with a command's order, and say how far it has come. It does not block."""
        with self._lock:
            if order.step == "check":
                return self._check(order).progress
            if (job := self._jobs.get(order.ticket)) is None:
                if (last := self.updater.state.ticket) and order.ticket < last:
                    return UpdateProgress().failed(_SUPERSEDED)
                job = self._begin(_Job(order, heard_at=time.monotonic()))
            if job.heard_at is not None:
                job.step, job.heard_at = order.step, time.monotonic()
            return job.progress

    def _membership(self, group_state: GroupState) -> Membership:
        updater, seeder = self.updater, self.updater.node.seeder
        if target := group_state.target:
            with self._lock:
                updater.note(
                    target=target.version.model,
                    ticket=max(target.ticket, updater.state.ticket or target.ticket),
                )
        return Membership(
            url=seeder.url if seeder else "http://localhost:1",
            group_state=group_state,
            applied=updater.applied,
            running=running.exact() if (running := updater.running) else None,
            previous=updater.previous,
        )

    def _unmet_target(self) -> Target | None:
        """A published version stays a target only while somebody holds it."""
        target, updater = self.group.membership.group_state.target, self.updater
        if target is None or (updater.applied and updater.applied >= target.ticket):
            return None
        if is_published(target.version.model) and not is_on_offer(
            target.version, updater.node, or_maybe=True
        ):
            logger.warning(
                "rfork: nobody holds the group's target, %s, any more", printable(target.version.model)
            )
            updater.applied = target.ticket
            return None
        return target

    def _follow_target(self, engine: InferenceEngine) -> None:
        failure = None
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                self.group.exchange()
                while failure is None and self._is_behind():
                    wait(filter(None, [self._thread]))
                    failure = self._catch_up()
        except ForkError as error:
            failure = error
        engine.open(failure)
        while not self._closed.wait(EXCHANGE_SECONDS):
            self.group.exchange()
            if self._catching_up.is_due and self._is_behind():
                self._catch_up()

    def _is_behind(self) -> bool:
        return (
            isinstance(self.updater.start, VersionSource) and not self.obstacle and bool(self._unmet_target())
        )

    def _catch_up(self) -> ForkError | None:
        with self._lock:
            if (target := self.group.target) is None or (self._thread and not self._thread.done()):
                return None
            if self.updater.applied and self.updater.applied >= target.ticket:
                return None
            job = self._begin(_Job(Order.for_target(target), step="apply"))
            thread = self._thread
        wait(filter(None, [thread]))
        if (error := job.progress.error) is None:
            self.updater.previous = target.previous
        return None if error is None or error.reason is Reason.SUPERSEDED else error

    def _begin(self, job: _Job) -> _Job:
        ticket, updater = job.order.ticket, self.updater
        self._jobs = dict([*self._jobs.items(), (ticket, job)][-_MOST_JOBS_KEPT:])
        updater.note(ticket=max(ticket, updater.state.ticket or ticket))
        self._current, self._thread = job, threads.start("order", self._run, job, self._thread)
        return job

    def _check(self, order: Order) -> _Job:
        def run(job: _Job) -> None:
            try:
                if self.obstacle:
                    raise ForkError(Reason.CANNOT_UPDATE, self.obstacle)
                while (progress := self.updater.check(order)).state == "checking":
                    self._await_engine(order, lambda: None).run_trials(order)
                job.progress = progress
            except ForkError as error:
                job.progress = UpdateProgress().failed(error)

        if (job := self._checks.get(order.ticket)) is None:
            self._checks = dict(
                [*self._checks.items(), (order.ticket, job := _Job(order))][-_MOST_JOBS_KEPT:]
            )
            threads.start("check", run, job)
        return job

    def _run(self, job: _Job, before: Future[None] | None) -> None:
        wait(filter(None, [before]))
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                result = self._carry_out(job)
        except ForkError as error:
            result = job.progress.failed(error)
        if result.error is None:
            self._catching_up.reset()
        else:
            self._catching_up.next_pause()
        record(self.updater, job.order, result)
        job.progress = result

    def _await_engine(self, order: Order, check: Callable[[], None]) -> InferenceEngine:
        deadline = time.monotonic() + order.wait_seconds
        while (engine := self._engine) is None:
            check()
            if self.obstacle or time.monotonic() > deadline:
                starting = "it is still starting, or its engine has no process of its own"
                raise ForkError(Reason.CANNOT_UPDATE, self.obstacle or starting)
            time.sleep(_POLL_SECONDS)
        return engine

    def _carry_out(self, job: _Job) -> UpdateProgress:
        order, updater = job.order, self.updater
        if self.obstacle:
            raise ForkError(Reason.CANNOT_UPDATE, self.obstacle)
        engine = self._await_engine(order, lambda: self._check_still_wanted(job))

        def is_staged() -> bool:
            hosts = engine.stage(order) if updater.spans_hosts else [updater.stage(order)]
            for error in filter(None, (host.error for host in hosts)):
                raise error
            job.progress = next((host for host in hosts if host.state != "staged"), hosts[0]).changed(
                streams=any(host.streams for host in hosts), is_current=all(host.is_current for host in hosts)
            )
            if any(host.state == "checking" for host in hosts):
                engine.run_trials(order)
            return job.progress.state == "staged"

        try:
            self._until(job, is_staged, _POLL_RANKS_SECONDS if updater.spans_hosts else _POLL_SECONDS)
            self._until(job, lambda: job.step in ("apply", "probe"))
            job.progress = job.progress.changed(state="switching")
            return engine.switch(
                order.model_copy(update={"step": job.step}), pauses=not job.progress.is_current
            )
        finally:
            updater.cancel(order)
            if updater.spans_hosts:
                engine.cancel(order)

    def _until(self, job: _Job, is_done: Callable[[], bool], pause: float = _POLL_SECONDS) -> None:
        while True:
            self._check_still_wanted(job)
            if is_done():
                return
            time.sleep(pause)

    def _check_still_wanted(self, job: _Job) -> None:
        lease = 6 * self.updater.node.settings.stall_timeout
        with self._lock:
            if job is not self._current:
                raise _SUPERSEDED.detached()
        if job.step == "cancel":
            raise ForkError(Reason.CANNOT_UPDATE, "the update was called off")
        if job.heard_at is not None and time.monotonic() - job.heard_at > lease:
            raise ForkError(Reason.CANNOT_UPDATE, f"whoever ordered the update was silent for {lease:g} s")


def record(updater: Updater, order: Order, result: UpdateProgress) -> None:
    """Log and count how an update ended."""
    state = updater.state
    updater.note(
        updates=state.updates + (result.state == "updated"),
        failed_updates=state.failed_updates + (result.state == "failed"),
        paused_seconds=state.paused_seconds + result.pause_seconds,
    )
    if error := result.error:
        logger.warning("rfork: not updated to %s: %s", printable(order.model), error)
    else:
        logger.info(
            "rfork: running %s (%s from peers, %s from storage, paused for %.2f s)",
            printable(order.model),
            format_bytes(result.peer_bytes),
            format_bytes(result.storage_bytes),
            result.pause_seconds,
        )
