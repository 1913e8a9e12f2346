"""Asking seeds what they offer, all at once, so that a silent one delays no other."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import SystemRandom  # vLLM seeds the global generator alike in every replica.

from rfork.checkpoint.content import Content
from rfork.discovery import Discovery
from rfork.errors import Differences, ForkError, Reason
from rfork.net.client import Client
from rfork.payload.identity import ContentNames, Identity, mismatch
from rfork.payload.names import OfferedNames
from rfork.protocol.messages import MANIFEST_ROUTE, MAX_MANIFEST_BYTES, STATUS_ROUTE, Offer, Status
from rfork.report import Journal
from rfork.settings import Settings
from rfork.weights.manifest import Manifest

_MAX_ASKED_OF_ONE_WAY = 64
_FOLLOW_POLL_SECONDS = 1
_LONGEST_HASH_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Candidate:
    url: str
    offer: Offer


class Finder:
    """Lasts for one load, and remembers who has failed it."""

    def __init__(
        self,
        discovery: Mapping[str, Discovery],
        settings: Settings,
        journal: Journal,
        own_url: str | None = None,
        content: Content | None = None,
    ) -> None:
        """With `content`, its names decide whether an offer's content matches."""
        self.content = content
        self.discovery = discovery
        self.settings = settings
        self.journal = journal
        self.own_url = own_url
        self.client = Client(settings.security, settings.stall_timeout)
        self.acquaintances: set[str] = set()
        """Replicas that seeds have introduced."""
        self.silent: set[str] = set()
        """Sources that have cost a time-out. They are asked again, but not waited for."""
        self.asking_again: set[str] = set()
        self.failed_generations: set[str] = set()

    def survey(self, *identities: Identity) -> "Survey":
        return Survey(self, identities)

    def differences(self, identity: Identity, offer: Offer) -> Differences:
        """What rules the offer out, if anything does."""
        differences, theirs = dict(identity.differences(offer.identity)), offer.content_names
        if (content := self.content) is None:
            return differences
        ours = content.names
        if theirs == ContentNames() and "content" not in differences:
            return differences  # A mirror of the first release passes on the manifest's name alone.
        if content.name is None:
            if theirs.formats and ours.formats[0] not in theirs.formats:
                differences["storage_format"] = ours.formats[0], theirs.formats[0]
        elif content.matches(theirs):
            differences.pop("content", None)
        elif "content" not in differences:
            differences["content"] = ours.sha256 or ours.samples, theirs.sha256 or theirs.samples
        return differences

    def naming_after(self, candidate: Candidate) -> OfferedNames:
        """For weights taken from this seed. Samples do not show that they are also this replica's files."""
        names = candidate.offer.content_names
        if self.content is not None and self.content.names.proves_equal(names):
            names = self.content.names.joined(names)
        pending = candidate.offer.content_names.hashing and names.sha256 is None
        return OfferedNames(names, partial(_await_names, self.client, candidate) if pending else None)

    def give_up_on(self, url: str, generation: str | None, error: ForkError, seconds: float) -> None:
        self.journal.passed_over(url, error, seconds)
        if generation is not None:
            self.failed_generations.add(generation)
        if error.reason is Reason.STALLED:
            self.silent.add(url)

    def manifest_of(self, candidate: Candidate, identity: Identity) -> Manifest:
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
        manifest = Manifest.parse(body, fingerprint)
        if differences := self.differences(identity, candidate.offer):
            raise mismatch(differences)
        candidate.offer.identity.check_accepts(manifest.identity)
        if manifest.nbytes != candidate.offer.bytes:
            raise ForkError(Reason.BAD_MANIFEST, "the manifest and the offer differ in size")
        return manifest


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


