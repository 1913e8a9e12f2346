"""One rank's versions: the one that it runs, the one that it holds, the one being staged, and the step between."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rfork import threads
from rfork.errors import ForkError, Reason, RforkError, printable
from rfork.loading.checkpoint_stream import stream_tensors
from rfork.log import logger
from rfork.protocol.identity import digest_of
from rfork.protocol.messages import ReplicaState
from rfork.protocol.updates import MAX_HINTS, Order, Progress, is_published
from rfork.ranks import Ranks
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import Outline, check_configuration, check_tensors, outline_of, settings_in
from rfork.updates.source import Source, Tally, as_fork_error
from rfork.updates.staging import NoRoom, stage
from rfork.updates.version import Loan, NamedTensors, Version, digest_of_tensors
from rfork.weights.manifest import TensorManifest

UNKNOWN = "unknown"


class Model(ABC):
    """What an update needs of an engine's model, on one rank."""

    ties_head = False
    """Whether its head and its embedding are one tensor."""

    @abstractmethod
    def load(self, tensors: NamedTensors) -> None:
        """Replace every weight."""

    def restore(self, tensors: NamedTensors) -> None:
        """After `load` has failed, given the version before."""
        self.load(tensors)

    def complete(self, config: Any) -> Any:
        """A config.json with the defaults and the spelling that the engine gives it."""
        return config


class Broken(ForkError):
    """The model holds parts of two versions. The engine must never run it again."""


@dataclass(eq=False)
class _Job:
    order: Order
    tally: Tally = field(default_factory=Tally)
    progress: Progress = field(default_factory=Progress)
    source: Source | None = None
    version: Version | None = None


class _Handover(NamedTuple):
    """What the rank that stages for a host tells the others."""

    progress: Progress
    seeds: list[str]
    new: Loan | None
    old: Loan | None


