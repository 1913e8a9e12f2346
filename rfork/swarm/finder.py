"""Picking out, of what the seeds offer, those offers that a load can use."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import SystemRandom  # vLLM seeds the global generator alike in every replica.
from typing import TypeVar

from rfork.checkpoint import resaved
from rfork.checkpoint.content import Content
from rfork.discovery.base import Discovery
from rfork.discovery.peers import LookUp, Survey
from rfork.discovery.static import DnsSeeds, FixedSeed, is_not_listening
from rfork.errors import Differences, ForkError, Reason
from rfork.net.client import Client
from rfork.payload import Manifest, OfferedNames
from rfork.protocol.configs import SMALL_FILES, is_part_of
from rfork.protocol.identity import ContentNames, Identity, mismatch
from rfork.protocol.messages import FILES, MANIFEST_ROUTE, MAX_MANIFEST_BYTES, STATUS_ROUTE, Offer, Status
from rfork.report.journal import Journal
from rfork.swarm.failures import Failures, Seeker
from rfork.swarm.node import SwarmNode
from rfork.util.pauses import Pauses

_ASKED_AT_FIRST = 64
_ASKED_WHEN_SAMPLING = 4
_OTHER_SEEDS_REPORTED = 3
_FOLLOW_POLL_SECONDS = 1
_LONGEST_HASH_SECONDS = 6 * 3600

_Manifest = TypeVar("_Manifest", bound=Manifest)


@dataclass(frozen=True)
class Candidate:
    """`Candidate` is an offer that matches, and the seed that makes it."""

    url: str
    offer: Offer


class Finder:
    """A finder picks the offers that one search can use out of its surveys, and remembers who has failed it."""

    def __init__(
        self,
        node: SwarmNode,
        journal: Journal,
        content: Content | None = None,
        *,
        only_from: Collection[str] = (),
        also_ask: Collection[str] = (),
        failures: Failures | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """Make a finder.

        Args:
            content: The files that the origin would read. Their names decide whether an offer matches.
            only_from: The seeds to ask, in place of discovery.
            also_ask: Seeds to ask beside those that discovery names.
            failures: Those of the load's earlier searches, which this one adds to.
            check_cancelled: Is called between steps, and ends the search or its transfer by raising.
        """
        self.node = node
        self.journal = journal
        self.content = content
        self.failures = failures or Failures(journal)
        self.check_cancelled = check_cancelled
        self.discovery: Mapping[str, Discovery] = {
            url: FixedSeed(url) for url in only_from
        } or node.peers.discovery
        self.own_url, self.client, self.pauses = node.peers.own_url, node.peers.client, Pauses()
        self.gossiped_peers = set(also_ask)
        """Replicas that seeds have introduced."""
        self.watched: frozenset[str] = frozenset()
        """Peers that every survey asks."""
        self.proven: set[str] = set()
        """Seeds whose bytes have got here, right or wrong."""
        self.failed_generations: set[str] = set()
        self.unverified: list[str] = []
        """Seeds that have only RFork's routes."""
        self._from_dns: set[str] = set()
        self._named: dict[tuple[Discovery, str], list[str]] = {}

    def survey(self, *identities: Identity, sample_peers: bool = False, polls: bool = False) -> Survey:
        """Start asking around for these identities.

        Args:
            sample_peers: Begin with fewer seeds.
            polls: The last survey sought the same, so a planner's last answer will do for a second or so.
        """
        at_first = _ASKED_WHEN_SAMPLING if sample_peers else _ASKED_AT_FIRST
        look_ups = [LookUp("gossiped peers", partial(list, list(self.gossiped_peers)), at_first=at_first)]
        for label, method in self.discovery.items():
            names = self.content.names.for_look_ups() if self.content and method.is_keyed else ()
            others = [ours.named(name) for ours in identities for name in names if name != ours.content]
            sought = (*identities, *others) if method.is_keyed else identities[:1]
            if polls and method.is_keyed and sought:
                asks = {_topic(sought[0]): partial(self._find_again, method, sought)}
            else:
                asks = {_topic(asked): partial(self._find, method, asked) for asked in sought}
            look_ups += [LookUp(label, ask, topic, at_first) for topic, ask in asks.items()]
        return self._survey(look_ups, self.watched)

    def ask(self, urls: Iterable[str]) -> Survey:
        """Start asking only these seeds."""
        return self._survey([], urls)

    def find_complete(self, identity: Identity) -> tuple[list[Candidate], Survey]:
        """Ask around until a seed has all of this payload, or all have answered. Return those that have it."""

        def complete(survey: Survey) -> list[Candidate]:
            return [found for found in self.candidates(survey, identity) if found.offer.complete]

        survey = self.survey(identity).wait(lambda survey: bool(complete(survey)))
        return complete(survey), survey

    def candidates(self, survey: Survey, identity: Identity | None) -> list[Candidate]:
        """Return the matching offers: complete ones first, and among them the least busy."""
        return [found for found in self._matching(survey, identity) if found.offer.sharing is None]

    def readers(self, survey: Survey, identity: Identity | None) -> list[Candidate]:
        """Return the matching offers of processes that are in a shared reading.

        Samples are not enough to mix their ranges with those of our own files.
        """
        ours = self.content.names if self.content and self.content.name else None
        return [
            found
            for found in self._matching(survey, identity)
            if found.offer.sharing and found.offer.sharing.version == 1 and not found.offer.complete
            if ours is None or ours.proves_equal(found.offer.content_names)
        ]

    def can_feed(self, survey: Survey, identity: Identity | None) -> bool:
        """Return whether there is a checkpoint seed, or a shared reading that is worth joining."""
        readers = self.readers(survey, identity) if self.node.settings.shared_reading != "never" else []
        return any(found.offer.complete for found in self.candidates(survey, identity)) or any(
            found.offer.sharing and found.offer.sharing.open for found in readers
        )

    def _matching(self, survey: Survey, identity: Identity | None) -> list[Candidate]:
        found = {
            offer.generation: Candidate(url, offer)  # One seed may answer at two addresses.
            for url, status in survey.statuses.items()
            if identity is not None
            for offer in status.offers_like(identity)
            if offer.generation not in self.failed_generations and not self.differences(identity, offer)
        }
        return sorted(
            SystemRandom().sample(list(found.values()), len(found)),
            key=lambda c: (
                not c.offer.complete,
                -c.offer.bytes if c.offer.layout == FILES else 0,  # Caches grow.
                (c.offer.readers + c.offer.queued) / max(c.offer.max_readers, 1),
            ),
        )

    def hash_could_help(self, survey: Survey, identities: list[Identity]) -> bool:
        """Return whether nothing matches yet, and a seed might once its files and ours have been hashed."""
        if self.content is None or any(self.candidates(survey, identity) for identity in identities):
            return False
        return any(
            self.differences(identity, offer).keys() == {"content"}
            and self.content.might_match(offer.content_names)
            for status in survey.statuses.values()
            for offer in status.offers
            for identity in identities
        )

    def note_mismatches(self, survey: Survey, identities: list[Identity], *, has_origin: bool = True) -> None:
        """Put each near miss into the report, and the nearest few of the seeds that offer something else."""
        seeker = Seeker(
            self.journal.model, self.content.names if self.content else ContentNames(), has_origin
        )
        refusals, matching = [], set()
        for url, status in survey.statuses.items():
            for ours, offer in ((i, offer) for i in identities for offer in status.offers_like(i)):
                if differences := self.differences(ours, offer):
                    error = seeker.why_not(ours, offer, differences)
                    refusals.append((error.reason is Reason.NO_SEED, len(differences), url, error))
                else:
                    matching.add(url)
        nearest: dict[str, ForkError] = {}
        for *_, url, error in sorted(refusals, key=lambda refusal: refusal[:3]):
            nearest.setdefault(url, error)
        others = [url for url, error in nearest.items() if error.reason is Reason.NO_SEED]
        for url, error in nearest.items():
            if url not in matching and (
                error.reason is not Reason.NO_SEED or url in others[:_OTHER_SEEDS_REPORTED]
            ):
                self.failures.add(url, error)

    def differences(self, identity: Identity, offer: Offer) -> Differences:
        """Return what rules the offer out, if anything does."""
        differences, theirs = dict(identity.differences(offer.identity)), offer.content_names
        if (content := self.content) is None:
            return differences
        ours = content.names
        goes_by_name = not content.has_files or (
            ours.samples is None and (ours.commit or "") == theirs.commit
        )
        if goes_by_name and is_part_of(*differences.get(SMALL_FILES, (None, None))):
            del differences[SMALL_FILES]  # Its label or commit stands for the files that it lacks.
        if content.name is None:
            if theirs.formats and ours.formats[0] not in theirs.formats:
                differences["storage_format"] = ours.formats[0], theirs.formats[0]
        elif content.matches(theirs):
            differences.pop("content", None)
        elif "content" not in differences:
            differences["content"] = ours.sha256 or ours.samples, theirs.sha256 or theirs.samples
        if differences.keys() == {resaved.FIELD}:
            return resaved.real_differences(*differences[resaved.FIELD])
        return differences

    def names_after(self, candidate: Candidate) -> OfferedNames:
        """Return the names to offer weights under that were taken from this seed.

        Samples do not show that they are also this replica's files.
        """
        names = candidate.offer.content_names
        if self.content is not None and self.content.names.proves_equal(names):
            names = self.content.names.joined(names)
        pending = candidate.offer.content_names.hashing and names.sha256 is None
        return OfferedNames(names, partial(_await_names, self.client, candidate) if pending else None)

    def give_up_on(self, url: str, generation: str | None, error: ForkError, seconds: float) -> None:
        """Report a seed's failure, and never ask for that publication again."""
        self.failures.add(url, error, seconds)
        if generation is not None:
            self.failed_generations.add(generation)
        if error.reason is Reason.STALLED:
            self.node.peers.note_stall(url, error)

    def manifest_of(self, candidate: Candidate, identity: Identity, kind: type[_Manifest]) -> _Manifest:
        """Fetch and validate a candidate's manifest. It raises ForkError."""
        fingerprint = candidate.offer.fingerprint
        try:
            body = self.client.request(
                "GET",
                candidate.url,
                MANIFEST_ROUTE,
                query={"fingerprint": fingerprint},
                limit=MAX_MANIFEST_BYTES,
            ).checked()
        except ForkError as error:
            if error.reason is Reason.BAD_RESPONSE:
                raise ForkError(Reason.BAD_MANIFEST, f"unusable manifest: {error.detail}") from error
            raise
        manifest = kind.parse(body, fingerprint)
        if differences := self.differences(identity, candidate.offer):
            raise mismatch(differences)
        candidate.offer.identity.check_accepts(manifest.identity)
        if manifest.nbytes != candidate.offer.bytes:
            raise ForkError(Reason.BAD_MANIFEST, "the manifest and the offer differ in size")
        return manifest

    def _survey(self, look_ups: list[LookUp], urls: Iterable[str]) -> Survey:
        return self.node.peers.survey(
            look_ups, urls, rank=self.journal.rank, on_failure=self._note_silence, pauses=self.pauses
        )

    def _find(self, method: Discovery, identity: Identity) -> list[str]:
        urls = self._named[method, _topic(identity)] = method.find(identity)
        if isinstance(method, DnsSeeds):
            self._from_dns.update(urls)
        return urls

    def _find_again(self, method: Discovery, identities: Sequence[Identity]) -> list[str]:
        if (urls := method.find_again(identities)) is not None:
            for identity in identities:
                self._named[method, _topic(identity)] = urls
        return list({url: None for each in identities for url in self._named.get((method, _topic(each)), ())})

    def _note_silence(self, source: str, error: ForkError, seconds: float) -> None:
        if source in self._from_dns and is_not_listening(error):  # A pod that starts beside this one.
            error = ForkError(Reason.NO_SEED, "nothing listens there yet")
        self.failures.add(source, error, seconds)
        if error.reason is Reason.UNVERIFIED_SEED and source not in self.unverified:
            self.unverified.append(source)


def _topic(identity: Identity) -> str:
    return f"{identity.key} {identity.content}"


def _await_names(client: Client, candidate: Candidate) -> ContentNames:
    """Learn the hash from the seed that is working it out, so that storage is not read once more."""
    deadline, names = time.monotonic() + _LONGEST_HASH_SECONDS, candidate.offer.content_names
    with suppress(ForkError):
        while names.hashing and time.monotonic() < deadline:
            offers = client.request("GET", candidate.url, STATUS_ROUTE).parsed(Status).offers
            same = (o.content_names for o in offers if o.fingerprint == candidate.offer.fingerprint)
            if (names := next(same, ContentNames())).hashing:
                time.sleep(_FOLLOW_POLL_SECONDS)
    return names
