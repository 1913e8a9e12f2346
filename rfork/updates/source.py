"""Where a version's tensors can be had: from peers, and for a stored checkpoint from its files too."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rfork.checkpoint.content import Content, checkpoint_identity
from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.discovery.static import is_gone
from rfork.errors import ForkError, Reason, RforkError, SettingsError
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.loading.opening import open_checkpoint
from rfork.protocol.groups import ExactVersion
from rfork.protocol.updates import Order, Pin, UpdateProgress, is_published, published_identity
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import configuration_at
from rfork.updates.version import digest_of_tensors
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.weights.manifest import TensorManifest

_POLL_SECONDS = 0.2


class UpdateCancelled(RforkError):
    """`UpdateCancelled` ends an update from inside a load. After a plain ForkError, the load would try the
    next seed.
    """

    def __init__(self, error: ForkError) -> None:
        super().__init__(error)
        self.error = error.detached()


@contextmanager
def as_fork_error(reason: Reason) -> Iterator[None]:
    """Turn whatever fails inside into a ForkError: an update must end with a result, and never end the server."""
    try:
        yield
    except ForkError:
        raise
    except UpdateCancelled as cancelled:
        raise cancelled.error from None
    except (CheckpointError, SettingsError) as error:
        raise ForkError(Reason.STORAGE_FAILED, str(error)) from None
    except Exception as error:  # noqa: BLE001 - a model's own code runs here
        logger.warning("rfork: a step of an update failed", exc_info=True)
        raise ForkError(reason, repr(error)) from None


class ByteCounter:
    """`ByteCounter` counts the bytes of one update on one rank. Cancelling it stops the loads that it counts."""

    def __init__(self) -> None:
        self.total_bytes = self.ready_bytes = 0
        self.cancelled = False
        self._journals: list[Journal] = []

    @property
    def reports(self) -> list[Report]:
        """Return the reports of its loads."""
        return [journal.report for journal in self._journals]

    def journal(self, name: str) -> Journal:
        """Return a journal for one more load."""
        self._journals.append(journal := _Journal(name))
        return journal

    def finder(self, name: str, node: SwarmNode, content: Content | None, seeds: Sequence[str]) -> Finder:
        """Return a finder whose transfers this counter counts, and can cancel."""
        return Finder(node, self.journal(name), content, also_ask=seeds, check_cancelled=self.check)

    def check(self) -> None:
        """Raise UpdateCancelled once the counter has been cancelled."""
        if self.cancelled:
            raise UpdateCancelled(ForkError(Reason.SUPERSEDED, "the update was called off"))

    def added_to(self, progress: UpdateProgress) -> UpdateProgress:
        """Return the progress with the counts so far."""
        reports = self.reports
        peers = sum(sum(list(report.seeds.values())) for report in reports)
        storage = sum(report.storage_bytes for report in reports)
        return progress.changed(
            total_bytes=self.total_bytes,
            ready_bytes=min(self.ready_bytes + peers + storage, self.total_bytes),
            peer_bytes=peers,
            storage_bytes=storage,
        )


class _Journal(Journal):
    is_kept = False


def on_all_ranks(
    ranks: Ranks, what: str, reason: Reason, step: Callable[[], None] | None
) -> ForkError | None:
    """Run `step`, and give every rank the failure of the first rank that has one."""
    own = None
    try:
        with as_fork_error(reason):
            if step:
                step()
    except ForkError as error:
        own = error.reason, error.detail
    failures = [(rank, told) for rank, told in enumerate(ranks.gather(what, own)) if told]
    for rank, (found, detail) in failures[:1]:
        return ForkError(found, f"rank {rank}: {detail}" if rank else detail)
    return None


def is_on_offer(
    version: ExactVersion, node: SwarmNode, seeds: Sequence[str] = (), *, or_maybe: bool = False
) -> bool:
    """Return whether a peer has all of it. With `or_maybe`, a peer that is silent may have it too."""
    holders, survey = Finder(node, _Journal(version.model), also_ask=seeds).find_complete(version.identity)
    return bool(holders) or (or_maybe and not all(map(is_gone, survey.failures.values())))


@dataclass(eq=False)
class VersionSource:
    """`VersionSource` names one exact version, and says where its tensors can be read."""

    name: str
    pin: Pin
    content: Content | None = None
    seeds: Sequence[str] = ()
    """To ask beside those that discovery names."""
    location: Location | None = None
    """Of its small files, if they are at hand and have yet to be checked."""

    @classmethod
    def stored(cls, name: str, content: Content, location: Location, settings: Settings) -> "VersionSource":
        """Make the source for a checkpoint in storage. It raises CheckpointError."""
        identity = checkpoint_identity(content.name, location, settings)
        pin = Pin(identity=identity, names=content.names, configuration=configuration_at(location))
        return cls(name, pin, content, location=location)

    @classmethod
    def find(
        cls, order: Order, node: SwarmNode, counter: ByteCounter, held: Callable[[], list["VersionSource"]]
    ) -> "VersionSource":
        """Return the version that an order means. `held` gives those in this process's memory. It raises RforkError."""
        if order.pin is None and is_published(order.model):
            return cls._published(order, node, counter, held)
        pinned = order.pin and order.pin.digest and cls(order.model, order.pin, None, order.seeds)
        is_at_hand = isinstance(pinned, VersionSource) and (
            is_published(order.model)
            or any(each.pin.identity == pinned.pin.identity for each in held())
            or is_on_offer(pinned.exact(), node, order.seeds)
        )
        return cls.ordered(order, node.settings, from_storage=not is_at_hand)

    @classmethod
    def ordered(cls, order: Order, settings: Settings, *, from_storage: bool) -> "VersionSource":
        """Return the version that an order pins, or else the checkpoint that it names. It raises RforkError."""
        pin = order.pin
        if pin and (is_published(order.model) or (pin.digest and not from_storage)):
            return cls(order.model, pin, None, order.seeds)
        # The replica's own label stands for the weights that it started with, and must never name others.
        settings = settings.model_copy(update={"weights_version": order.label})
        checkpoint = open_checkpoint(order.model, settings, order.seeds)
        if pin and pin.names.proves_different(checkpoint.content.names):
            raise ForkError(
                Reason.STORAGE_CHANGED, f"{order.model} no longer has the tensors that replicas ran"
            )
        source = cls.stored(order.model, checkpoint.content, checkpoint.location, settings)
        source.seeds = order.seeds
        if pin:
            source.pin = source.pin.model_copy(
                update={"digest": pin.digest, "configuration": pin.configuration}
            )
            source.location = None
        return source

    @classmethod
    def _published(
        cls, order: Order, node: SwarmNode, counter: ByteCounter, held: Callable[[], list["VersionSource"]]
    ) -> "VersionSource":
        """Wait until somebody offers NAME@VERSION, or it is held here."""
        finder = counter.finder(order.model, node, None, order.seeds)
        wanted = published_identity(order.model, order.digest)
        deadline = time.monotonic() + order.wait_seconds
        polls = False
        while True:
            survey, polls = finder.survey(wanted, polls=polls).wait(), True
            found, statuses = (
                [c for c in finder.candidates(survey, wanted) if c.offer.complete],
                survey.statuses,
            )
            # Others may hold what an earlier run published under this name, so the publisher has the last word.
            found = [c for c in found if not (statuses[c.url].replica or statuses[c.url].mirror)] or found
            if len(digests := {candidate.offer.identity.content for candidate in found}) > 1:
                urls = ", ".join(candidate.url for candidate in found[:8])
                raise ForkError(Reason.CANNOT_UPDATE, f"{order.model} names different tensors at {urls}")
            if found:
                pin = Pin(identity=published_identity(order.model, digest := digests.pop()), digest=digest)
                return cls(order.model, pin, None, [*order.seeds, found[0].url])
            for own in held():
                if not wanted.differences(own.pin.identity):
                    return cls(order.model, own.pin, None, order.seeds)
            if time.monotonic() > deadline:
                raise ForkError(
                    Reason.NO_VERSION, f"nobody offered {order.model} in {order.wait_seconds:g} s"
                )
            counter.check()
            time.sleep(_POLL_SECONDS)

    def exact(self) -> ExactVersion:
        """Return the version as a target or a rollback names it."""
        pin = self.pin
        return ExactVersion(model=self.name[:4096], identity=pin.identity, names=pin.names, digest=pin.digest)

    def pin_to(self, manifest: TensorManifest) -> None:
        """Record that these are the version's tensors. It raises ForkError if others were meant."""
        if not manifest.digests_follow:
            if self.pin.digest not in (None, digest := digest_of_tensors(manifest)):
                raise ForkError(
                    Reason.STORAGE_CHANGED, f"{self.name} no longer has the tensors that replicas ran"
                )
            self.pin = self.pin.model_copy(update={"identity": manifest.identity, "digest": digest})

    def in_storage(self, settings: Settings) -> "VersionSource":
        """Return the same version with files that this replica can read now. It raises RforkError if there are none."""
        if is_published(self.name) or not settings.fallback:
            raise ForkError(
                Reason.CANNOT_UPDATE, f"it does not hold {self.name}, and cannot read it from storage"
            )
        source = (
            self
            if self.content
            else self.ordered(Order.for_version((0, "0" * 32), self.exact()), settings, from_storage=True)
        )
        if source.content is None or not source.content.has_files:
            raise ForkError(Reason.CANNOT_UPDATE, f"it does not hold {self.name}, and has no files of it")
        source.content.check_unchanged()
        return source

    def reading(self, node: SwarmNode, counter: ByteCounter, *, asks: bool = True) -> CheckpointReading:
        """Begin a reading that takes the version's tensors one by one, in bounded memory.

        Unless it `asks`, files go before peers.
        """
        finder = counter.finder(self.name, node, self.content, self.seeds)
        has_files = self.content and self.content.has_files and node.settings.fallback
        survey = None if has_files and not asks else finder.survey(self.pin.identity).wait()
        return CheckpointReading(self.pin.identity, finder, survey)