class Updater:
    """The first rank of each host stages and holds versions, and lends them to the others there."""

    def __init__(self, node: SwarmNode, ranks: Ranks, model: Model, start: Source | ForkError) -> None:
        """Call on all ranks. `start` is the model's checkpoint, or why this replica cannot be updated."""
        self.node = node
        self.leads = ranks.leads
        hosts = ranks.gather("hosts", _shared_memory_domain())
        self.spans_hosts = len(set(hosts)) > 1
        self.state = ReplicaState(version=UNKNOWN, architecture=digest_of(None))
        self._holder = hosts.index(hosts[ranks.rank])
        self._ranks = ranks
        self._model = model
        self._start = start
        self._lock = threading.RLock()
        self._outline: Outline | None = None
        self._running: Source | None = None
        self._held: tuple[Source, Version] | None = None
        self._holding = Tally()
        self._job: _Job | None = None
        self._background: Future[None] | None = None
        if isinstance(start, Source):
            self.note(architecture=digest_of(settings_in(start.pin.configuration, model.complete)))
            self._run(start)
        if node.seeder and ranks.leads:
            node.seeder.replica = lambda: self.state

    def note(self, **fields: object) -> None:
        """Change what the replica's status shows."""
        with self._lock:
            self.state = self.state.model_copy(update=fields)

    def hold(self) -> None:
        """In the background, bring the running version into host memory: to seed it, and as the next one's base."""
        if self._stages and (source := self._running):
            self._holding.cancelled, self._holding = True, (tally := Tally())
            self._queue(lambda: self._hold(source, tally))

    def replaced(self, source: Source | None) -> None:
        """The engine has changed the weights by itself: to this checkpoint, or to what nobody can name."""
        self._run(source)
        self.hold()

    def stage(self, order: Order) -> Progress:
        """Begin to stage, unless that has begun, and say how far it is. It calls any other update off."""
        if not self._stages:
            return Progress(state="staged", is_current=True)
        with self._lock:
            if (job := self._job) is None or job.order.ticket != order.ticket:
                self._discard()
                self._job = job = _Job(order)
                self._queue(lambda: self._stage(job))
            return job.tally.added_to(job.progress)

    def wait(self) -> None:
        """Until all that was begun in the background has ended. Each step there has its deadline."""
        wait(filter(None, [self._background]))

    def cancel(self, order: Order) -> None:
        """Free what was staged for this order, if it was not applied."""
        with self._lock:
            if self._job and self._job.order.ticket == order.ticket:
                self._discard()

    def apply(self, order: Order, *, paused: bool) -> Progress:
        """Call on all ranks, with no request in flight if `paused`. All change, or none does. Raises only Broken."""
        with self._lock:
            job = self._job if self._job and self._job.order.ticket == order.ticket else None
            self._job = None if job else self._job
            own = self._handover(job) if self._stages else None
        handovers = self._ranks.gather("staged", own)
        tally, progress = job.tally if job else Tally(), Progress()
        try:
            handover = _agreed(handovers, self._holder)
            progress = handover.progress
            is_current = all(each.progress.is_current for each in handovers if each)
            if not (paused or is_current):
                raise ForkError(Reason.CANNOT_UPDATE, "the engine changed the weights meanwhile")
            pinned = order.model_copy(update={"pin": progress.pin, "seeds": handover.seeds})
            source = self._switch(
                job.source if job else None, pinned, None if is_current else handover, tally
            )
        except ForkError as error:
            if job:
                self._queue(lambda: self._retire(job.version))
            if isinstance(error, Broken):
                raise
            return tally.added_to(progress).failed(error)
        with self._lock:
            self._run(source)
            self._keep(source, job.version if job else None)
        return tally.added_to(progress).changed(state="current" if is_current else "updated", pin=None)

    @property
    def _stages(self) -> bool:
        return self._holder == self._ranks.rank

    def _run(self, source: Source | None) -> None:
        with self._lock:
            self._running = source
            self.note(version=source.name[:4096] if source else UNKNOWN, digest=source and source.pin.digest)

    def _running_version(self) -> Version | None:
        return self._held[1] if self._held and self._held[0] is self._running else None

    def _keep(self, source: Source, version: Version | None) -> None:
        retired = [self._held[1]] if self._held else []
        self._held = (source, version) if version else None
        if version:
            self.note(digest=version.digest)
        if retired:
            self._queue(lambda: self._retire(retired.pop()))

    def _retire(self, version: Version | None) -> None:
        if version and not (self._held and self._held[1] is version):
            version.discard(self.node.settings.stall_timeout)

    def _discard(self) -> None:
        if job := self._job:
            self._job, job.tally.cancelled = None, True
            self._queue(lambda: self._retire(job.version))

    def _queue(self, work: Callable[[], None]) -> None:
        """One thing at a time, so that the memory of one version is free before the next is taken."""

        def run(before: list[Future[None]]) -> None:
            wait(before)
            work()

        with self._lock:
            self._background = threads.start("update", run, list(filter(None, [self._background])))

    def _hold(self, source: Source, tally: Tally) -> None:
        def learn(manifest: TensorManifest) -> None:
            if source is self._start:
                self._outline = outline_of(manifest)

        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                version: Version | RforkError = self._staged_or_why_not(source, tally, learn)
        except ForkError as error:
            version = error.detached()
        with self._lock:
            if isinstance(version, Version) and source is self._running:
                return self._keep(source, version)
        if isinstance(version, Version):
            self._retire(version)
        elif not tally.cancelled:
            logger.warning(
                "rfork: %s is not held in host memory, so the next update moves all of its tensors: %s",
                printable(source.name),
                printable(str(version)),
            )

    def _staged_or_why_not(
        self, source: Source, tally: Tally, check: Callable[[TensorManifest], None]
    ) -> Version | NoRoom:
        base = self._held[1] if self._held else None
        if base and _is_that(base, source):
            return base
        try:
            return stage(source, base, self.node, tally, check)
        except NoRoom as no_room:
            return NoRoom(str(no_room), no_room.manifest)  # Without its frames, which hold memory.

    def _stage(self, job: _Job) -> None:
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                job.progress = self._stage_or_raise(job)
        except ForkError as error:
            job.progress = job.progress.failed(error)

    def _stage_or_raise(self, job: _Job) -> Progress:
        if isinstance(start := self._start, ForkError):
            raise ForkError(Reason.CANNOT_UPDATE, start.detail)
        self._outline = outline = self._outline or self._read_outline(start)
        job.source = source = self._find(job, start)
        job.progress = Progress(state="staging")
        check_configuration(start.pin.configuration, source.pin.configuration, self._model.complete)
        found = self._staged_or_why_not(
            source,
            job.tally,
            lambda manifest: check_tensors(outline, manifest, ties_head=self._model.ties_head),
        )
        manifest = found.manifest
        job.tally.total_bytes = manifest.nbytes
        if not manifest.digests_follow:
            exact = {"identity": manifest.identity, "digest": digest_of_tensors(manifest)}
            source.pin = source.pin.model_copy(update=exact)
        if isinstance(found, NoRoom):
            logger.warning("rfork: %s will stream during the pause: %s", printable(source.name), found)
            return Progress(state="staged", pin=source.pin, streams=True, detail=str(found))
        job.version, job.tally.ready_bytes = found, manifest.nbytes
        return Progress(state="staged", pin=source.pin, is_current=self._is_current(found))

    def _read_outline(self, start: Source) -> Outline:
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                return outline_of(start.reading(self.node, Tally()).manifest)
        except ForkError as error:
            detail = (
                f"the tensors of {start.name}, which a version must match, cannot be listed: {error.detail}"
            )
            raise ForkError(Reason.CANNOT_UPDATE, detail) from None

    def _find(self, job: _Job, start: Source) -> Source:
        order = job.order
        if order.pin is None and is_published(order.model):
            return Source.published(order, self.node, job.tally, lambda: self._held and self._held[0].pin)
        source = Source.ordered(order, self.node.settings)
        if order.label is None and source.content and start.pin.names.proves_equal(source.pin.names):
            # Back on its first weights, the replica offers them under its own label again.
            source.pin = source.pin.model_copy(update={"identity": start.pin.identity})
        return source

    def _is_current(self, version: Version | None) -> bool:
        running = self._running_version()
        return bool(version and running and version.digest == running.digest)

    def _handover(self, job: _Job | None) -> _Handover:
        if job is None or job.source is None or job.progress.state != "staged":
            gone = ForkError(Reason.SUPERSEDED, "the version is no longer staged")
            return _Handover(
                job.progress if job and job.progress.error else Progress().failed(gone), [], None, None
            )
        progress, old = (
            job.progress.changed(is_current=self._is_current(job.version)),
            self._running_version(),
        )
        seeds = list(job.source.seeds)[:MAX_HINTS]
        return _Handover(progress, seeds, *(each.lend() if each else None for each in (job.version, old)))

    def _switch(
        self, source: Source | None, order: Order, handover: _Handover | None, tally: Tally
    ) -> Source:
        """Without a `handover` the model has these tensors already. Raises ForkError on every rank, or on none."""
        with ExitStack() as streams:
            sources, feeds = list[Source](), list[NamedTensors]()

            def prepare() -> None:
                sources.append(source or Source.ordered(order, self.node.settings))
                if handover:
                    feeds.append(self._feed(handover.new, sources[0], tally, streams))

            if failure := self._together("mapping the version", Reason.CANNOT_UPDATE, prepare):
                raise failure
            if handover is None:
                return sources[0]
            taken = list[str]()
            failure = self._together(
                "applying", Reason.APPLY_FAILED, lambda: self._model.load(_noting(feeds.pop(), taken))
            )
        if failure is None:
            return sources[0]
        logger.error("rfork: applying %s failed: %s", printable(order.model), printable(failure.detail))
        if not any(self._ranks.gather("begun", bool(taken))):
            raise ForkError(Reason.CANNOT_UPDATE, f"{failure.detail}; nothing was changed")
        if worse := self._together("restoring", Reason.APPLY_FAILED, lambda: self._restore(handover.old)):
            self._run(None)
            detail = f"{failure.detail}; the replica stops, as the old version is lost too: {worse.detail}"
            raise Broken(Reason.APPLY_FAILED, detail)
        reason = failure.reason if failure.reason is Reason.VERSION_MISMATCH else Reason.APPLY_FAILED
        raise ForkError(reason, f"{failure.detail}; the old version was restored")

    def _restore(self, loan: Loan | None) -> None:
        if self._running is None:
            raise ForkError(Reason.APPLY_FAILED, "it came from no checkpoint")
        with ExitStack() as streams:
            self._model.restore(self._feed(loan, self._running, Tally(), streams))

    def _feed(self, loan: Loan | None, source: Source, tally: Tally, streams: ExitStack) -> NamedTensors:
        if loan:
            return loan.tensors()
        reading = source.reading(self.node, tally)
        found = reading.manifest
        if not found.digests_follow and source.pin.digest not in (None, digest_of_tensors(found)):
            raise ForkError(Reason.DIGEST_MISMATCH, f"a seed has other tensors under the name {source.name}")
        return streams.enter_context(closing(stream_tensors(reading, linger_seconds=0)))

    def _together(self, what: str, reason: Reason, step: Callable[[], None]) -> ForkError | None:
        own = None
        try:
            with as_fork_error(reason):
                step()
        except ForkError as error:
            own = error.reason, error.detail
        failures = [(rank, told) for rank, told in enumerate(self._ranks.gather(what, own)) if told]
        for rank, (found, detail) in failures[:1]:
            return ForkError(found, f"rank {rank}: {detail}" if rank else detail)
        return None


