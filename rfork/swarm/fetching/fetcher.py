"""The loop that fetches and verifies.

One thread owns the schedule and the sources. Watch threads and reading threads only send it messages.
"""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, LocalError, Reason
from rfork.payload import Integers, Manifest, Payload
from rfork.payload.verification import Verification
from rfork.protocol.messages import Event
from rfork.report.progress import Progress
from rfork.swarm.fetching.agents import Delivery, Interrupted, ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.connections import STARVED, SeedConnections
from rfork.swarm.fetching.schedule import Schedule
from rfork.swarm.finder import Finder
from rfork.swarm.offering.publication import Publication
from rfork.swarm.transports import MAX_REQUESTS
from rfork.util import threads
from rfork.util.log import logger
from rfork.util.threads import worker_count

_TICK_SECONDS = 0.05
_IDLE_SECONDS = 0.5


@dataclass(eq=False)
class _Request:
    source: SeedConnection
    transport: str
    ids: Integers
    started: float


class Fetcher:
    """Fills payloads of one manifest from many seeds. Once it is closed, nothing writes to any of them."""

    def __init__(
        self,
        manifest: Manifest,
        finder: Finder,
        survey: Survey,
        total_bytes: int,
        relay_url: str | None = None,
    ) -> None:
        self._manifest = manifest
        self._settings = finder.node.settings
        self._transports = finder.node.transports
        self._finder, self._journal = finder, finder.journal
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._schedule = Schedule(manifest.chunks, worker_count() + 1, np.random.default_rng())
        self._agents = ReaderAgents(finder.node.transports)
        self._sources = SeedConnections(
            manifest, finder, survey, self._schedule, self._agents, relay_url, self._tell
        )
        self._readers = threads.pool("read", MAX_REQUESTS)
        self._requests: set[_Request] = set()
        self._progress = Progress(f"forking {self._journal.model}", total_bytes)
        self._progressed_at = 0.0
        self._cancelled = False

    def fill(self, payload: Payload, relay: Publication | None = None) -> None:
        """Return once every missing chunk is verified, or raise ForkError. Then close the fetcher.

        The readers of `relay` are told when this replica has no supply left.
        """
        self._agents.aim_at(payload)
        self._schedule.want(np.flatnonzero(payload.missing))
        self._progressed_at = time.monotonic()
        while payload.missing.any():
            self._sources.recruit(idle=time.monotonic() - self._progressed_at > _IDLE_SECONDS)
            for name, ids in self._schedule.assign():
                self._request(self._sources.live[name], payload, ids)
            self._recall_overdue()
            hops = 0 if self._requests else self._sources.hops
            if relay:
                relay.hops = hops
            self._check_still_worthwhile(starved=hops == STARVED)
            self._read_inbox()
        self._agents.aim_at(None)

    @property
    def last_seed_error(self) -> ForkError | None:
        """The report has this one already, under the seed that caused it."""
        return self._sources.last_error

    def cancel(self) -> None:
        """Make a `fill` on another thread raise."""
        self._cancelled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._agents.close()
        self._readers.shutdown()
        for source in {*self._sources.live.values(), *(request.source for request in self._requests)}:
            source.hang_up()
        # These hold the payload, which the caller may need to free at once.
        while not self._inbox.empty():
            self._inbox.get()

    def _read_inbox(self) -> None:
        try:
            handle = self._inbox.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        handle()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _recall_overdue(self) -> None:
        now = time.monotonic()
        for request in self._requests:
            source, seconds = request.source, now - request.started
            if source.recalled or self._schedule.recalls(source.name, request.ids, seconds):
                self._agents.recall(source)

    def _check_still_worthwhile(self, starved: bool) -> None:
        if self._cancelled:
            raise ForkError(Reason.INCOMPLETE, "the fetch was cancelled")
        sources, settings = self._sources, self._settings
        idle = time.monotonic() - max(self._progressed_at, self._finder.pauses.resumed_at)
        if self._requests:
            # A trickle is progress to the socket. A stall has its own deadline, and its own reason.
            if idle > settings.wait_timeout + settings.stall_timeout:
                self._time_out([r.source for r in self._requests], f"not one chunk arrived in {idle:.0f} s")
        elif sources.exhausted:
            raise sources.last_error or ForkError(Reason.WITHDRAWN, "every seed withdrew these weights")
        elif complete := [source for source in sources.live.values() if source.complete]:
            if min(idle, time.monotonic() - sources.advanced_at) > settings.wait_timeout:
                self._time_out(complete, f"it had no place for another reader in {idle:.0f} s")
        elif idle > settings.stall_timeout or (starved and sources.live):
            raise ForkError(Reason.INCOMPLETE, "the replicas that are left do not have all chunks among them")

    def _time_out(self, culprits: list[SeedConnection], detail: str) -> None:
        error = ForkError(Reason.WAIT_TIMEOUT, detail)
        for source in culprits:
            self._sources.fail(source, error)
        raise error

    def _tell(self, source: SeedConnection, news: Event | ForkError) -> None:
        self._inbox.put(partial(self._on_news, source, news))

    def _on_news(self, source: SeedConnection, news: Event | ForkError) -> None:
        if isinstance(news, ForkError):
            self._sources.fail(source, news)
        elif not source.dropped:
            try:
                self._sources.hear(source, news)
            except ForkError as error:
                self._sources.fail(source, error)

    def _request(self, source: SeedConnection, payload: Payload, ids: Integers) -> None:
        source.requests += 1
        self._requests.add(request := _Request(source, source.transport, ids, time.monotonic()))
        future = self._readers.submit(self._read, request, payload)
        future.add_done_callback(lambda done: self._inbox.put(partial(self._on_done, request, payload, done)))

    def _read(self, request: _Request, payload: Payload) -> tuple[Delivery, Integers]:
        payload.fault_in(request.ids)
        verification = Verification(payload, request.ids)
        delivery = self._agents.read(
            request.source, request.transport, payload, request.ids, verification.on_filled
        )
        self._finder.proven.add(request.source.url)
        return delivery, verification.wrong()

    def _on_done(
        self, request: _Request, payload: Payload, future: Future[tuple[Delivery, Integers]]
    ) -> None:
        source, transport, ids, started = request.source, request.transport, request.ids, request.started
        self._requests.remove(request)
        source.requests -= 1
        if not source.requests:
            source.recalled = False
        failed, error = ids, None
        try:
            delivery, failed = future.result()
            delivery.record(self._journal, failed)
            if len(failed):
                name = self._manifest.name_of(self._manifest.chunks.storage[failed[0]])
                error = ForkError(Reason.DIGEST_MISMATCH, f"the bytes of {name} do not match their digest")
        except Interrupted:
            pass
        except LocalError:
            raise
        except ForkError as problem:
            error = self._unless_stream_can_take_over(source, transport, problem)
        self._schedule.settle(source.name, ids, failed, time.monotonic() - started)
        lengths = self._manifest.chunks.length
        self._journal.wasted(int(lengths[failed].sum()))
        if len(verified := np.setdiff1d(ids, failed) if len(failed) else ids):
            payload.accept(verified)
            self._progress.add(int(lengths[verified].sum()))
            self._progressed_at = source.useful_at = time.monotonic()
        if error:
            self._sources.fail(source, error)
        if source.dropped:
            self._sources.release(source)

    def _unless_stream_can_take_over(
        self, source: SeedConnection, transport: str, error: ForkError
    ) -> ForkError | None:
        if not self._transports.can_replace(transport) or self._finder.pauses.since(source.connected_at):
            return error
        logger.warning("rfork: reading %s over stream, since %s failed: %s", source.url, transport, error)
        source.transport = "stream"
        return None
