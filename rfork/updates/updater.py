"""One rank's part in updates: staging a version while the replica serves, and switching to it."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import torch

from rfork.errors import ForkError, Reason, RforkError, printable
from rfork.loading.checkpoint_stream import stream_tensors
from rfork.protocol.groups import ExactVersion, Group, Target
from rfork.protocol.identity import digest_of
from rfork.protocol.messages import ReplicaState, Ticket
from rfork.protocol.updates import MAX_HINTS, Order, Progress
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import outline_of, settings_in
from rfork.updates.fit import Fit, NeedsTrial
from rfork.updates.model import Broken, Model
from rfork.updates.shelf import Shelf
from rfork.updates.source import Source, Tally, as_fork_error, on_all_ranks
from rfork.updates.staging import Check, NoRoom, stage
from rfork.updates.values import check_finite, checked_finite
from rfork.updates.version import Loan, NamedTensors, Version, digest_of_tensors
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.weights.manifest import TensorManifest

UNKNOWN = "unknown"
_KEEP_A_WAY_BACK = (
    "Give the replica the host memory for a version, and leave `retain` on. Or restart it on the new version."
)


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
    has_files: bool
    new: Loan | None
    old: Loan | None


class _Switch(NamedTuple):
    """A switch that has been made, and may yet be undone."""

    order: Order
    source: Source
    version: Version | None
    way_back: Loan | None
    result: Progress


class Updater:
    """The first rank of each host stages and holds versions, and lends them to the others there."""

    def __init__(
        self, node: SwarmNode, ranks: Ranks, model: Model, start: Source | ForkError, served_name: str
    ) -> None:
        """Call on all ranks. `start` is the model's checkpoint, or why this replica cannot be updated."""
        self.node = node
        self.start = start
        self.leads = ranks.leads
        hosts = ranks.gather("hosts", _shared_memory_domain())
        self.spans_hosts = len(set(hosts)) > 1
        self.state = ReplicaState(
            version=UNKNOWN, served_name=served_name[:4096], architecture=digest_of(None)
        )
        self.applied: Ticket | None = None
        """Of the last update that was taken."""
        self.previous: ExactVersion | None = None
        """What ran before the present tensors."""
        self.running: Source | None = None
        self._holder = hosts.index(hosts[ranks.rank])
        self._ranks = ranks
        self._model = model
        self._lock = threading.RLock()
        self._shelf = Shelf(node.settings.stall_timeout)
        self._is_blank = False
        self._last_update: Source | None = None
        self._holding = Tally()
        self._job: _Job | None = None
        self._tentative: _Switch | None = None
        if isinstance(start, Source):
            self.fit = Fit(node, ranks, model, start)
            self.note(architecture=digest_of(settings_in(start.pin.configuration, model.complete)))
            self._run(start)
        if node.seeder and ranks.leads:
            node.seeder.show_replica(lambda: self.state)

    @property
    def group(self) -> Group:
        """The group that this replica belongs to."""
        start, state = self.start, self.state
        return Group(
            served_name=state.served_name or "",
            architecture=state.architecture,
            model=start.name[:4096] if isinstance(start, Source) else UNKNOWN,
            label=self.node.settings.weights_version,
        )

    def note(self, **fields: object) -> None:
        """Change what the replica's status shows."""
        with self._lock:
            self.state = self.state.model_copy(update=fields)

    def hold(self) -> None:
        """In the background, bring the running version into host memory: to seed it, and as the next one's base."""
        if self._stages and (source := self.running):
            self._holding.cancelled, self._holding = True, (tally := Tally())
            self._shelf.queue(lambda: self._hold(source, tally))

    def replaced(self, source: Source | None) -> None:
        """The engine has changed the weights by itself: to this checkpoint, or to what nobody can name."""
        self._last_update = None
        self._run(source)
        self.hold()

    def blanked(self) -> None:
        """The weights are of no worth now, so an update needs no way back to them."""
        self._run(None)
        self._is_blank = True

    @property
    def was_updated(self) -> bool:
        """Whether the weights are, or were until they were blanked, those of an update."""
        return self._last_update is not None

    def reload(self) -> None:
        """Call on all ranks, if it `was_updated`. Loads that version again. Raises ForkError."""
        source = self._last_update
        version = self._shelf.version_of(source)
        loan = self._ranks.gather("lent", version.lend() if version else None)[self._holder]
        if failure := on_all_ranks(
            self._ranks, "reloading", Reason.APPLY_FAILED, lambda: self._restore(source, loan)
        ):
            self.blanked()
            raise failure
        self._run(source)

    def run_trials(self) -> None:
        """Call on all ranks, on the engine's thread. Raises ForkError if they cannot begin."""
        if isinstance(self.start, ForkError):
            raise ForkError(Reason.CANNOT_UPDATE, self.start.detail)
        source = self.running or self.start

        def real_tensors(names: set[str]) -> dict[str, torch.Tensor]:
            if version := self._shelf.version_of(source):
                return {v.name: version.tensor(v).clone() for v in version.manifest.views if v.name in names}
            return self.fit.read_tensors(source, names)

        self.fit.run_trials(real_tensors)
        with self._lock:
            if (job := self._job) and job.progress.state == "checking":
                job.progress = Progress()
                self._shelf.queue(lambda: self._stage(job))

    def check(self, order: Order) -> Progress:
        """Whether the version would be taken. No tensor moves, and no other update is disturbed."""
        job = _Job(order)
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                source = self._find(job)
                held = self._shelf.find(source)
                manifest = held.manifest if held else source.reading(self.node, job.tally).manifest
                try:
                    self.fit.check_tensors(manifest)
                except NeedsTrial:
                    return Progress(state="checking")
                digest = None if manifest.digests_follow else digest_of_tensors(manifest)
                if digest is not None and digest == self.state.digest:
                    return Progress(state="current", total_bytes=manifest.nbytes)
                self._check_way_back()
                return Progress(state="planned", total_bytes=manifest.nbytes)
        except ForkError as error:
            return Progress().failed(error)

    def stage(self, order: Order) -> Progress:
        """Begin to stage, unless that has begun, and say how far it is. It calls any other update off."""
        if not self._stages:
            return Progress(state="staged", is_current=True)
        with self._lock:
            if (job := self._job) is None or job.order.ticket != order.ticket:
                self._discard()
                self._job = job = _Job(order)
                self._shelf.queue(lambda: self._stage(job))
            return job.tally.added_to(job.progress)

    def stage_and_wait(self, order: Order) -> None:
        """Call on all ranks, on the engine's thread. `apply` then has the version, or why there is none."""
        while True:
            self.stage(order)
            self.wait()
            if not any(self._ranks.gather("checking", self.stage(order).state == "checking")):
                return
            self.run_trials()

    def wait(self) -> None:
        """Until all that was begun in the background has ended. Each step there has its deadline."""
        self._shelf.wait()

    def cancel(self, order: Order) -> None:
        """Free what was staged for this order, if it was not applied."""
        with self._lock:
            if self._job and self._job.order.ticket == order.ticket:
                self._discard()

    def begin_on(self, target: Target, fill: Callable[[NamedTensors], None]) -> Tally:
        """Call on all ranks. Gives `fill` the target's tensors, for a model that has none yet. Raises ForkError."""
        self.blanked()
        self.stage_and_wait(order := Order.for_target(target, is_first_load=True))
        job, handover, source = self._take_staged(order)
        with ExitStack() as streams:
            failure = on_all_ranks(
                self._ranks,
                "loading",
                Reason.APPLY_FAILED,
                lambda: fill(self._feed(handover.new, source, job.tally, streams)),
            )
        if failure:
            raise failure
        self._settle(_Switch(order, source, job.version, None, Progress(state="updated")))
        self.previous = target.previous
        return job.tally

    def apply(self, order: Order, *, paused: bool, tentative: bool = False) -> Progress:
        """Call on all ranks, with no request in flight if `paused`. All change, or none does. Raises only Broken.

        A switch that is `tentative` stays in the state `switching` until `conclude`.
        """
        job, progress = _Job(order), Progress()
        try:
            job, handover, source = self._take_staged(order)
            progress = handover.progress.changed(pin=None)
            if not (paused or progress.is_current):
                raise ForkError(Reason.CANNOT_UPDATE, "the engine changed the weights meanwhile")
            if not progress.is_current:
                self._switch(source, handover, job.tally)
        except ForkError as error:
            self._shelf.retire(job.version)
            if isinstance(error, Broken):
                raise
            return job.tally.added_to(progress).failed(error)
        result = job.tally.added_to(progress).changed(state="current" if progress.is_current else "updated")
        switch = _Switch(order, source, job.version, handover.old, result)
        if tentative and not progress.is_current:
            self._tentative = switch
            return result.changed(state="switching")
        self._settle(switch)
        return result

    def conclude(self, objection: ForkError | None) -> Progress:
        """Call on all ranks. Keeps a tentative switch, or undoes it for the reason given. Raises only Broken."""
        switch, self._tentative = self._tentative, None
        if switch is None:
            return Progress().failed(ForkError(Reason.CANNOT_UPDATE, "no switch was under way"))
        if objection is None:
            self._settle(switch)
            return switch.result
        self._shelf.retire(switch.version)
        return switch.result.failed(self._undo(objection, switch.way_back))

    @property
    def _stages(self) -> bool:
        return self._holder == self._ranks.rank

    def _run(self, source: Source | None) -> None:
        with self._lock:
            self.running, self._is_blank = source, False
            self.note(version=source.name[:4096] if source else UNKNOWN, digest=source and source.pin.digest)

    def _settle(self, switch: _Switch) -> None:
        with self._lock:
            if is_a_change := switch.result.state == "updated":
                self.previous = self.running.exact() if self.running else None
            self.applied, self._last_update = switch.order.ticket, switch.source
            self._run(switch.source)
            self._shelf.keep(switch.source, switch.version, is_a_change=is_a_change)

    def _discard(self) -> None:
        if job := self._job:
            self._job, job.tally.cancelled = None, True
            self._shelf.queue(lambda: self._shelf.discard(job.version))

    def _hold(self, source: Source, tally: Tally) -> None:
        def learn(manifest: TensorManifest) -> None:
            if source is self.start:
                self.fit.outline = outline_of(manifest)

        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                if isinstance(self.start, Source):  # Now, before the folder can be overwritten.
                    self.fit.describe_files(self.start)
                version: Version | RforkError = self._staged_or_why_not(source, tally, learn)
        except ForkError as error:
            version = error.detached()
        with self._lock:
            if isinstance(version, Version) and source is self.running:
                source.pin_to(version.manifest)
                self.note(digest=version.digest)
                return self._shelf.keep(source, version, is_a_change=False)
        if isinstance(version, Version):
            self._shelf.discard(version)
        elif not tally.cancelled:
            logger.warning(
                "rfork: %s is not held in host memory, so the next update moves all of its tensors: %s",
                printable(source.name),
                printable(str(version)),
            )

    def _staged_or_why_not(self, source: Source, tally: Tally, check: Check) -> Version | NoRoom:
        if held := self._shelf.find(source):
            check(held.manifest)
            return held
        while True:
            try:
                return stage(source, self._shelf.base, self.node, tally, check)
            except NoRoom as no_room:
                refusal = NoRoom(str(no_room), no_room.manifest)  # Without its frames, which hold memory.
            if self._shelf.version_of(self.running) is None or not self._shelf.give_up_earlier():
                return refusal

    def _stage(self, job: _Job) -> None:
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                try:
                    job.progress = self._stage_or_raise(job)
                except NeedsTrial:
                    job.progress = Progress(state="checking")
        except ForkError as error:
            self._shelf.discard(job.version)
            job.progress, job.version = job.progress.failed(error), None

    def _stage_or_raise(self, job: _Job) -> Progress:
        job.source = source = job.source or self._find(job)
        job.progress = Progress(state="staging")
        # Its group has checked a target, and this model has nothing to lose.
        is_first_load = job.order.is_first_load
        found = self._staged_or_why_not(
            source, job.tally, (lambda _: None) if is_first_load else self.fit.check_tensors
        )
        job.version = found if isinstance(found, Version) else None
        manifest, running = found.manifest, self._shelf.version_of(self.running)
        job.tally.total_bytes = manifest.nbytes
        source.pin_to(manifest)
        if is_first_load:
            self.fit.outline = outline_of(manifest)
        if not (is_current := self._is_current(job.version)):
            self._check_way_back()
        if isinstance(found, NoRoom):
            logger.warning("rfork: %s will stream during the pause: %s", printable(source.name), found)
            return Progress(state="staged", pin=source.pin, streams=True, detail=str(found))
        if not (is_current or is_first_load):
            check_finite(found, running)
        job.tally.ready_bytes = manifest.nbytes
        return Progress(state="staged", pin=source.pin, is_current=is_current)

    def _find(self, job: _Job) -> Source:
        order, start = job.order, self.start
        if isinstance(start, ForkError):
            raise ForkError(Reason.CANNOT_UPDATE, start.detail)
        source = Source.find(order, self.node, job.tally, lambda: self._shelf.sources)
        if order.label is None and source.content and start.pin.names.proves_equal(source.pin.names):
            # Back on its first weights, the replica offers them under its own label again.
            source.pin = source.pin.model_copy(update={"identity": start.pin.identity})
        self.fit.check_files(source, weights_only=order.weights_only)
        return source

    def _check_way_back(self) -> None:
        """Peers do not count: whatever makes the switch fail may take them away too."""
        if self._is_blank or self._shelf.version_of(self.running):
            return
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                if self.running is None:
                    raise ForkError(Reason.CANNOT_UPDATE, "they came from no checkpoint")
                self.running.in_storage(self.node.settings)
        except ForkError as error:
            detail = f"it could not return to its present weights if the switch failed: {error.detail}"
            raise ForkError(Reason.CANNOT_UPDATE, f"{detail}. {_KEEP_A_WAY_BACK}") from None

    def _is_current(self, version: Version | None) -> bool:
        running = self._shelf.version_of(self.running)
        return bool(version and running and version.digest == running.digest)

    def _take_staged(self, order: Order) -> tuple[_Job, _Handover, Source]:
        """Raises ForkError on every rank, unless every host has staged the same."""
        with self._lock:
            job = self._job if self._job and self._job.order.ticket == order.ticket else None
            self._job = None if job else self._job
            own = self._handover(job) if self._stages else None
        job = job or _Job(order)
        try:
            handover = _agreed(self._ranks.gather("staged", own), self._holder)
            pinned = order.model_copy(update={"pin": handover.progress.pin, "seeds": handover.seeds})

            def name_it() -> None:
                job.source = job.source or Source.ordered(
                    pinned, self.node.settings, from_storage=handover.has_files and not handover.new
                )

            if failure := on_all_ranks(self._ranks, "naming the version", Reason.CANNOT_UPDATE, name_it):
                raise failure
        except ForkError:
            self._shelf.retire(job.version)
            raise
        return job, handover, cast(Source, job.source)

    def _handover(self, job: _Job | None) -> _Handover:
        if job is None or job.source is None or job.progress.state != "staged":
            gone = ForkError(Reason.SUPERSEDED, "the version is no longer staged")
            return _Handover(
                job.progress if job and job.progress.error else Progress().failed(gone), [], False, None, None
            )
        progress, old = (
            job.progress.changed(is_current=self._is_current(job.version)),
            self._shelf.version_of(self.running),
        )
        try:
            if not progress.is_current:  # Again, as the files may have changed since the staging.
                self._check_way_back()
        except ForkError as error:
            progress = progress.failed(error)
        seeds = list(job.source.seeds)[:MAX_HINTS]
        loans = (each.lend() if each else None for each in (job.version, old))
        return _Handover(progress, seeds, job.source.content is not None, *loans)

    def _switch(self, source: Source, handover: _Handover, tally: Tally) -> None:
        """Raises ForkError on every rank, or on none."""
        with ExitStack() as streams:
            feeds, taken = list[NamedTensors](), list[str]()

            def prepare() -> None:
                feed = self._feed(handover.new, source, tally, streams)
                feeds.append(feed if handover.new else checked_finite(feed))

            if failure := on_all_ranks(self._ranks, "mapping the version", Reason.CANNOT_UPDATE, prepare):
                raise failure
            failure = on_all_ranks(
                self._ranks,
                "applying",
                Reason.APPLY_FAILED,
                lambda: self._model.load(_noting(feeds.pop(), taken)),
            )
        if failure is None:
            return
        logger.error("rfork: applying %s failed: %s", printable(source.name), printable(failure.detail))
        if not any(self._ranks.gather("begun", bool(taken))):
            raise ForkError(Reason.CANNOT_UPDATE, f"{failure.detail}; nothing was changed")
        raise self._undo(failure, handover.old)

    def _undo(self, failure: ForkError, way_back: Loan | None) -> ForkError:
        """Load the old version again, and give the update's failure. Raises Broken."""
        source = self.running
        if worse := on_all_ranks(
            self._ranks, "restoring", Reason.APPLY_FAILED, lambda: self._restore(source, way_back)
        ):
            self._run(None)
            detail = f"{failure.detail}; the replica stops, as the old version is lost too: {worse.detail}"
            raise Broken(Reason.APPLY_FAILED, detail)
        reason = failure.reason if failure.reason is Reason.VERSION_MISMATCH else Reason.APPLY_FAILED
        return ForkError(reason, f"{failure.detail}; the old version was restored")

    def _restore(self, source: Source | None, loan: Loan | None) -> None:
        if source is None:
            raise ForkError(Reason.APPLY_FAILED, "it came from no checkpoint")
        with ExitStack() as streams:
            source = source if loan else source.in_storage(self.node.settings)
            self._model.restore(self._feed(loan, source, Tally(), streams))

    def _feed(self, loan: Loan | None, source: Source, tally: Tally, streams: ExitStack) -> NamedTensors:
        if loan:
            return loan.tensors()
        reading = source.reading(self.node, tally)
        found = reading.manifest
        if not found.digests_follow and source.pin.digest not in (None, digest_of_tensors(found)):
            raise ForkError(Reason.DIGEST_MISMATCH, f"a seed has other tensors under the name {source.name}")
        return streams.enter_context(closing(stream_tensors(reading, linger_seconds=0)))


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
    own = handovers[holder] or told[0]
    return own._replace(
        progress=own.progress.changed(is_current=all(each.progress.is_current for each in told))
    )


def _shared_memory_domain() -> tuple[str, str, int]:
    """Processes for which this is equal can open each other's descriptors."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, str(Path("/proc/self/ns/pid").readlink()), os.getuid()
