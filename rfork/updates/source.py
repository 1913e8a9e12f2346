"""Where a version's tensors can be had: from peers, and for a stored checkpoint from its files too."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from rfork.checkpoint.content import Content, checkpoint_identity
from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, Reason, RforkError, SettingsError
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.loading.opening import open_checkpoint
from rfork.log import logger
from rfork.protocol.updates import Order, Pin, Progress, published_identity
from rfork.report import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from rfork.updates.compatibility import configuration_at

_POLL_SECONDS = 0.2


class Halt(RforkError):
    """Carries a failure that no other seed would mend past a search, which tries on after a ForkError."""

    def __init__(self, error: ForkError) -> None:
        super().__init__(error)
        self.error = error.detached()


@contextmanager
def as_fork_error(reason: Reason) -> Iterator[None]:
    """Whatever fails inside becomes a ForkError: an update must end with a result, and never end the server."""
    try:
        yield
    except ForkError:
        raise
    except Halt as halt:
        raise halt.error from None
    except (CheckpointError, SettingsError) as error:
        raise ForkError(Reason.STORAGE_FAILED, str(error)) from None
    except Exception as error:  # noqa: BLE001 - a model's own code runs here
        logger.warning("rfork: a step of an update failed", exc_info=True)
        raise ForkError(reason, repr(error)) from None


class Tally:
    """The bytes of one update on one rank. Cancelling it stops the loads that it counts."""

    def __init__(self) -> None:
        self.total_bytes = self.ready_bytes = 0
        self.cancelled = False
        self._journals: list[Journal] = []

    def journal(self, name: str) -> Journal:
        """For one more load."""
        self._journals.append(journal := _Journal(name, self))
        return journal

    def check(self) -> None:
        """Raises Halt once it has been cancelled."""
        if self.cancelled:
            raise Halt(ForkError(Reason.SUPERSEDED, "the update was called off"))

    def added_to(self, progress: Progress) -> Progress:
        """With the counts so far."""
        reports = [journal.report for journal in self._journals]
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

    def __init__(self, name: str, tally: Tally) -> None:
        super().__init__(name)
        self._tally = tally

    def phase(self, name: str) -> AbstractContextManager[None]:
        self._tally.check()
        return super().phase(name)

    def received(self, seed: str, transport: str, count: int, path: str = "tcp") -> None:
        super().received(seed, transport, count, path)
        self._tally.check()


@dataclass(eq=False)
class Source:
    """One exact version, by name."""

    name: str
    pin: Pin
    content: Content | None = None
    seeds: Sequence[str] = ()
    """To ask beside those that discovery names."""

    @classmethod
    def stored(cls, name: str, content: Content, location: Location, settings: Settings) -> "Source":
        """A checkpoint in storage. Raises CheckpointError."""
        identity = checkpoint_identity(content.name, location, settings)
        pin = Pin(identity=identity, names=content.names, configuration=configuration_at(location))
        return cls(name, pin, content)

    @classmethod
    def ordered(cls, order: Order, settings: Settings) -> "Source":
        """The version that an order pins, or else the checkpoint that it names. Raises RforkError."""
        if order.pin and order.pin.digest:
            return cls(order.model, order.pin, None, order.seeds)
        # The replica's own label stands for the weights that it started with, and must never name others.
        settings = settings.model_copy(update={"weights_version": order.label})
        checkpoint = open_checkpoint(order.model, settings, order.seeds)
        if order.pin and order.pin.names.proves_different(checkpoint.content.names):
            raise ForkError(Reason.STORAGE_CHANGED, f"{order.model} differs from what another replica found")
        source = cls.stored(order.model, checkpoint.content, checkpoint.location, settings)
        source.seeds = order.seeds
        return source

    @classmethod
    def published(
        cls, order: Order, node: SwarmNode, tally: Tally, held: Callable[[], Pin | None]
    ) -> "Source":
        """Wait until somebody offers NAME@VERSION, or it is `held` here. Raises RforkError."""
        finder, wanted = Finder(node, tally.journal(order.model)), published_identity(order.model)
        finder.acquaintances.update(order.seeds)
        deadline = time.monotonic() + order.wait_seconds
        polls = False
        while True:
            survey, polls = finder.survey(wanted, polls=polls).wait(), True
            found, statuses = (
                [c for c in finder.candidates(survey, wanted) if c.offer.complete],
                survey.statuses,
            )
            # Replicas may hold what an earlier run published under this name, so the publisher has the last word.
            found = [c for c in found if statuses[c.url].replica is None] or found
            if len(digests := {candidate.offer.identity.content for candidate in found}) > 1:
                urls = ", ".join(candidate.url for candidate in found[:8])
                raise ForkError(Reason.CANNOT_UPDATE, f"{order.model} names different tensors at {urls}")
            if found:
                pin = Pin(identity=published_identity(order.model, digest := digests.pop()), digest=digest)
                return cls(order.model, pin, None, [*order.seeds, found[0].url])
            if (own := held()) and not wanted.differences(own.identity):
                return cls(order.model, own, None, order.seeds)
            if time.monotonic() > deadline:
                raise ForkError(
                    Reason.NO_VERSION, f"nobody offered {order.model} in {order.wait_seconds:g} s"
                )
            tally.check()
            time.sleep(_POLL_SECONDS)

    def reading(self, node: SwarmNode, tally: Tally) -> CheckpointReading:
        """To take its tensors one by one, in bounded memory. Raises RforkError."""
        finder = Finder(node, tally.journal(self.name), self.content)
        finder.acquaintances.update(self.seeds)
        return CheckpointReading(self.pin.identity, finder, finder.survey(self.pin.identity).wait())
