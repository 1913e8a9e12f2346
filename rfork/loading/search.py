"""One search for a payload: live seeds, then a checkpoint seed, then the election of who uses the origin."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from rfork.checkpoint.content import Content
from rfork.discovery.peers import Survey
from rfork.errors import ForkError
from rfork.payload import Manifest, Payload, Segment, Segments
from rfork.protocol.identity import ContentNames, Identity
from rfork.report.journal import Journal
from rfork.report.progress import Progress
from rfork.swarm.failures import Failures
from rfork.swarm.fetching.rarest_first import RarestFirst
from rfork.swarm.fetching.transfer import Transfer
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.lease import PLANNER, SUCCESSOR, Lease, LeaseStep
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.util.log import logger
from rfork.util.ranks import Ranks

_MAX_FAILED_ROUNDS = 16
_POLL_SECONDS = 0.25

Kind = TypeVar("Kind", bound=Manifest)


@dataclass(frozen=True)
class LoadRequest:
    """A request says which payload a load asks its peers for, and how long it will wait for them."""

    identity: Identity
    content: Content | None = None
    """The files that the origin would read, whose other names are as good as the identity's."""
    checkpoint: Identity | None = None
    """What a checkpoint seed must offer, if the sink can be fed by one."""
    unsupported_reason: ForkError | None = None
    """Why no seed of `identity` would be of use."""
    has_origin: bool = True
    """If False the origin is still tried, for its own error, but this process is never elected to use it."""
    only_from: Sequence[str] = ()
    """The seeds to copy, in place of discovery. Such a load waits for nobody."""
    also_ask: Collection[str] = ()
    """Seeds to ask beside those that discovery names."""
    waits: bool = True
    """Whether to wait for a peer that is using its origin."""
    takes_live_seeds: bool = True
    """If False, the sink has no memory to fork into, and only a checkpoint seed can feed it."""
    check_cancelled: Callable[[], None] = lambda: None
    """Is called between the steps of a search and of a transfer, and ends the load by raising."""
    milestone: Callable[[], object] = lambda: None
    """Changes as the origin gets on, for one that may do too little work for `Activity` to see."""