def _noting(tensors: NamedTensors, taken: list[str]) -> NamedTensors:
    for name, tensor in tensors:
        taken.append(name)
        yield name, tensor


def _agreed(handovers: list[_Handover | None], holder: int) -> _Handover:
    """That of this rank's host. Raises ForkError unless every host has staged the same."""
    told = [handover for handover in handovers if handover]
    for error in filter(None, (handover.progress.error for handover in told)):
        raise error
    if len({pin.digest for handover in told if (pin := handover.progress.pin)} - {None}) > 1:
        raise ForkError(Reason.STORAGE_CHANGED, "the replica's hosts found different tensors under this name")
    return handovers[holder] or told[0]


def _is_that(version: Version, source: Source) -> bool:
    """Whether the version is the source's, and on offer under the source's name."""
    ours, theirs = version.manifest.identity, source.pin.identity
    if source.content is None:
        return ours == theirs and version.digest == source.pin.digest
    is_labelled_alike = not theirs.named(ours.content).differences(ours)
    return (
        is_labelled_alike and version.names is not None and source.pin.names.proves_equal(version.names.names)
    )


def _shared_memory_domain() -> tuple[str, str, int]:
    """Processes for which this is equal can open each other's descriptors."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, str(Path("/proc/self/ns/pid").readlink()), os.getuid()
