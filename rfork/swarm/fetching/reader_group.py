"""The peers of a shared reading: finding them, and keeping what each has said."""

import math
import time
from collections.abc import Iterable

import numpy as np

from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason
from rfork.net.addresses import split_url
from rfork.payload import Integers
from rfork.payload.chunks import Mask, as_hex
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Event, Position
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.transfer import Contradiction, Transfer
from rfork.swarm.fetching.turns import ReaderState
from rfork.swarm.fetching.window import Window, outline_of
from rfork.swarm.finder import Candidate
from rfork.swarm.offering.publication import Publication
from rfork.util.backoff import Backoff

_REQUEST_SECONDS = 0.05
_MOST_REQUEST_BYTES = 64 << 20


def packed(needs: Mask) -> str:
    """Return a bit for each chunk, as an event holds them."""
    return np.packbits(needs).tobytes().hex()


class Member:
    """A member is another process that a shared reading takes chunks from: a co-reader, or a seed that has them all."""

    def __init__(self, peer: SeedConnection, name: str, host: str, window: Window) -> None:
        self.peer, self.name, self.host = peer, name, host
        self.is_seed = peer.complete
        self.heard = False
        self.position: Position | None = None
        """Only a co-reader has one."""
        self.co_readers: set[str] = set()
        """Those that it takes turns with."""
        self.rate: float | None = None
        """Bytes a second of one request."""
        self.awaited_since: float | None = None
        """Since when it has shown no progress, though we wait for it."""
        self.delay = 0.0
        """Seconds that we have spent on nothing but waiting for it."""
        self.stalled = self.too_slow = False
        self._window = window
        self._needs, self._had, self._claims, self._refused = np.zeros((4, len(window.needs)), bool)
        self._offsets = self._common = np.zeros(1, np.int64)

    @property
    def takes_turns(self) -> bool:
        """Return whether turns are left to it, and chunks kept for it."""
        return self.position is not None and not (self.stalled or self.too_slow)

    @property
    def is_done(self) -> bool:
        """Return whether it needs nothing more, and stays only for the others."""
        return self.position is not None and self.position.chunk == len(self._needs)

    @property
    def claimed_bytes(self) -> int:
        """Return the bytes that it is fetching from the origin, or from another host."""
        return int(self._window.manifest.chunks.length[self._claims].sum())

    @property
    def request_bytes(self) -> int:
        """Return how much to ask of it at once."""
        # The first chunks may come in a burst, above the rate that it allows.
        rate = min(self.rate or 0, self.peer.pacer.rate or math.inf)
        by_rate = min(int(rate * _REQUEST_SECONDS), _MOST_REQUEST_BYTES)
        return max(by_rate, self._window.manifest.chunk_size)

    def hear(self, event: Event) -> None:
        """Take in what the peer says. It raises ForkError if the event does not fit the manifest."""
        count, position = len(self._needs), event.position
        listed = position.claims + position.refused if position else []
        if max(listed, default=-1) >= count or (position and position.chunk > count):
            raise ForkError(Reason.BAD_RESPONSE, "the peer names a chunk that its manifest lacks")
        if event.needs is not None:
            self._learn_needs(event.needs)
        if event.fellows is not None:
            self.co_readers = set(event.fellows)
        self._had[event.have] = True
        if event.have or (position and self.position and position.chunk > self.position.chunk):
            self.awaited_since, self.stalled = None, False
        if position and not self.is_seed and len(self._offsets) > count:
            self.position = position
            for mask, ids in ((self._claims, position.claims), (self._refused, position.refused)):
                mask[:] = False
                mask[ids] = True
        self.heard = True

    def has(self, ids: Integers) -> Mask:
        """Return which of these chunks can be asked of it now."""
        if self.is_seed:
            return self._window.manifest.digests.known[ids] & (self.peer.placement is not None)
        kept_from = self.position.kept_from if self.position else len(self._had)
        has: Mask = self._had[ids] & (ids >= kept_from)
        return has & ~np.isin(ids, list(self.peer.overwritten)) if self.peer.overwritten else has

    def forgive(self) -> None:
        """Forget the time that we have waited for it, which was not its fault."""
        self.delay, self.stalled, self.too_slow = 0, False, False

    def state(self, ids: Integers) -> ReaderState:
        """Return its part in the turns for these chunks."""
        nothing = np.zeros(len(ids), bool)
        if not (self.takes_turns and self.position):
            return ReaderState(self.name, self.host, self.has(ids), nothing, nothing, nothing)
        # Readers of one group are within a window of each other.
        ahead = self._offsets[ids] - self._offsets[self.position.chunk]
        wants = self._needs[ids] & ~self._had[ids] & (ahead >= 0) & (ahead < 2 * self._window.span)
        reads = ~self._refused[ids] & self.position.reads
        return ReaderState(self.name, self.host, self.has(ids), self._claims[ids], wants, reads)

    def first_needed(self) -> int:
        """Return the next chunk that it needs of those that we do."""
        index = np.searchsorted(self._common, self.position.chunk if self.position else len(self._needs))
        return int(self._common[min(int(index), len(self._common) - 1)])

    def note_rate(self, nbytes: int, seconds: float) -> None:
        """Update the peer's rate after a request that has succeeded. The harmonic mean forgets a burst at once."""
        rate = nbytes / max(seconds, 1e-6)
        self.rate = 2 / (1 / (self.rate or rate) + 1 / rate)

    def _learn_needs(self, digits: str) -> None:
        count = len(self._needs)
        if len(digits) != 2 * -(-count // 8):
            raise ForkError(Reason.BAD_RESPONSE, "the peer's needs do not fit its manifest")
        self._needs = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), count=count).astype(bool)
        self._offsets = np.concatenate([[0], np.cumsum(self._window.manifest.chunks.length * self._needs)])
        self._common = np.append(np.flatnonzero(self._needs & self._window.needs), count)


