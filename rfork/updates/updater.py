"""One rank's part in updates: switching to a staged version together with the other ranks, and back on a failure."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, cast

import torch

from rfork.errors import ForkError, Reason, printable
from rfork.loading.checkpoint_reading import stream_tensors
from rfork.protocol.groups import ExactVersion, Group, Target
from rfork.protocol.identity import digest_of
from rfork.protocol.messages import ReplicaState, Ticket
from rfork.protocol.updates import Order, UpdateProgress
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import settings_in
from rfork.updates.fit import Fit
from rfork.updates.model import Broken, UpdatableModel
from rfork.updates.source import ByteCounter, VersionSource, on_all_ranks
from rfork.updates.stager import StagedUpdate, Stager, StagingJob
from rfork.updates.version import NamedTensors, SharedMemoryHandle, Version, checked_finite, digest_of_tensors
from rfork.util.log import logger
from rfork.util.ranks import Ranks

UNKNOWN = "unknown"


class _Switch(NamedTuple):
    """A switch that has been made, and may yet be undone."""

    order: Order
    source: VersionSource
    version: Version | None
    way_back: SharedMemoryHandle | None
    result: UpdateProgress


class Updater:
    """An updater applies versions to one rank's model.

    The first rank of each host stages and holds versions, and lends them to the others there.
    """

    def __init__(
        self,
        node: SwarmNode,
        ranks: Ranks,
        model: UpdatableModel,
        start: VersionSource | ForkError,
        served_name: str,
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
        self._holder = hosts.index(hosts[ranks.rank])
        self._ranks = ranks
        self._model = model
        self._stager = Stager(node, start, lambda digest: self.note(digest=digest))
        self._lock, self._shelf = self._stager.lock, self._stager.shelf
        self._last_update: VersionSource | None = None
        self._tentative: _Switch | None = None
        if isinstance(start, VersionSource):
            self.fit = self._stager.fit = Fit(node, ranks, model, start)
            self.note(architecture=digest_of(settings_in(start.pin.configuration, model.complete)))
            self._run(start)
        if node.seeder and ranks.leads:
            node.seeder.show_replica(lambda: self.state)

    @property
    def group(self) -> Group:
        """Return the group that this replica belongs to."""
        start, state = self.start, self.state
        return Group(
            served_name=state.served_name or "",
            architecture=state.architecture,
            model=start.name[:4096] if isinstance(start, VersionSource) else UNKNOWN,
            label=self.node.settings.weights_version,
        )

    @property
    def running(self) -> VersionSource | None:
        """Return the version that the model runs. It returns None if it is blank, or nobody can name its weights."""
        return self._stager.running

    def note(self, **fields: object) -> None:
        """Change what the replica's status shows."""
        with self._lock:
            self.state = self.state.model_copy(update=fields)

    def hold(self) -> None:
        """Bring the running version into host memory in the background, to seed it and as the next one's base."""
        if self._stages:
            self._stager.hold()

    def replaced(self, source: VersionSource | None) -> None:
        """Take in that the engine has changed the weights by itself: to this checkpoint, or to what nobody can name."""
        self._last_update = None
        self._run(source)
        self.hold()

    def blanked(self) -> None:
        """Take in that the weights are worthless now, so that an update needs no way back to them."""
        self._run(None)
        self._stager.is_blank = True

    @property
    def was_updated(self) -> bool:
        """Return whether the weights are, or were until they were blanked, those of an update."""
        return self._last_update is not None

    def reload(self) -> None:
        """Call on all ranks, if it `was_updated`. Loads that version again. It raises ForkError."""
        source = self._last_update
        version = self._shelf.version_of(source)
        handle = self._ranks.gather("lent", version.share() if version else None)[self._holder]
        if failure := on_all_ranks(
            self._ranks, "reloading", Reason.APPLY_FAILED, lambda: self._restore(source, handle)
        ):
            self.blanked()
            raise failure
        self._run(source)

    def run_trials(self) -> None:
        """Call on all ranks, on the engine's thread. It raises ForkError if they cannot begin."""
        if isinstance(self.start, ForkError):
            raise ForkError(Reason.CANNOT_UPDATE, self.start.detail)
        source = self.running or self.start

        def real_tensors(names: set[str]) -> dict[str, torch.Tensor]:
            if version := self._shelf.version_of(source):
                return {v.name: version.tensor(v).clone() for v in version.manifest.views if v.name in names}
            return self.fit.read_tensors(source, names)

        self.fit.run_trials(real_tensors)
        self._stager.resume()

    def check(self, order: Order) -> UpdateProgress:
        """Say whether the version would be taken. No tensor moves, and no other update is disturbed."""
        return self._stager.check(order)

    def stage(self, order: Order, *, is_first_load: bool = False) -> UpdateProgress:
        """Begin to stage, unless that has begun, and say how far it is. It calls any other update off."""
        if not self._stages:
            return UpdateProgress(state="staged", is_current=True)
        return self._stager.stage(order, is_first_load=is_first_load)

    def stage_and_wait(self, order: Order, *, is_first_load: bool = False) -> None:
        """Call on all ranks, on the engine's thread. `apply` then has the version, or why there is none."""
        while True:
            self.stage(order, is_first_load=is_first_load)
            self.wait()
            if not any(self._ranks.gather("checking", self.stage(order).state == "checking")):
                return
            self.run_trials()

    def wait(self) -> None:
        """Wait until all that was begun in the background has ended. Each step there has its deadline."""
        self._shelf.wait()

    def cancel(self, order: Order) -> None:
        """Free what was staged for this order, if it was not applied."""
        self._stager.cancel(order)

    def begin_on(self, target: Target, fill: Callable[[NamedTensors], None]) -> ByteCounter:
        """Call on all ranks.

        It returns `fill` the target's tensors, for a model that has none yet. It raises ForkError.
        """
        self.blanked()
        self.stage_and_wait(order := Order.for_target(target), is_first_load=True)
        job, staged, source = self._take_staged(order)
        with ExitStack() as streams:
            failure = on_all_ranks(
                self._ranks,
                "loading",
                Reason.APPLY_FAILED,
                lambda: fill(self._feed(staged.new, source, job.counter, streams)),
            )
        if failure:
            raise failure
        self._settle(_Switch(order, source, job.version, None, UpdateProgress(state="updated")))
        self.previous = target.previous
        return job.counter

    def apply(self, order: Order, *, paused: bool, tentative: bool = False) -> UpdateProgress:
        """Call on all ranks, with no request in flight if `paused`. All change, or none does. It raises only Broken.

        A switch that is `tentative` stays in the state `switching` until `conclude`.
        """
        job, progress = StagingJob(order), UpdateProgress()
        try:
            job, staged, source = self._take_staged(order)
            progress = staged.progress.changed(pin=None)
            if not (paused or progress.is_current):
                raise ForkError(Reason.CANNOT_UPDATE, "the engine changed the weights meanwhile")
            if not progress.is_current:
                self._switch(source, staged, job.counter)
        except ForkError as error:
            self._shelf.retire(job.version)
            if isinstance(error, Broken):
                raise
            return job.counter.added_to(progress).failed(error)
        result = job.counter.added_to(progress).changed(state="current" if progress.is_current else "updated")
        switch = _Switch(order, source, job.version, staged.old, result)
        if tentative and not progress.is_current:
            self._tentative = switch
            return result.changed(state="switching")
        self._settle(switch)
        return result

    def conclude(self, objection: ForkError | None) -> UpdateProgress:
        """Call on all ranks. Keeps a tentative switch, or undoes it for the reason given. It raises only Broken."""
        switch, self._tentative = self._tentative, None
        if switch is None:
            return UpdateProgress().failed(ForkError(Reason.CANNOT_UPDATE, "no switch was under way"))
        if objection is None:
            self._settle(switch)
            return switch.result
        self._shelf.retire(switch.version)
        return switch.result.failed(self._undo(objection, switch.way_back))

    @property
    def _stages(self) -> bool:
        return self._holder == self._ranks.rank

    def _run(self, source: VersionSource | None) -> None:
        with self._lock:
            self._stager.running, self._stager.is_blank = source, False
            self.note(version=source.name[:4096] if source else UNKNOWN, digest=source and source.pin.digest)

    def _settle(self, switch: _Switch) -> None:
        with self._lock:
            if is_a_change := switch.result.state == "updated":
                self.previous = self.running.exact() if self.running else None
            self.applied, self._last_update = switch.order.ticket, switch.source
            self._run(switch.source)
            self._shelf.keep(switch.source, switch.version, is_a_change=is_a_change)

    def _take_staged(self, order: Order) -> tuple[StagingJob, StagedUpdate, VersionSource]:
        """Raises ForkError on every rank, unless every host has staged the same."""
        job, own = self._stager.take(order) if self._stages else (StagingJob(order), None)
        try:
            staged = _agreed(self._ranks.gather("staged", own), self._holder)
            pinned = order.model_copy(update={"pin": staged.progress.pin, "seeds": staged.seeds})

            def name_it() -> None:
                job.source = job.source or VersionSource.ordered(
                    pinned, self.node.settings, from_storage=staged.has_files and not staged.new
                )

            if failure := on_all_ranks(self._ranks, "naming the version", Reason.CANNOT_UPDATE, name_it):
                raise failure
        except ForkError:
            self._shelf.retire(job.version)
            raise
        return job, staged, cast(VersionSource, job.source)

    def _switch(self, source: VersionSource, staged: StagedUpdate, counter: ByteCounter) -> None:
        """Raises ForkError on every rank, or on none."""
        with ExitStack() as streams:
            feeds, taken = list[NamedTensors](), list[str]()

            def prepare() -> None:
                feed = self._feed(staged.new, source, counter, streams)
                feeds.append(feed if staged.new else checked_finite(feed))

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
        raise self._undo(failure, staged.old)

    def _undo(self, failure: ForkError, way_back: SharedMemoryHandle | None) -> ForkError:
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

    def _restore(self, source: VersionSource | None, handle: SharedMemoryHandle | None) -> None:
        if source is None:
            raise ForkError(Reason.APPLY_FAILED, "it came from no checkpoint")
        with ExitStack() as streams:
            source = source if handle else source.in_storage(self.node.settings)
            self._model.restore(self._feed(handle, source, ByteCounter(), streams))

    def _feed(
        self,
        handle: SharedMemoryHandle | None,
        source: VersionSource,
        counter: ByteCounter,
        streams: ExitStack,
    ) -> NamedTensors:
        if handle:
            return handle.tensors()
        reading = source.reading(self.node, counter)
        found = reading.manifest
        if not found.digests_follow and source.pin.digest not in (None, digest_of_tensors(found)):
            raise ForkError(Reason.DIGEST_MISMATCH, f"a seed has other tensors under the name {source.name}")
        return streams.enter_context(closing(stream_tensors(reading, linger_seconds=0)))


def _noting(tensors: NamedTensors, taken: list[str]) -> NamedTensors:
    for name, tensor in tensors:
        taken.append(name)
        yield name, tensor


def _agreed(by_rank: list[StagedUpdate | None], holder: int) -> StagedUpdate:
    """That of this rank's host. Raises ForkError unless every host has staged the same."""
    told = [staged for staged in by_rank if staged]
    for error in filter(None, (staged.progress.error for staged in told)):
        raise error
    if len({pin.digest for staged in told if (pin := staged.progress.pin)} - {None}) > 1:
        raise ForkError(Reason.STORAGE_CHANGED, "the replica's hosts found different tensors under this name")
    own = by_rank[holder] or told[0]
    return own._replace(
        progress=own.progress.changed(is_current=all(each.progress.is_current for each in told))
    )


def _shared_memory_domain() -> tuple[str, str, int]:
    """Processes for which this is equal can open each other's descriptors."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, str(Path("/proc/self/ns/pid").readlink()), os.getuid()