class Survey:
    """One round of questions. Answers keep arriving after `wait` has returned."""

    def __init__(self, finder: Finder, identities: Iterable[Identity]) -> None:
        self._finder = finder
        self._identities = list(identities)
        self._changed = threading.Condition()
        self._statuses: dict[str, Status] = {}
        self._asked = {finder.own_url}
        self._awaited = 0
        # A look-up, the seed that it names, and that seed's sibling each have their own time-out.
        self._deadline = time.monotonic() + 3 * finder.settings.stall_timeout
        self._probe_all(list(finder.acquaintances))
        for label, way in finder.discovery.items():
            self._start(label, partial(self._look_up, way, self._identities), f"look-up in {label}")
            for name in finder.content.names.for_look_ups() if finder.content and way.is_keyed else ():
                others = [identity.named(name) for identity in self._identities if identity.content != name]
                self._start(label, partial(self._look_up, way, others), f"look-up of {name} in {label}")

    @property
    def statuses(self) -> dict[str, Status]:
        with self._changed:
            return dict(self._statuses)

    @property
    def finished(self) -> bool:
        return self._awaited == 0 or time.monotonic() > self._deadline

    def wait(self, for_complete: Identity | None = None) -> "Survey":
        """Until all have answered, or until one has offered the whole of `for_complete`."""

        def enough() -> bool:
            return self.finished or any(c.offer.complete for c in self.candidates(for_complete))

        with self._changed:
            self._changed.wait_for(enough, self._deadline - time.monotonic())
        return self

    def candidates(self, identity: Identity | None) -> list[Candidate]:
        """Complete ones first, and among them the least busy."""
        found = {
            offer.generation: Candidate(url, offer)  # One seed may answer at two addresses.
            for url, status in self.statuses.items()
            for offer in status.offers
            if identity is not None
            and offer.generation not in self._finder.failed_generations
            and not self._finder.differences(identity, offer)
        }
        return sorted(
            SystemRandom().sample(list(found.values()), len(found)),
            key=lambda c: (
                not c.offer.complete,
                (c.offer.readers + c.offer.queued) / max(c.offer.max_readers, 1),
            ),
        )

    def hash_could_help(self) -> bool:
        """Whether nothing matches yet, and a seed might once its files and ours have been hashed."""
        finder = self._finder
        if finder.content is None or any(map(self.candidates, self._identities)):
            return False
        return any(
            finder.differences(identity, offer).keys() == {"content"}
            and finder.content.might_match(offer.content_names)
            for status in self.statuses.values()
            for offer in status.offers
            for identity in self._identities
        )

    def note_mismatches(self) -> None:
        """Put each seed's nearest offer into the report."""
        for url, status in self.statuses.items():
            each = (self._finder.differences(ours, o) for ours in self._identities for o in status.offers)
            if nearest := min(each, key=len, default=None):
                self._finder.journal.passed_over(url, mismatch(nearest))

    def _start(self, source: str, ask: Callable[[], None], task: str) -> None:
        """`task` tells a fixed seed's look-up, which cannot fail, from the question put to that seed."""
        finder = self._finder
        awaited = task not in finder.silent
        with self._changed:
            if task in finder.asking_again:
                return
            self._awaited += awaited
            if not awaited:
                finder.asking_again.add(task)

        def run() -> None:
            started = time.monotonic()
            try:
                ask()
                finder.silent.discard(task)
            except ForkError as error:
                finder.give_up_on(source, None, error, time.monotonic() - started)
                if time.monotonic() - started > 0.9 * finder.settings.stall_timeout:
                    finder.silent.add(task)
            finally:
                finder.asking_again.discard(task)
                with self._changed:
                    self._awaited -= awaited
                    self._changed.notify_all()

        threading.Thread(target=run, name="rfork-survey", daemon=True).start()

    def _look_up(self, way: Discovery, identities: list[Identity]) -> None:
        for identity in identities:
            self._probe_all(way.find(identity))

    def _probe_all(self, urls: list[str]) -> None:
        if len(urls) > _MAX_ASKED_OF_ONE_WAY:
            urls = SystemRandom().sample(urls, _MAX_ASKED_OF_ONE_WAY)
        for url in urls:
            self._probe(url, follow_sibling=True)

    def _probe(self, url: str, follow_sibling: bool) -> None:
        with self._changed:
            if url not in self._asked:
                self._asked.add(url)
                self._start(url, partial(self._ask_status, url, follow_sibling), url)

    def _ask_status(self, url: str, follow_sibling: bool) -> None:
        response = self._finder.client.request("GET", url, STATUS_ROUTE)
        if response.status == 404:
            raise ForkError(
                Reason.UNVERIFIED_SEED, "it serves no rfork manifest, so its bytes cannot be checked"
            )
        status = response.parsed(Status)
        rank = self._finder.journal.report.rank
        if follow_sibling and rank < len(status.siblings) and status.siblings[rank] not in (None, status.url):
            self._probe(status.siblings[rank] or "", follow_sibling=False)
        if status.url != self._finder.own_url:
            with self._changed:
                self._statuses[url] = status
