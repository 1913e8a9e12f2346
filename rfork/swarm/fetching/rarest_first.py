"""The policy of a fork: read from several seeds and relays at once, and take the rarest chunks first."""

import time
import uuid
from typing import cast

import numpy as np

from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason
from rfork.payload import Integers
from rfork.protocol.messages import Event
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.schedule import MAX_MESH, Rings, Schedule
from rfork.swarm.fetching.transfer import Policy, Request, Transfer
from rfork.swarm.finder import Candidate
from rfork.swarm.offering.publication import MAX_READERS_AND_QUEUED, Publication
from rfork.util.threads import worker_count

_MAX_COMPLETE_SEEDS = 8
_MAX_GOSSIPED_PEERS = 1024
_RECRUIT_SECONDS = 0.05
_IDLE_SECONDS = 0.5
_SURVEY_SECONDS = 5
_SURVEY_SECONDS_WHEN_IDLE = 0.5
STARVED = 6
"""So many hops stand for no supply at all: relays that only hear from each other count up to it."""


class RarestFirst(Policy):
    """This policy fills a whole payload from the seeds that offer its manifest, and from replicas that relay it."""

    def __init__(self, transfer: Transfer, survey: Survey, relay: Publication | None = None) -> None:
        """`relay` is this process's offer of the same chunks. Its readers are told when it has no supply left."""
        self._transfer = transfer
        self._manifest, self._finder = transfer.manifest, transfer.finder
        self._survey = survey
        self._relay = relay
        self._relay_url = self._finder.own_url if relay else None
        self._schedule = Schedule(self._manifest.chunks, worker_count() + 1, np.random.default_rng())
        self._schedule.want(np.flatnonzero(transfer.missing))
        self._place_in_rings = self._relay_url or uuid.uuid4().hex
        self._relays: dict[str, str | None] = {}
        """Those that are known and have not failed, each with its generation if that is known too."""
        self._chosen_relays: list[str] | None = None
        self._met = {self._finder.own_url}
        self._recruited_at = self._moved_up_in_queue_at = 0.0
        self._surveyed_at = self._progressed_at = time.monotonic()

    def plan(self) -> None:
        transfer = self._transfer
        self._recruit()
        for name, ids in self._schedule.assign():
            transfer.fetch(transfer.peers[name], ids)
        distances = (0 if peer.complete else peer.hops + 1 for peer in self._peers)
        hops = 0 if transfer.requests else min([*distances, STARVED])
        if self._relay:
            self._relay.hops = hops
        self._check_deadlines(is_starved=hops == STARVED)

    def on_event(self, peer: SeedConnection, event: Event) -> None:
        if event.generation:
            is_duplicate = any(p.generation == event.generation for p in self._peers if p is not peer)
            if is_duplicate or event.generation in self._finder.failed_generations:
                self._forget_relay(peer.url)
                return self._transfer.release(peer)
            peer.generation = event.generation
        for url in set(event.peers) - self._met:
            if len(self._met) < _MAX_GOSSIPED_PEERS:
                self._met.add(url)
                self._learn_of_relay(url, None)
                self._finder.gossiped_peers.add(url)
        peer.complete = peer.complete or bool(event.complete)
        peer.hops = peer.hops if event.hops is None else event.hops
        if event.ahead is not None and event.ahead < peer.ahead:
            peer.ahead, self._moved_up_in_queue_at = (
                min(event.ahead, MAX_READERS_AND_QUEUED),
                time.monotonic(),
            )
        if peer.placement is not None:
            self._update_schedule(peer, event)

    def on_request_ended(self, request: Request, failed: Integers, seconds: float) -> None:
        self._schedule.settle(cast(SeedConnection, request.peer).name, request.ids, failed, seconds)
        if len(failed) < len(request.ids):
            self._progressed_at = time.monotonic()

    def on_released(self, peer: SeedConnection) -> None:
        self._schedule.drop(peer.name)

    def on_failed(self, peer: SeedConnection, error: ForkError, *, may_reconnect: bool) -> None:
        if may_reconnect:
            self._connect(peer.url, peer.generation, complete=peer.complete)
        else:
            self._forget_relay(peer.url)

    def should_recall(self, request: Request) -> bool:
        name, seconds = cast(SeedConnection, request.peer).name, time.monotonic() - request.started
        return self._schedule.recalls(name, request.ids, seconds)

    @property
    def _peers(self) -> list[SeedConnection]:
        return list(self._transfer.peers.values())

    @property
    def _complete_seeds(self) -> list[SeedConnection]:
        return [peer for peer in self._peers if peer.complete]

    def _update_schedule(self, peer: SeedConnection, event: Event) -> None:
        if self._manifest.digests_follow:
            self._manifest.digests.learn(np.asarray(event.have, np.int64), event.digests)
            if peer.complete and not self._manifest.digests.known.all():
                raise ForkError(Reason.BAD_RESPONSE, "the seed is complete, but has not given every digest")
        self._schedule.add(peer.name)
        self._schedule.has(peer.name, event.have)
        if peer.complete:
            self._schedule.has_everything(peer.name)
        if peer.pacer.rate:
            self._schedule.set_max_rate(peer.name, peer.pacer.rate)
        if event.stripe:
            self._schedule.set_stripe(peer.name, *event.stripe)

    def _check_deadlines(self, *, is_starved: bool) -> None:
        transfer, settings = self._transfer, self._finder.node.settings
        idle = time.monotonic() - max(self._progressed_at, self._finder.pauses.resumed_at)
        if transfer.requests:
            # A trickle is progress to the socket. A stall has its own deadline, and its own reason.
            if idle > settings.wait_timeout + settings.stall_timeout:
                busy = [request.peer for request in transfer.requests if request.peer]
                self._time_out(busy, f"not one chunk arrived in {idle:.0f} s")
        elif not (transfer.peers or self._relays or self._candidates()):
            raise transfer.last_error or ForkError(Reason.WITHDRAWN, "every seed withdrew these weights")
        elif complete := self._complete_seeds:
            if min(idle, time.monotonic() - self._moved_up_in_queue_at) > settings.wait_timeout:
                self._time_out(complete, f"it had no place for another reader in {idle:.0f} s")
        elif idle > settings.stall_timeout or (is_starved and transfer.peers):
            raise ForkError(Reason.INCOMPLETE, "the replicas that are left do not have all chunks among them")

    def _time_out(self, culprits: list[SeedConnection], detail: str) -> None:
        error = ForkError(Reason.WAIT_TIMEOUT, detail)
        for peer in culprits:
            self._transfer.fail(peer, error)
        raise error

    def _recruit(self) -> None:
        """Connect to more seeds if there is room, and look for others now and then."""
        now = time.monotonic()
        if self._transfer.peers and now - self._recruited_at < _RECRUIT_SECONDS:
            return
        self._recruited_at = now
        for candidate in self._candidates():
            if not candidate.offer.complete:
                self._learn_of_relay(candidate.url, candidate.offer.generation)
            elif len(self._complete_seeds) < _MAX_COMPLETE_SEEDS:
                self._connect(candidate.url, candidate.offer.generation, complete=True)
        self._recruit_relays()
        pause = _SURVEY_SECONDS_WHEN_IDLE if now - self._progressed_at > _IDLE_SECONDS else _SURVEY_SECONDS
        if self._survey.finished and now - self._surveyed_at > pause:
            self._survey, self._surveyed_at = self._finder.survey(self._manifest.identity, polls=True), now

    def _recruit_relays(self) -> None:
        """With no complete seed, a few more relays are kept: any of them may be the one that has an origin."""
        if self._chosen_relays is None:
            self._chosen_relays = Rings(self._relays).suppliers_of(self._place_in_rings)
        for url in self._chosen_relays:
            self._connect(url, self._relays[url], complete=False)
        spare = [peer for peer in self._peers if not peer.complete and peer.url not in self._chosen_relays]
        for peer in spare if self._complete_seeds else spare[MAX_MESH:]:
            self._transfer.release(peer)

    def _learn_of_relay(self, url: str, generation: str | None) -> None:
        if url not in self._relays and not self._is_connected(url, generation):
            self._relays[url], self._chosen_relays = generation, None

    def _forget_relay(self, url: str) -> None:
        self._relays.pop(url, None)
        self._chosen_relays = None

    def _candidates(self) -> list[Candidate]:
        found = self._finder.candidates(self._survey, self._manifest.identity)
        return [each for each in found if each.offer.fingerprint == self._manifest.fingerprint]

    def _is_connected(self, url: str, generation: str | None) -> bool:
        return any(peer.url == url or (generation and peer.generation == generation) for peer in self._peers)

    def _connect(self, url: str, generation: str | None, *, complete: bool) -> None:
        if not self._is_connected(url, generation):
            fingerprint = self._manifest.fingerprint
            self._transfer.connect(url, generation, fingerprint, complete=complete, relay_url=self._relay_url)
