"""The peers of a shared reading: finding them, hearing from them and dropping them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, Reason
from rfork.net.addresses import split_url
from rfork.payload.chunks import as_hex
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Event
from rfork.swarm.fetching.agents import ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.offering.publication import Publication
from rfork.swarm.sharing.peer import Peer
from rfork.swarm.sharing.window import Window, outline_of

MAX_FELLOWS = 128
_MAX_SEEDS = 4
_MAX_RETRIES = 3
_MAX_GOSSIPED_PEERS = 1024
_FIRST_SURVEY_PAUSE = 1
_LONGEST_SURVEY_PAUSE = 5
_SETTLING_SECONDS = 3


class Contradiction(ForkError):
    """Two sources that were shown to hold the same bytes do not. What was read so far may be of either."""


class ReaderGroup:
    """The processes that read one checkpoint together, and the seeds that supply them. It is not thread-safe."""

    def __init__(
        self,
        window: Window,
        identity: Identity,
        finder: Finder,
        agents: ReaderAgents,
        tell: Callable[[SeedConnection, Event | ForkError], None],
    ) -> None:
        self.peers: dict[SeedConnection, Peer] = {}
        self.last_error: ForkError | None = None
        self.outline = outline_of(window.manifest)
        self.known_seeds: set[str] = set()
        """The fingerprints of manifests whose digests have been learnt."""
        self._window = window
        self._identity = identity
        self._finder = finder
        self._agents = agents
        self._tell = tell
        # Whatever verifies against a whole seed's digests is that seed's bytes, under any name.
        self._has_every_digest = bool(window.manifest.digests.known.all())
        self._publication: Publication | None = None
        self._surveys: list[Survey] = []
        self._met: set[str] = set()
        self._retries: Counter[str] = Counter()
        self._pause = _FIRST_SURVEY_PAUSE
        self._survey_due = self._settled_by = 0.0

    @property
    def seeds(self) -> list[Peer]:
        """Those that have every chunk."""
        return [peer for peer in self.peers.values() if peer.is_seed]

    @property
    def fellows(self) -> list[Peer]:
        """Those that are reading too."""
        return [peer for peer in self.peers.values() if not peer.is_seed]

    @property
    def is_settled(self) -> bool:
        """Whether we know who else there is, and they know of us, so that no two take the same turn.

        Each reader offers first and looks second, so of two that start at once, one sees the other.
        """
        if self._settled_by and not self._surveys and all(peer.heard for peer in self.peers.values()):
            own = {self._publication.generation} if self._publication else set()
            known = own | self._met | self._finder.failed_generations
            if all(own <= peer.fellows <= known or peer.is_done for peer in self.fellows):
                self._settled_by = 0
        return time.monotonic() > self._settled_by

    def begin(self, publication: Publication | None) -> None:
        """Call once our own chunks are on offer."""
        self._publication = publication
        self._look_again()
        if seeder := self._finder.node.seeder:
            self._ask(filter(None, seeder.siblings))

    def recruit(self) -> None:
        """Connect to whoever has turned up, and look for others now and then."""
        if self._publication:
            readers = [reader for reader in self._publication.readers.admitted if reader.id not in self._met]
            self._met.update(reader.id for reader in readers)
            self._ask(filter(None, (reader.relay_url for reader in readers)))
        if time.monotonic() > self._survey_due:
            self._survey()
        for survey in list(self._surveys):
            if survey.finished:
                self._surveys.remove(survey)
            fellows = self._finder.readers(survey, self._identity)
            for candidate in (*self._finder.candidates(survey, self._identity), *fellows):
                self._consider(candidate, split_url(survey.statuses[candidate.url].url)[0])

    def hear(self, source: SeedConnection, news: Event | ForkError) -> None:
        """Take in what a peer says. Raises Contradiction."""
        if peer := self.peers.get(source):
            try:
                if isinstance(news, ForkError):
                    raise news
                self._hear(peer, news)
            except ForkError as error:
                self.fail(peer, error)
                if isinstance(error, Contradiction):
                    raise

    def fail(self, peer: Peer, error: ForkError) -> None:
        """Drop a peer, and report it unless it is a reader that has merely left."""
        source = peer.source
        if source.dropped:
            return
        was_away = source.has_lost_its_place(error) or self._finder.pauses.since(source.connected_at)
        if (
            was_away
            and error.reason is not Reason.DIGEST_MISMATCH
            and self._retries[peer.name] < _MAX_RETRIES
        ):
            # It may be this reader that was paused. A peer that has gone does not answer the next survey.
            self._retries[peer.name] += 1
            self._met.discard(peer.name)
            self.release(peer)
            if peer.is_seed:
                self.last_error = error.detached()
                self._finder.gossiped_peers.add(source.url)  # So that the report has its silence.
            return self._look_again()
        if peer.is_seed or error.reason is not Reason.WITHDRAWN:
            self._finder.give_up_on(source.url, peer.name, error, time.monotonic() - source.useful_at)
            self.last_error = error.detached()
        self.release(peer)
        if peer.is_seed:
            for fellow in self.fellows:  # It was the seed that kept them waiting.
                fellow.forgive()
        # A reader that withdraws may have finished, and be a seed by now.
        if (peer.is_seed or error.reason is Reason.WITHDRAWN) and not self.seeds:
            self._look_again()

    def release(self, peer: Peer) -> None:
        """Ask no more of a peer. Our place there is kept until our reads have ended, so it waits for them."""
        source = peer.source
        source.dropped = True
        if not source.requests:
            self._agents.forget(source)
            source.hang_up()
        if self.peers.pop(source, None):
            for other in self.peers.values():  # The turns have changed.
                other.awaited_since = None

    def _look_again(self) -> None:
        self._settled_by = time.monotonic() + _SETTLING_SECONDS
        self._survey()

    def _survey(self) -> None:
        self._surveys.append(self._finder.survey(self._identity))
        self._survey_due = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_SURVEY_PAUSE)

    def _ask(self, urls: Iterable[str]) -> None:
        gossiped_peers = self._finder.gossiped_peers
        strangers = set(urls) - {self._finder.own_url, *(source.url for source in self.peers)}
        if strangers and len(gossiped_peers) < _MAX_GOSSIPED_PEERS:
            gossiped_peers |= strangers
            self._surveys.append(self._finder.ask(strangers))

    def _consider(self, candidate: Candidate, host: str) -> None:
        offer, finder = candidate.offer, self._finder
        if offer.complete:
            has_room = len(self.seeds) < _MAX_SEEDS
        else:
            fits = offer.sharing is not None and offer.sharing.outline == self.outline
            has_room = fits and len(self.fellows) < MAX_FELLOWS
        same_bytes = self._has_every_digest or self._window.names.names.proves_equal(offer.content_names)
        if offer.generation in self._met or not (has_room and same_bytes):
            return
        self._met.add(offer.generation)
        try:
            if offer.complete and offer.fingerprint not in self.known_seeds:
                self._learn_digests(candidate)
        except ForkError as error:
            finder.give_up_on(candidate.url, offer.generation, error, 0)
            if isinstance(error, Contradiction):
                raise
            return
        relay_url = finder.own_url if self._publication else None
        source = SeedConnection(
            candidate.url,
            offer.generation,
            offer.complete,
            offer.fingerprint,
            relay_url,
            finder.client,
            self._tell,
        )
        self.peers[source] = Peer(source, offer.generation, host, self._window)

    def _learn_digests(self, seed: Candidate) -> None:
        manifest = self._finder.manifest_of(seed, self._identity, type(self._window.manifest))
        if outline_of(manifest) != self.outline:
            raise ForkError(Reason.TENSOR_MISMATCH, "the seed's tensors are not those that are being read")
        known = np.flatnonzero(manifest.digests.known)
        self._learn(known.tolist(), as_hex(manifest.digests.values[known]))
        self.known_seeds.add(seed.offer.fingerprint)

    def _learn(self, ids: list[int], digits: str) -> None:
        try:
            self._window.manifest.digests.learn(np.asarray(ids, np.int64), digits)
        except ForkError as error:
            if error.reason is Reason.DIGEST_MISMATCH and not self._has_every_digest:
                raise Contradiction(
                    error.reason, "two readers of the same files got different bytes"
                ) from None
            raise

    def _hear(self, peer: Peer, event: Event) -> None:
        source, manifest = peer.source, self._window.manifest
        if event.withdrawn or event.generation not in (None, peer.name):
            raise ForkError(Reason.WITHDRAWN, "the seed withdrew these weights")
        self._ask(url for url in event.peers if url not in self._finder.gossiped_peers)
        source.pacer.rate = event.rate or source.pacer.rate
        if (placement := event.placement) and source.placement is None:
            expected = len(manifest.chunks if placement.by_chunk else manifest.storages)
            if {len(placement.addresses), len(placement.devices)} != {expected}:
                raise ForkError(Reason.BAD_RESPONSE, "the seed's addresses do not match its manifest")
            source.transport = self._agents.choose(source, placement)
            source.placement = placement
        if source.placement is None and (event.have or event.position):
            raise ForkError(Reason.BAD_RESPONSE, "the peer names chunks before it has said where they lie")
        peer.hear(event)
        self._learn(event.have, event.digests)
