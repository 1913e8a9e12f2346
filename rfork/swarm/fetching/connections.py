"""The seeds that a fetch is connected to: recruiting them, hearing from them and dropping them."""

import time
import uuid
from collections import Counter
from collections.abc import Callable

import numpy as np

from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, Reason
from rfork.payload import Manifest
from rfork.protocol.messages import FILES, Event
from rfork.swarm.fetching.agents import ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.schedule import Schedule
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.offering.readers import MAX_READERS_AND_QUEUED
from rfork.swarm.rings import MAX_MESH, Rings

_MAX_COMPLETE_SOURCES = 8
_RECRUIT_SECONDS = 0.05
_SURVEY_SECONDS = 5
_SURVEY_SECONDS_WHEN_IDLE = 0.5
_MAX_GOSSIPED_PEERS = 1024
_MAX_PLACES_LOST = 3
STARVED = 6
"""So many hops stand for no supply at all: relays that only hear from each other count up to it."""


class SeedConnections:
    """The seeds of one fetch. Only the fetching thread uses it."""

    def __init__(
        self,
        manifest: Manifest,
        finder: Finder,
        survey: Survey,
        schedule: Schedule,
        agents: ReaderAgents,
        relay_url: str | None,
        tell: Callable[[SeedConnection, Event | ForkError], None],
    ) -> None:
        self.live: dict[str, SeedConnection] = {}
        self.last_error: ForkError | None = None
        self._manifest = manifest
        self._finder = finder
        self._survey = survey
        self._schedule = schedule
        self._agents = agents
        self._relay_url = relay_url
        self._tell = tell
        self._place_in_rings = relay_url or uuid.uuid4().hex
        self._relays: dict[str, str | None] = {}
        """Those that are known and have not failed, each with its generation if that is known too."""
        self._suppliers: list[str] | None = None
        self._places_lost: Counter[str] = Counter()
        self._met = {finder.own_url}
        self.advanced_at = 0.0
        """When this reader last moved up in a queue."""
        self._recruited_at = 0.0
        self._surveyed_at = time.monotonic()

    @property
    def exhausted(self) -> bool:
        """Whether no seed is left to try."""
        return not self.live and not self._relays and not self._candidates()

    @property
    def hops(self) -> int:
        """To the nearest replica that can still get chunks, while this one is not reading any."""
        each = (0 if source.complete else source.hops + 1 for source in self.live.values())
        return min([*each, STARVED])

    def recruit(self, idle: bool) -> None:
        """Connect to more seeds if there is room, and look for others now and then."""
        now = time.monotonic()
        if self.live and now - self._recruited_at < _RECRUIT_SECONDS:
            return
        self._recruited_at = now
        candidates = self._candidates()
        for candidate in candidates:
            if not candidate.offer.complete:
                self._learn_of(candidate.url, candidate.offer.generation)
            elif self._complete_count < _MAX_COMPLETE_SOURCES:
                self._connect(candidate.url, candidate.offer.generation, True)
        self._recruit_relays()
        if self._survey.finished and now - self._surveyed_at > (
            _SURVEY_SECONDS_WHEN_IDLE if idle else _SURVEY_SECONDS
        ):
            self._survey, self._surveyed_at = self._finder.survey(self._manifest.identity, polls=True), now

    def hear(self, source: SeedConnection, event: Event) -> None:
        """Take in an event. Raises ForkError if the source is no longer of use."""
        if event.generation:
            twin = any(s.generation == event.generation for s in self.live.values() if s is not source)
            if twin or event.generation in self._finder.failed_generations:
                self._forget(source.url)
                return self.release(source)
            source.generation = event.generation
        if event.withdrawn:
            raise ForkError(Reason.WITHDRAWN, "the seed withdrew these weights")
        for url in set(event.peers) - self._met:
            if len(self._met) < _MAX_GOSSIPED_PEERS:
                self._met.add(url)
                self._learn_of(url, None)
                self._finder.gossiped_peers.add(url)
        source.complete = source.complete or bool(event.complete)
        source.hops = source.hops if event.hops is None else event.hops
        if event.ahead is not None and event.ahead < source.ahead:
            source.ahead, self.advanced_at = min(event.ahead, MAX_READERS_AND_QUEUED), time.monotonic()
        source.pacer.rate = event.rate or source.pacer.rate
        if event.placement and source.placement is None:
            if {len(event.placement.addresses), len(event.placement.devices)} != {
                len(self._manifest.storages)
            }:
                raise ForkError(Reason.BAD_RESPONSE, "the seed's addresses do not match its manifest")
            if self._manifest.layout != FILES:
                source.transport = self._agents.choose(source, event.placement)
            source.placement = event.placement
            self._schedule.add(source.name)
        if source.placement is None:
            return
        if max(event.have, default=-1) >= len(self._manifest.chunks):
            raise ForkError(Reason.BAD_RESPONSE, "the seed names a chunk that its manifest lacks")
        digests = self._manifest.digests
        if self._manifest.digests_follow:
            digests.learn(np.asarray(event.have, np.int64), event.digests)
            if source.complete and not digests.known.all():
                raise ForkError(Reason.BAD_RESPONSE, "the seed is complete, but has not given every digest")
        self._schedule.has(source.name, event.have)
        if source.complete:
            self._schedule.has_everything(source.name)
        if source.pacer.rate:
            self._schedule.set_max_rate(source.name, source.pacer.rate)
        if event.stripe:
            self._schedule.set_stripe(source.name, *event.stripe)

    def fail(self, source: SeedConnection, error: ForkError) -> None:
        """Drop a source, and report it unless it is a relay that has merely left."""
        if source.dropped and error.reason is not Reason.DIGEST_MISMATCH:
            return
        if self._deserves_another_try(source, error):
            self.release(source)
            return self._connect(source.url, source.generation, source.complete)
        if error.reason is Reason.WITHDRAWN and not source.complete:
            # Relays come and go all the time, and that is nobody's failure.
            self._finder.failed_generations.add(source.generation or "")
        else:
            self._finder.give_up_on(source.url, source.generation, error, time.monotonic() - source.useful_at)
            self.last_error = error
        self._forget(source.url)
        self.release(source)

    def release(self, source: SeedConnection) -> None:
        """Ask no more of it. Our place there is kept until our reads have ended, so the seed waits for them."""
        source.dropped = True
        self.live.pop(source.name, None)
        self._schedule.drop(source.name)
        if not source.requests:
            source.hang_up()
            self._agents.forget(source)

    def _deserves_another_try(self, source: SeedConnection, error: ForkError) -> bool:
        """Whether it may be this reader that was away. A seed that has gone refuses the next connection."""
        if source.has_lost_its_place(error):
            was_useful = source.useful_at > source.connected_at
            self._places_lost[source.url] = 1 if was_useful else self._places_lost[source.url] + 1
            return self._places_lost[source.url] <= _MAX_PLACES_LOST
        return error.reason is not Reason.DIGEST_MISMATCH and self._finder.pauses.since(source.connected_at)

    def _learn_of(self, relay: str, generation: str | None) -> None:
        if relay not in self._relays and not self._is_live(relay, generation):
            self._relays[relay], self._suppliers = generation, None

    def _forget(self, relay: str) -> None:
        self._relays.pop(relay, None)
        self._suppliers = None

    def _recruit_relays(self) -> None:
        """With no complete seed a few more are kept: any of them may be the one that has an origin."""
        if self._suppliers is None:
            self._suppliers = Rings(self._relays).suppliers_of(self._place_in_rings)
        for url in self._suppliers:
            self._connect(url, self._relays[url], False)
        spare = [s for s in self.live.values() if not s.complete and s.url not in self._suppliers]
        for source in spare if self._complete_count else spare[MAX_MESH:]:
            self.release(source)

    def _candidates(self) -> list[Candidate]:
        return [
            candidate
            for candidate in self._finder.candidates(self._survey, self._manifest.identity)
            if candidate.offer.fingerprint == self._manifest.fingerprint
        ]

    @property
    def _complete_count(self) -> int:
        return sum(source.complete for source in self.live.values())

    def _is_live(self, url: str, generation: str | None) -> bool:
        return any(s.url == url or (generation and s.generation == generation) for s in self.live.values())

    def _connect(self, url: str, generation: str | None, complete: bool) -> None:
        if not self._is_live(url, generation):
            fingerprint, client = self._manifest.fingerprint, self._finder.client
            source = SeedConnection(
                url, generation, complete, fingerprint, self._relay_url, client, self._tell
            )
            self.live[source.name] = source