MAX_CO_READERS = 128
_MAX_SEEDS = 4
_MAX_GOSSIPED_PEERS = 1024
_FIRST_SURVEY_PAUSE = 1.25
_LONGEST_SURVEY_PAUSE = 6
_SETTLING_SECONDS = 3


class ReaderGroup:
    """A reader group is the processes that read one checkpoint together, and the seeds that supply them.

    It is not thread-safe.
    """

    def __init__(self, window: Window, identity: Identity, transfer: Transfer) -> None:
        self.members: dict[SeedConnection, Member] = {}
        self.outline = outline_of(window.manifest)
        self.known_seeds: set[str] = set()
        """The fingerprints of manifests whose digests have been learnt."""
        self._window = window
        self._identity = identity
        self._transfer, self._finder = transfer, transfer.finder
        # Whatever verifies against a whole seed's digests is that seed's bytes, under any name.
        self._has_every_digest = bool(window.manifest.digests.known.all())
        self._publication: Publication | None = None
        self._surveys: list[Survey] = []
        self._met: set[str] = set()
        self._surveying = Backoff(_FIRST_SURVEY_PAUSE, _LONGEST_SURVEY_PAUSE)
        self._settled_by = 0.0

    @property
    def seeds(self) -> list[Member]:
        """Return the members that have every chunk."""
        return [member for member in self.members.values() if member.is_seed]

    @property
    def co_readers(self) -> list[Member]:
        """Return the members that are reading too."""
        return [member for member in self.members.values() if not member.is_seed]

    @property
    def is_settled(self) -> bool:
        """Return whether we know who else there is, and they know of us, so that no two take the same turn.

        Each reader offers first and looks second, so of two that start at once, one sees the other.
        """
        if self._settled_by and not self._surveys and all(member.heard for member in self.members.values()):
            own = {self._publication.generation} if self._publication else set()
            known = own | self._met | self._finder.failed_generations
            if all(own <= member.co_readers <= known or member.is_done for member in self.co_readers):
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
        if self._surveying.is_due:
            self._survey()
        for survey in list(self._surveys):
            if survey.finished:
                self._surveys.remove(survey)
            co_readers = self._finder.readers(survey, self._identity)
            for candidate in (*self._finder.candidates(survey, self._identity), *co_readers):
                self._consider(candidate, split_url(survey.statuses[candidate.url].url)[0])

    def hear(self, peer: SeedConnection, event: Event) -> None:
        """Take in what a peer says. It raises ForkError if the peer is of no more use."""
        member = self.members[peer]
        if event.generation not in (None, member.name):
            raise ForkError(Reason.WITHDRAWN, "the seed withdrew these weights")
        self._ask(url for url in event.peers if url not in self._finder.gossiped_peers)
        member.hear(event)
        self._learn(event.have, event.digests)

    def remove(self, peer: SeedConnection) -> None:
        """Forget a peer that the transfer has released."""
        del self.members[peer]
        for other in self.members.values():  # The turns have changed.
            other.awaited_since = None

    def note_failure(self, peer: SeedConnection, error: ForkError, *, may_reconnect: bool) -> None:
        """Look for a replacement of a peer that has failed, where there may be one."""
        if may_reconnect:  # A peer that has really gone does not answer the next survey.
            self._met.discard(peer.generation or "")
            if peer.complete:
                self._transfer.last_error = error.detached()
                self._finder.gossiped_peers.add(peer.url)  # So that the report has its silence.
            return self._look_again()
        if peer.complete:
            for member in self.co_readers:  # It was the seed that kept them waiting.
                member.forgive()
        # A reader that withdraws may have finished, and be a seed by now.
        if (peer.complete or error.reason is Reason.WITHDRAWN) and not self.seeds:
            self._look_again()

    def _look_again(self) -> None:
        self._settled_by = time.monotonic() + _SETTLING_SECONDS
        self._survey()

    def _survey(self) -> None:
        self._surveys.append(self._finder.survey(self._identity))
        self._surveying.next_pause()

    def _ask(self, urls: Iterable[str]) -> None:
        gossiped_peers = self._finder.gossiped_peers
        strangers = set(urls) - {self._finder.own_url, *(peer.url for peer in self.members)}
        if strangers and len(gossiped_peers) < _MAX_GOSSIPED_PEERS:
            gossiped_peers |= strangers
            self._surveys.append(self._finder.ask(strangers))

    def _consider(self, candidate: Candidate, host: str) -> None:
        offer, finder = candidate.offer, self._finder
        if offer.complete:
            has_room = len(self.seeds) < _MAX_SEEDS
        else:
            fits = offer.sharing is not None and offer.sharing.outline == self.outline
            has_room = fits and len(self.co_readers) < MAX_CO_READERS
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
        peer = self._transfer.connect(
            candidate.url, offer.generation, offer.fingerprint, complete=offer.complete, relay_url=relay_url
        )
        self.members[peer] = Member(peer, offer.generation, host, self._window)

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