class Search(Generic[Kind]):
    """A search finds peers for one payload: live seeds, then a checkpoint seed, and then who is to use the origin.

    Every rank of an instance runs one, and all of them reach the same outcome.
    """

    def __init__(
        self,
        request: LoadRequest,
        node: SwarmNode,
        journal: Journal,
        failures: Failures,
        ranks: Ranks,
        *,
        can_be_elected: bool,
    ) -> None:
        """`can_be_elected` says whether this instance has an origin that it may be elected to use."""
        self.request = request
        names = request.content.names if request.content else ContentNames()
        journal.seeks(request.identity.as_dict(), request.identity.model_version(names))
        self.finder = Finder(
            node,
            journal,
            request.content,
            only_from=request.only_from,
            also_ask=request.also_ask,
            failures=failures,
            check_cancelled=request.check_cancelled,
        )
        self.survey: Survey
        self.manifest: Kind
        """Of what was forked."""
        self.payload: Payload | None = None
        """What is being filled, until `release`."""
        self.found_checkpoint = False
        self.failure = failures.main()
        self._seeder = node.seeder
        self._settings = node.settings
        self._journal = journal
        self._ranks = ranks
        self._can_be_elected = can_be_elected
        own = (
            None if request.unsupported_reason or request.identity == request.checkpoint else request.identity
        )
        self._sought = list(filter(None, (own, request.checkpoint)))
        is_candidate = can_be_elected and request.has_origin and ranks.leads
        self._lease = Lease(
            request.identity, self.finder.discovery, node.seeder, node.settings, can_be_elected=is_candidate
        )
        self._step = LeaseStep()
        self._awaited: set[str] = set()
        self._relay: Publication | None = None
        self._failed_rounds = 0
        self._trusts_relays = True
        self._has_waited = False
        self._hash_deadline: float | None = None

    def __enter__(self) -> Self:
        self.finder.pauses.watch(self._settings.stall_timeout / 2)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Leave once the payload is on offer, or never will be: replicas may be waiting for this one."""
        self.finder.pauses.close()
        if failure:  # Those that wait must learn of it before the relay's end sends them looking.
            self._lease.note_failure()
        self.release()
        self._lease.end()
        if self.request.checkpoint is not None:
            for method in self.finder.discovery.values():
                method.release(self.request.checkpoint)

    def run(
        self,
        kind: type[Kind],
        allocate: Callable[[Kind], Segments | Sequence[Segment]],
        prefill: Callable[[Payload], None] = lambda _: None,
    ) -> bool:
        """Return whether the payload was forked. If not, see `found_checkpoint` and `failure`."""
        self._kind, self._allocate, self._prefill, gather = kind, allocate, prefill, self._ranks.gather
        while True:
            with self._journal.phase("discover"):
                self._look_around()
                can_fork = gather("found", self._has_everything or bool(self._candidates()))
            if all(can_fork):
                if all(gather("forked", self._has_everything or self._fork_from(self._candidates()))):
                    return True
                continue
            with self._journal.phase("discover"):
                self.survey.wait(thorough=not self._step.sample_peers)
                found = self.finder.can_feed(self.survey, self.request.checkpoint)
                self.found_checkpoint = all(gather("checkpoint seed", found))
                if self.found_checkpoint:
                    break
                self._step = gather("election", self._elect() if self._ranks.leads else LeaseStep())[0]
            if self._step.read_storage:
                if self._can_be_elected:
                    self._lease.show_progress(self.request.milestone)
                self._explain()
                break
            self._await(self._step)
        self.release()
        return False

    def _relay_while_filling(self, payload: Payload) -> None:
        """Offer the payload's chunks as they arrive."""
        self.payload = payload
        try:
            if self._seeder and payload.is_whole:
                journal = self._journal
                self._relay = self._seeder.publish(payload, journal.model, journal.rank, complete=False)
        except ForkError as error:
            logger.warning("rfork: not relaying while loading: %s", error)

    def complete_relay(self) -> Publication | None:
        """Let the relay, if it still runs and has every chunk, go on as a complete seed."""
        if not (self._seeder and self._relay and self._has_everything) or self._relay.draining:
            return None
        relay, self._relay = self._relay, None
        self._seeder.complete(relay)
        self._seeder.report_on(relay, self._journal)
        return relay

    def release(self, drain_seconds: float = 0) -> None:
        """Stop relaying and hold no memory, which may then change or be freed."""
        if self._relay is not None:
            self._relay.withdraw(drain_seconds)
        self._relay = self.payload = None

    @property
    def _has_everything(self) -> bool:
        return self.payload is not None and not self.payload.missing.any()

    def _look_around(self) -> None:
        """A copy is only recognised once both sides have hashed their files, which they do side by side."""
        finder, identity, content = self.finder, self.request.identity, self.request.content
        polls, self._has_waited = self._has_waited, False
        while True:
            finder.check_cancelled()
            self.survey = finder.survey(
                *self._sought, sample_peers=self._step.sample_peers, polls=polls
            ).wait(
                lambda survey: any(c.offer.complete for c in finder.candidates(survey, identity)),
                thorough=not self._step.sample_peers,
            )
            if content is None or not finder.hash_could_help(self.survey, self._sought):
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
                polls = True

    def _candidates(self) -> list[Candidate]:
        request = self.request
        if (
            request.unsupported_reason
            or not request.takes_live_seeds
            or self._failed_rounds >= _MAX_FAILED_ROUNDS
        ):
            return []
        found = self.finder.candidates(self.survey, self.request.identity)
        # Going on with the same bytes keeps the chunks that are here.
        ours = self.payload.manifest.fingerprint if self.payload else None
        usable = (c for c in found if c.offer.complete or self._trusts_relays)
        return sorted(usable, key=lambda c: (not c.offer.complete, c.offer.fingerprint != ours))

    def _fork_from(self, candidates: list[Candidate]) -> bool:
        if not candidates:
            return False
        first, started = candidates[0], time.monotonic()
        try:
            payload = self._payload_for(first)
        except ForkError as error:
            self._failed_rounds += 1
            if not self.finder.pauses.since(started):
                self.finder.give_up_on(first.url, first.offer.generation, error, time.monotonic() - started)
            return False
        manifest = payload.manifest
        progress = Progress(
            f"forking {self._journal.model}", int(manifest.chunks.length[payload.missing].sum())
        )
        transfer = Transfer(payload, self.finder, progress)
        try:
            with self._journal.phase("transfer"):
                transfer.run(RarestFirst(transfer, self.survey, self._relay))
        except ForkError as error:
            self._failed_rounds += 1
            if not transfer.has_reported(error):
                self.finder.failures.add(first.url, error, time.monotonic() - started)
            self._lease.expects_successor |= bool(self.finder.gossiped_peers - {*self.request.also_ask})
            # Replicas that all lack the same chunks would otherwise wait for each other again and again.
            self._trusts_relays = False
            return False
        self._journal.loaded(manifest.layout, manifest.nbytes)
        return True

    def _payload_for(self, candidate: Candidate) -> Payload:
        if self.payload and self.payload.manifest.fingerprint == candidate.offer.fingerprint:
            return self.payload
        with self._journal.phase("manifest"):
            self.manifest = self.finder.manifest_of(candidate, self.request.identity, self._kind)
        self.release()
        self._journal.expects(self.manifest.nbytes)
        with self._journal.phase("prepare"):
            segments = self._allocate(self.manifest)
            payload = Payload(self.manifest, segments, self.finder.names_after(candidate), filled=False)
            self._prefill(payload)
            self._relay_while_filling(payload)
        return payload

    def _elect(self) -> LeaseStep:
        request, survey = self.request, self.survey
        if self.finder.pauses.since(survey.started_at):
            return LeaseStep(ask=self._step.ask)
        if request.unsupported_reason or request.only_from or not request.waits:
            return LeaseStep(read_storage=True)
        proven = () if self._has_everything else self.finder.proven  # Then it is another rank that fails.
        return self._lease.step(survey.statuses, survey.failures, proven)

    def _await(self, step: LeaseStep) -> None:
        self.finder.watched = step.ask
        if (awaited := step.wait_for) is None:
            return
        if awaited not in self._awaited:
            self._awaited.add(awaited)
            if step.unseen and self._ranks.leads:
                self.finder.node.peers.note_silence(awaited)
            if awaited in (PLANNER, SUCCESSOR):
                logger.info("rfork: waiting a moment for %s", awaited)
            else:
                work, timeout = self._journal.origin_work, self._settings.wait_timeout
                logger.info(
                    "rfork: waiting up to %g s without progress for %s, which %s", timeout, awaited, work
                )
        with self._journal.phase("wait"):
            time.sleep(_POLL_SECONDS)
        self._has_waited = True

    def _explain(self) -> None:
        self.finder.note_mismatches(
            self.survey, self._sought, has_origin=self._can_be_elected and self.request.has_origin
        )
        for url, why in self._ranks.gather("given up", self._lease.given_up)[0].items():
            self.finder.failures.add(url, why)
        own = self.request.unsupported_reason or self.finder.failures.main()
        blameless = self._has_everything or bool(self._candidates())
        self.failure = self._ranks.agree_on_failure("failure", None if blameless else own) or own
