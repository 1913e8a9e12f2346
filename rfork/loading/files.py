"""Signed sets of files as the sink of a load. Not having one costs only time."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from rfork.caches.file_set import FileSet
from rfork.caches.key import CacheKey
from rfork.caches.manifest import FileManifest
from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason
from rfork.loading.load import Sink, load
from rfork.loading.search import LoadRequest, Search
from rfork.loading.sources import LiveSeeds
from rfork.payload import Payload
from rfork.payload.segment import HostBuffer
from rfork.protocol.identity import Identity
from rfork.report.journal import CacheJournal
from rfork.settings import Settings
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.util import threads


@dataclass
class FilesSink(Sink[FileManifest]):
    """This sink is host memory for one set of files. Nothing reaches a disk until the caller installs `files`."""

    identity: Identity
    key: CacheKey
    pack: Callable[[], FileSet] | None = None
    """Gives the set once the origin has made it. Without it, the load waits for no peer's origin."""
    also_ask: Collection[str] = ()
    """Seeds that discovery may not name."""
    only_from: Sequence[str] = ()
    """The seeds to ask, in place of discovery."""
    files: FileSet | None = field(default=None, init=False)
    """Once they have been forked, and checked against their signature."""
    kind = FileManifest

    def request(self) -> LoadRequest:
        return LoadRequest(
            self.identity, waits=self.pack is not None, also_ask=self.also_ask, only_from=self.only_from
        )

    def allocate(self, manifest: FileManifest) -> list[HostBuffer]:
        self._arriving = FileSet(manifest, self.key)
        return [self._arriving.buffer]

    def commit(self, search: Search[FileManifest]) -> None:
        _ = self._arriving.contents
        self.files = self._arriving

    def describe(self) -> Payload:
        if self.pack is None:
            raise ForkError(Reason.INCOMPLETE, "there are no files to offer")
        return self.pack().payload()


def fetch_files(sink: FilesSink, node: SwarmNode, journal: CacheJournal) -> Publication | None:
    """Fill `sink.files` from a peer that has the set now, and offer it here too. It raises ForkError if none has."""
    return load(sink, [LiveSeeds()], node, journal).publish()


def as_cache_miss(failure: ForkError) -> ForkError:
    """Reword the failure of a load for a set of files, where another model's set is no near miss."""
    if failure.reason is Reason.IDENTITY_MISMATCH and "cache_key" in failure.differences:
        return ForkError(Reason.NO_CACHE_KEY, "a peer has them, but signs with another cache key")
    if failure.reason is Reason.NO_SEED or failure.differences.keys() & {"files", "weights_version"}:
        return ForkError(Reason.NO_SEED, "no peer has them")
    return failure.detached()


# For files that can be had otherwise: in all, and then for each further set.
_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS = 3, 0.5
_MAX_MANIFESTS = 64


class FileSearch:
    """`FileSearch` takes sets of files in a process that offers none, and waits for nobody to make them.

    A peer that is silent is waited for once, however many sets are sought. Failures are ForkErrors.
    """

    def __init__(self, settings: Settings) -> None:
        self.key = CacheKey.of(settings)
        self._node = SwarmNode(settings, listen=False)
        self._finder = Finder(self._node, CacheJournal("files"))
        self._patience: float = _PATIENCE_SECONDS

    def fetch(self, identity: Identity, *, is_needed: bool) -> tuple[FileSet, dict[str, int]]:
        """Return the set, and the bytes that each seed sent. Unless it `is_needed`, silence is not sat out."""
        survey = self._finder.survey(identity)
        urls = [candidate.url for candidate in self._await(survey, identity, is_needed)]
        journal = CacheJournal("files")
        fetch_files(sink := FilesSink(identity, self.key, only_from=urls), self._node, journal)
        return cast(FileSet, sink.files), journal.report.seeds

    def manifests(self, identity: Identity, *, is_needed: bool) -> list[FileManifest]:
        """Return the manifests of the sets that peers offer, each with its signature checked."""
        survey = self._finder.survey(identity)
        self._await(survey, identity, is_needed)
        self._wait_a_little(survey, lambda _: False)
        candidates = self._candidates(survey, identity)
        # One of each content first, so that a crowd hides none.
        firsts = {candidate.offer.identity.content: candidate.url for candidate in candidates}
        candidates.sort(key=lambda candidate: firsts[candidate.offer.identity.content] != candidate.url)

        def read(index: int) -> FileManifest:
            manifest = self._finder.manifest_of(candidates[index], identity, FileManifest)
            manifest.check_signature(self.key)
            return manifest

        count = min(len(candidates), _MAX_MANIFESTS)
        answers = threads.ask_each(range(count), read, self._node.settings.stall_timeout)
        failures = {candidates[i].url: why for i, why in answers.items() if isinstance(why, ForkError)}
        for url, why in failures.items():
            if why.reason is Reason.STALLED:
                self._node.peers.note_stall(url, why)
        if manifests := [answer for answer in answers.values() if isinstance(answer, FileManifest)]:
            return manifests
        raise next(iter(failures.values()))

    def close(self) -> None:
        """Give back what a planner has leased."""
        self._node.close()

    def _await(self, survey: Survey, identity: Identity, is_needed: bool) -> list[Candidate]:
        def has_one(survey: Survey) -> bool:
            return bool(self._candidates(survey, identity))

        if is_needed:
            survey.wait(has_one)
        else:
            self._wait_a_little(survey, has_one)
        if candidates := self._candidates(survey, identity):
            return candidates
        for status in survey.statuses.values():
            if any(identity.differences(o.identity).keys() == {"cache_key"} for o in status.file_offers):
                raise ForkError(Reason.NO_CACHE_KEY, "a peer has them, but signs with another cache key")
        for source, error in (survey.failures | self._node.peers.stalled).items():
            raise ForkError(error.reason, f"{source}: {error.detail}")
        raise ForkError(Reason.NO_SEED, "no peer has them")

    def _wait_a_little(self, survey: Survey, enough: Callable[[Survey], bool]) -> None:
        started = time.monotonic()
        with suppress(ForkError):
            threads.within(max(self._patience, _LEAST_PATIENCE_SECONDS), lambda _: survey.wait(enough))
        self._patience -= time.monotonic() - started

    def _candidates(self, survey: Survey, identity: Identity) -> list[Candidate]:
        found = self._finder.candidates(survey, identity)
        return [each for each in found if each.offer.complete and each.url not in self._node.peers.stalled]
