"""A replica's side of `rfork update`: the route on its first rank, and the thread that takes each order through."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from fastapi import FastAPI, HTTPException

from rfork import threads
from rfork.errors import ForkError, Reason, printable
from rfork.log import format_bytes, logger
from rfork.protocol.messages import Ticket
from rfork.protocol.updates import UPDATE_ROUTE, Order, Progress
from rfork.updates.source import as_fork_error
from rfork.updates.updater import Updater

_POLL_SECONDS = 0.02
_POLL_RANKS_SECONDS = 0.25
_MOST_JOBS_KEPT = 16
_SUPERSEDED = ForkError(Reason.SUPERSEDED, "another update was ordered")


class Engine(ABC):
    """What runs the ranks. Its methods are called from a background thread, and raise ForkError."""

    @abstractmethod
    def stage(self, order: Order) -> list[Progress]:
        """`Updater.stage` on every rank, between two steps."""

    @abstractmethod
    def cancel(self, order: Order) -> None:
        """`Updater.cancel` likewise."""

    @abstractmethod
    def switch(self, order: Order, *, pauses: bool) -> Progress:
        """`Updater.apply` on every rank. If it `pauses`, running requests end first and new ones wait."""


@dataclass(eq=False)
class _Job:
    order: Order
    progress: Progress = field(default_factory=Progress)
    step: str = "stage"
    heard_at: float = 0


class Replica:
    """Of two orders, the one with the greater ticket is the last to be applied, in whatever order they come."""

    def __init__(self) -> None:
        self.updater: Updater | None = None
        """Set once the model is loaded."""
        self.engine: Engine | None = None
        """Set once it serves."""
        self.obstacle: str | None = None
        """Why it never will have an `engine`."""
        self._lock = threading.Lock()
        self._jobs: dict[Ticket, _Job] = {}
        self._thread: Future[None] | None = None

    def add_routes(self, app: FastAPI, _: object) -> None:
        """To a seed's, which all need the token."""

        @app.post(UPDATE_ROUTE)
        async def update(order: Order) -> Progress:
            if self.updater is None or not self.updater.leads:
                raise HTTPException(404, "only the first rank of a loaded replica takes updates")
            return self._take(order, self.updater)

    def _take(self, order: Order, updater: Updater) -> Progress:
        with self._lock:
            if (job := self._jobs.get(order.ticket)) is None:
                if self._jobs and order.ticket < max(self._jobs):
                    return Progress().failed(_SUPERSEDED)
                self._jobs[order.ticket] = job = _Job(order, heard_at=time.monotonic())
                self._jobs = dict(list(self._jobs.items())[-_MOST_JOBS_KEPT:])
                updater.note(ticket=order.ticket)
                self._thread = threads.start("order", self._run, job, updater, self._thread)
            job.step, job.heard_at = order.step, time.monotonic()
            return job.progress

    def _run(self, job: _Job, updater: Updater, before: Future[None] | None) -> None:
        wait(filter(None, [before]))
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                result = self._carry_out(job, updater)
        except ForkError as error:
            result = job.progress.failed(error)
        record(updater, job.order, result)
        job.progress = result

    def _carry_out(self, job: _Job, updater: Updater) -> Progress:
        order, deadline = job.order, time.monotonic() + job.order.wait_seconds
        self._until(job, updater, lambda: bool(self.engine or self.obstacle or time.monotonic() > deadline))
        if (engine := self.engine) is None:
            starting = "it is still starting, or its engine has no process of its own"
            raise ForkError(Reason.CANNOT_UPDATE, self.obstacle or starting)

        def is_staged() -> bool:
            hosts = engine.stage(order) if updater.spans_hosts else [updater.stage(order)]
            for error in filter(None, (host.error for host in hosts)):
                raise error
            job.progress = next((host for host in hosts if host.state != "staged"), hosts[0]).changed(
                streams=any(host.streams for host in hosts), is_current=all(host.is_current for host in hosts)
            )
            return job.progress.state == "staged"

        try:
            self._until(
                job, updater, is_staged, _POLL_RANKS_SECONDS if updater.spans_hosts else _POLL_SECONDS
            )
            self._until(job, updater, lambda: job.step == "apply")
            job.progress = job.progress.changed(state="switching")
            return engine.switch(order, pauses=not job.progress.is_current)
        finally:
            updater.cancel(order)
            if updater.spans_hosts:
                engine.cancel(order)

    def _until(
        self, job: _Job, updater: Updater, is_done: Callable[[], bool], pause: float = _POLL_SECONDS
    ) -> None:
        lease = 6 * updater.node.settings.stall_timeout
        while True:
            if updater.state.ticket != job.order.ticket:
                raise _SUPERSEDED.detached()
            if job.step == "cancel":
                raise ForkError(Reason.CANNOT_UPDATE, "the update was called off")
            if is_done():
                return
            if time.monotonic() - job.heard_at > lease:
                raise ForkError(
                    Reason.CANNOT_UPDATE, f"whoever ordered the update was silent for {lease:g} s"
                )
            time.sleep(pause)


def record(updater: Updater, order: Order, result: Progress) -> None:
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
