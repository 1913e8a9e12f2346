"""The versions that one host of a replica stages and holds, while the replica goes on serving."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rfork.errors import ForkError, Reason, RforkError, printable
from rfork.protocol.updates import MAX_HINTS, Order, UpdateProgress
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import outline_of
from rfork.updates.fit import Fit, NeedsTrial
from rfork.updates.shelf import Shelf
from rfork.updates.source import ByteCounter, VersionSource, as_fork_error
from rfork.updates.staging import Check, NoRoom, stage
from rfork.updates.version import SharedMemoryHandle, Version, check_finite, digest_of_tensors
from rfork.util.log import logger
from rfork.weights.manifest import TensorManifest

_KEEP_A_WAY_BACK = (
    "Give the replica the host memory for a version, and leave `retain` on. Or restart it on the new version."
)


@dataclass(eq=False)
class StagingJob:
    """`StagingJob` is one order, and how far this host has got with it."""

    order: Order
    is_first_load: bool = False
    """Whether it is a starting replica's target, which its group has checked already."""
    counter: ByteCounter = field(default_factory=ByteCounter)
    progress: UpdateProgress = field(default_factory=UpdateProgress)
    source: VersionSource | None = None
    version: Version | None = None


class StagedUpdate(NamedTuple):
    """`StagedUpdate` holds what the rank that stages for a host tells the others."""

    progress: UpdateProgress
    seeds: list[str]
    has_files: bool
    new: SharedMemoryHandle | None
    old: SharedMemoryHandle | None


