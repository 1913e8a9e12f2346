"""One load's search for weights: live seeds, then a checkpoint seed, then an elected storage read."""

import time
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from rfork.checkpoint.content import Content
from rfork.discovery import Discovery
from rfork.errors import ForkError, Reason
from rfork.log import logger
from rfork.payload.identity import Identity
from rfork.payload.names import OfferedNames
from rfork.payload.payload import Destination
from rfork.report import Journal
from rfork.settings import Settings
from rfork.swarm.election import Election, Step
from rfork.swarm.fetching.fetcher import Fetcher
from rfork.swarm.finder import Candidate, Finder, Survey
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest

Gather = Callable[[str, Any], list[Any]]
"""Gives each rank of an instance the values of all its ranks, which must all give the same tag."""

_MAX_FAILED_ROUNDS = 16
_POLL_SECONDS = 0.25


def alone(tag: str, value: Any) -> list[Any]:
    return [value]


class Outcome(Enum):
    FORKED = auto()
    CHECKPOINT_SEED = auto()
    NO_PEER = auto()


class Search:
    """Every rank of an instance runs one, and all of them reach the same outcome."""

    def __init__(
        self,
        identity: Identity,
        place: Callable[[Manifest], Sequence[Extent]] | None,
        settings: Settings,
        discovery: Mapping[str, Discovery],
        journal: Journal,
        node: Seeder | None = None,
        *,
        gather: Gather = alone,
        leads: bool = True,
        can_read_storage: bool = True,
        waits: bool = True,
        checkpoint: Identity | None = None,
        content: Content | None = None,
    ) -> None:
        """`place` gives the memory for a manifest's storages, or raises ForkError. None rules live seeds out.

        With a `node`, verified chunks are relayed, and the instance may be elected to read storage.
        Unless it `waits`, it takes no part in an election, and gives up once no seed is left.
        """
        self.finder = Finder(discovery, settings, journal, node.url if node else None, content)
        self.survey: Survey
        self.naming: OfferedNames | None = None
        """After FORKED, the names to offer the weights under."""
        self.failure = ForkError(Reason.NO_SEED, "no seed offers these weights")
        self._identity = identity
        self._place = place
        self._settings = settings
        self._journal = journal
        self._node = node
        self._gather = gather
        self._checkpoint = checkpoint
        self._sought = [sought for sought in (identity if place else None, checkpoint) if sought]
        standing = node if leads and can_read_storage and settings.fallback else None
        self._election = Election(identity, discovery, standing)
        self._leads = leads
        self._waits = waits
        self._destination: Destination | None = None
        self._relay: Publication | None = None
        self._failed_rounds = 0
        self._trusts_relays = True
        self._waiting_since: float | None = None
        self._hash_deadline: float | None = None

    def run(self) -> Outcome:
        """On NO_PEER, `failure` says why. Call `end` in every case."""
        while True:
            with self._journal.phase("discover"):
                self._look_around()
                can_fork = self._gather("found", self._has_everything or bool(self._candidates()))
            if all(can_fork):
                if all(self._gather("forked", self._has_everything or self._fork_from(self._candidates()))):
                    return Outcome.FORKED
                continue
            with self._journal.phase("discover"):
                complete = [c for c in self.survey.wait().candidates(self._checkpoint) if c.offer.complete]
                if all(self._gather("checkpoint seed", bool(complete))):
                    self.let_go()
                    return Outcome.CHECKPOINT_SEED
                step: Step = self._gather("election", self._elect() if self._leads else None)[0]
            if step.read_storage:
                self._explain(any(self._gather("timed out", self._waited_too_long)))
                self.let_go()
                return Outcome.NO_PEER
            if step.wait_for:
                with self._journal.phase("wait"):
                    time.sleep(_POLL_SECONDS)

    @property
    def manifest(self) -> Manifest:
        """What was forked, until `let_go`."""
        if self._destination is None:
            raise ForkError(Reason.INCOMPLETE, "nothing was forked")
        return self._destination.manifest

    @property
    def extents(self) -> list[Extent]:
        return list(self._destination.extents.values()) if self._destination else []

    def keep_serving(self, node: Seeder) -> Publication:
        """After FORKED, offer the same memory as a complete seed."""
        if self._relay is not None and not self._relay.draining:
            relay, self._relay = self._relay, None
            relay.mark_complete()
            return relay
        report = self._journal.report
        return node.publish(
            self.manifest, self.extents, model=report.model, rank=report.rank, naming=self.naming
        )

    def let_go(self, drain_seconds: float = 0) -> None:
        """Stop relaying and hold no memory, which may then change or be freed."""
        if self._relay is not None:
            self._relay.withdraw(drain_seconds)
        self._relay = self._destination = None

    def end(self) -> None:
        """Call once the weights are on offer, or never will be: replicas may be waiting for this one."""
        self.let_go()
        self._election.end()
        if self._checkpoint is not None:
            for way in self.finder.discovery.values():
                way.release(self._checkpoint)

    @property
    def _has_everything(self) -> bool:
        return self._destination is not None and not self._destination.missing.any()

    @property
    def _waited_too_long(self) -> bool:
        return (
            self._waiting_since is not None
            and time.monotonic() - self._waiting_since > self._settings.wait_timeout
        )

    def _look_around(self) -> None:
        """A copy is only recognised once both sides have hashed their files, which they do side by side."""
        while True:
            self.survey = self.finder.survey(*self._sought).wait(self._identity)
            if (content := self.finder.content) is None or not self.survey.hash_could_help():
                return
            with self._journal.phase("hash"):
                if content.can_hash:
                    content.hash()
                    continue
                if self._hash_deadline is None:
                    self._hash_deadline = time.monotonic() + self._settings.wait_timeout
                    logger.info("rfork: waiting for a seed to hash its files, which may equal these")
                if time.monotonic() > self._hash_deadline:
                    return
                time.sleep(_POLL_SECONDS)

    def _candidates(self) -> list[Candidate]:
        if self._place is None or self._failed_rounds >= _MAX_FAILED_ROUNDS:
            return []
        found = [c for c in self.survey.candidates(self._identity) if c.offer.complete or self._trusts_relays]
        # Going on with the same bytes keeps the chunks that are here.
        ours = self.manifest.fingerprint if self._destination else None
        return sorted(found, key=lambda c: (not c.offer.complete, c.offer.fingerprint != ours))

    def _fork_from(self, candidates: list[Candidate]) -> bool:
        if not candidates:
            return False
        first, started = candidates[0], time.monotonic()
        try:
            destination = self._destination_for(first)
        except ForkError as error:
            self._failed_rounds += 1
            self.finder.give_up_on(first.url, first.offer.generation, error, time.monotonic() - started)
            return False
        relay_url = self._node.url if self._node and self._relay else None
        missing_bytes = int(destination.manifest.chunks.length[destination.missing].sum())
        try:
            with (
                self._journal.phase("transfer"),
                Fetcher(destination.manifest, self.finder, self.survey, missing_bytes, relay_url) as fetcher,
            ):
                fetcher.fill(destination)
        except ForkError as error:
            self._failed_rounds += 1
            if error is not fetcher.last_seed_error:
                self._journal.passed_over(first.url, error, time.monotonic() - started)
            if error.reason is Reason.WAIT_TIMEOUT:
                self._failed_rounds, self._waiting_since = _MAX_FAILED_ROUNDS, started
            # Replicas that all lack the same chunks would otherwise wait for each other again and again.
            self._trusts_relays = False
            return False
        report = self._journal.report
        report.layout, report.bytes = destination.manifest.layout, destination.manifest.nbytes
        return True

    def _destination_for(self, candidate: Candidate) -> Destination:
        if self._destination and self._destination.manifest.fingerprint == candidate.offer.fingerprint:
            return self._destination
        with self._journal.phase("manifest"):
            manifest = self.finder.manifest_of(candidate, self._identity)
        self.let_go()
        self.naming = self.finder.naming_after(candidate)
        with self._journal.phase("prepare"):
            extents = self._place(manifest) if self._place else ()
            self._destination = Destination(manifest, dict(enumerate(extents)))
            self._start_relay(self._destination)
        return self._destination

    def _start_relay(self, destination: Destination) -> None:
        if self._node is None:
            return
        report = self._journal.report
        try:
            self._relay = self._node.publish(
                destination.manifest,
                self.extents,
                model=report.model,
                rank=report.rank,
                complete=False,
                naming=self.naming,
            )
        except ForkError as error:
            logger.warning("rfork: not relaying while loading: %s", error)
        else:
            destination.on_verified = self._relay.verified.extend

    def _elect(self) -> Step:
        if self._place is None or not self._waits or self._waited_too_long:
            return Step(read_storage=True)
        step = self._election.step(self.survey.statuses)
        if step.wait_for:
            if self._waiting_since is None:
                self._waiting_since = time.monotonic()
                logger.info(
                    "rfork: waiting up to %g s for %s, which reads storage",
                    self._settings.wait_timeout,
                    step.wait_for,
                )
            self.finder.acquaintances.add(step.wait_for)
        return step

    def _explain(self, waited_too_long: bool) -> None:
        self.survey.note_mismatches()
        if waited_too_long:
            detail = f"no peer could supply the weights within {self._settings.wait_timeout:g} s"
            self._journal.passed_over(
                "waiting", ForkError(Reason.WAIT_TIMEOUT, detail), self._settings.wait_timeout
            )
        blameless = self._has_everything or bool(self._candidates())
        own = self._journal.main_failure()
        others = self._gather(
            "failure",
            None if blameless else f"rank {self._journal.report.rank} got {own.reason}: {own.detail}",
        )
        blamed = next(filter(None, others), None)
        self.failure = ForkError(Reason.RANK_FAILED, blamed) if blameless and blamed else own