class Stager:
    """A stager finds a version, checks it and brings it into host memory, on a background thread.

    Each rank has one, but only the first rank of each host gives it work.
    """

    def __init__(
        self, node: SwarmNode, start: VersionSource | ForkError, on_held: Callable[[str], None]
    ) -> None:
        """`on_held` is given the digest of the running version, once that is in host memory."""
        self.fit: Fit
        self.running: VersionSource | None = None
        """The version that the model runs. None if it is blank, or nobody can name its weights."""
        self.is_blank = False
        self.shelf = Shelf(node.settings.stall_timeout)
        self.lock = threading.RLock()
        self.node = node
        self.start = start
        self._on_held = on_held
        self._holding = ByteCounter()
        self._job: StagingJob | None = None

    def hold(self) -> None:
        """Begin to bring the running version into host memory: to seed it, and as the next one's base."""
        if source := self.running:
            self._holding.cancelled, self._holding = True, (counter := ByteCounter())
            self.shelf.queue(lambda: self._hold(source, counter))

    def stage(self, order: Order, *, is_first_load: bool) -> UpdateProgress:
        """Begin to stage, unless that has begun, and say how far it is. It calls any other update off."""
        with self.lock:
            if (job := self._job) is None or job.order.ticket != order.ticket:
                self._discard()
                self._job = job = StagingJob(order, is_first_load)
                self.shelf.queue(lambda: self._stage(job))
            return job.counter.added_to(job.progress)

    def resume(self) -> None:
        """Go on with a staging that has waited for `Fit.run_trials`."""
        with self.lock:
            if (job := self._job) and job.progress.state == "checking":
                job.progress = UpdateProgress()
                self.shelf.queue(lambda: self._stage(job))

    def cancel(self, order: Order) -> None:
        """Free what was staged for this order, if it was not applied."""
        with self.lock:
            if self._job and self._job.order.ticket == order.ticket:
                self._discard()

    def take(self, order: Order) -> tuple[StagingJob, StagedUpdate]:
        """Hand over what has been staged for this order, with what the other ranks need to know of it."""
        with self.lock:
            job = self._job if self._job and self._job.order.ticket == order.ticket else None
            self._job = None if job else self._job
            return job or StagingJob(order), self._describe_staged(job)

    def check(self, order: Order) -> UpdateProgress:
        """Return whether the version would be taken. No tensor moves, and no other update is disturbed."""
        job = StagingJob(order)
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                source = self._find(job)
                held = self.shelf.find(source)
                manifest = held.manifest if held else source.reading(self.node, job.counter).manifest
                try:
                    self.fit.check_tensors(manifest)
                except NeedsTrial:
                    return UpdateProgress(state="checking")
                digest = None if manifest.digests_follow else digest_of_tensors(manifest)
                if digest is not None and self.running and digest == self.running.pin.digest:
                    return UpdateProgress(state="current", total_bytes=manifest.nbytes)
                self._check_way_back()
                return UpdateProgress(state="planned", total_bytes=manifest.nbytes)
        except ForkError as error:
            return UpdateProgress().failed(error)

    def _discard(self) -> None:
        if job := self._job:
            self._job, job.counter.cancelled = None, True
            self.shelf.queue(lambda: self.shelf.discard(job.version))

    def _hold(self, source: VersionSource, counter: ByteCounter) -> None:
        def learn(manifest: TensorManifest) -> None:
            if source is self.start:
                self.fit.outline = outline_of(manifest)

        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                if isinstance(self.start, VersionSource):  # Now, before the directory can be overwritten.
                    self.fit.describe_files(self.start)
                version: Version | RforkError = self._staged_or_why_not(source, counter, learn)
        except ForkError as error:
            version = error.detached()
        with self.lock:
            if isinstance(version, Version) and source is self.running:
                source.pin_to(version.manifest)
                self._on_held(version.digest)
                return self.shelf.keep(source, version, is_a_change=False)
        if isinstance(version, Version):
            self.shelf.discard(version)
        elif not counter.cancelled:
            logger.warning(
                "rfork: %s is not held in host memory, so the next update moves all of its tensors: %s",
                printable(source.name),
                printable(str(version)),
            )

    def _staged_or_why_not(
        self, source: VersionSource, counter: ByteCounter, check: Check
    ) -> Version | NoRoom:
        if held := self.shelf.find(source):
            check(held.manifest)
            return held
        while True:
            try:
                return stage(source, self.shelf.base, self.node, counter, check)
            except NoRoom as no_room:
                refusal = NoRoom(str(no_room), no_room.manifest)  # Without its frames, which hold memory.
            if self.shelf.version_of(self.running) is None or not self.shelf.give_up_earlier():
                return refusal

    def _stage(self, job: StagingJob) -> None:
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                try:
                    job.progress = self._stage_or_raise(job)
                except NeedsTrial:
                    job.progress = UpdateProgress(state="checking")
        except ForkError as error:
            self.shelf.discard(job.version)
            job.progress, job.version = job.progress.failed(error), None

    def _stage_or_raise(self, job: StagingJob) -> UpdateProgress:
        job.source = source = job.source or self._find(job)
        job.progress = UpdateProgress(state="staging")
        is_first_load = job.is_first_load
        found = self._staged_or_why_not(
            source, job.counter, (lambda _: None) if is_first_load else self.fit.check_tensors
        )
        job.version = found if isinstance(found, Version) else None
        manifest, running = found.manifest, self.shelf.version_of(self.running)
        job.counter.total_bytes = manifest.nbytes
        source.pin_to(manifest)
        if is_first_load:
            self.fit.outline = outline_of(manifest)
        if not (is_current := self._is_current(job.version)):
            self._check_way_back()
        if isinstance(found, NoRoom):
            logger.warning("rfork: %s will stream during the pause: %s", printable(source.name), found)
            return UpdateProgress(state="staged", pin=source.pin, streams=True, detail=str(found))
        if not (is_current or is_first_load):
            check_finite(found, running)
        job.counter.ready_bytes = manifest.nbytes
        return UpdateProgress(state="staged", pin=source.pin, is_current=is_current)

    def _find(self, job: StagingJob) -> VersionSource:
        order, start = job.order, self.start
        if isinstance(start, ForkError):
            raise ForkError(Reason.CANNOT_UPDATE, start.detail)
        source = VersionSource.find(order, self.node, job.counter, lambda: self.shelf.sources)
        if order.label is None and source.content and start.pin.names.proves_equal(source.pin.names):
            # Back on its first weights, the replica offers them under its own label again.
            source.pin = source.pin.model_copy(update={"identity": start.pin.identity})
        self.fit.check_files(source, weights_only=order.weights_only)
        return source

    def _check_way_back(self) -> None:
        """Peers do not count: whatever makes the switch fail may take them away too."""
        if self.is_blank or self.shelf.version_of(self.running):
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
        running = self.shelf.version_of(self.running)
        return bool(version and running and version.digest == running.digest)

    def _describe_staged(self, job: StagingJob | None) -> StagedUpdate:
        if job is None or job.source is None or job.progress.state != "staged":
            gone = ForkError(Reason.SUPERSEDED, "the version is no longer staged")
            return StagedUpdate(
                job.progress if job and job.progress.error else UpdateProgress().failed(gone),
                [],
                False,
                None,
                None,
            )
        progress, old = (
            job.progress.changed(is_current=self._is_current(job.version)),
            self.shelf.version_of(self.running),
        )
        try:
            if not progress.is_current:  # Again, as the files may have changed since the staging.
                self._check_way_back()
        except ForkError as error:
            progress = progress.failed(error)
        seeds = list(job.source.seeds)[:MAX_HINTS]
        handles = (each.share() if each else None for each in (job.version, old))
        return StagedUpdate(progress, seeds, job.source.content is not None, *handles)
