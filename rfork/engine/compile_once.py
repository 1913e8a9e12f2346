"""One rank's compile caches: fetched while the weights move, else waited for, else compiled and offered."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from rfork.caches.cache import Cache
from rfork.caches.file_set import FileSet, Growth, pack
from rfork.caches.install import install
from rfork.caches.key import CacheKey
from rfork.errors import ForkError, Reason
from rfork.loading.files import FilesSink, as_cache_miss, fetch_files
from rfork.loading.load import Load, load, offer
from rfork.loading.sources import LiveSeeds, Origin
from rfork.protocol.identity import Identity
from rfork.report import CacheOutcome
from rfork.report.journal import CacheJournal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.util import threads
from rfork.util.ranks import Ranks
from rfork.weights.inspecting import attempt, inspecting

_DRAIN_SECONDS = 10
_POLL_SECONDS = 0.1
# Most of what requests compile, the first ones do.
_LOOK_SECONDS, _LOOK_SECONDS_LATER, _EARLY_SECONDS = 1, 30, 300


class CompileOnce:
    """`CompileOnce` fetches one rank's compile caches, or waits for a peer that compiles, or offers the rank's own.

    Nothing here stops a start: whatever fails, the engine compiles as it would without rfork.
    """

    def __init__(
        self, identity: Identity, key: CacheKey, node: SwarmNode, ranks: Ranks, early: list[Cache], model: str
    ) -> None:
        """Starts fetching. The `early` caches are installed on arrival, since loading may compile too."""
        self.files: FileSet | None = None
        """A peer's set for this identity, or failing that for its family."""
        self.installed = Counter[str]()
        self.failure: ForkError | None = None
        """Why there is no set for this identity, or it could not be installed."""
        self.held_up_seconds = 0.0
        self._identity, self._key, self._node, self._ranks, self._early = identity, key, node, ranks, early
        self._subject = f"compile caches of {model}"
        self._seeds: dict[str, int] = {}
        self._publication: Publication | None = None
        self._unpublished: Load | None = None
        self._fetching = threads.start("caches", self._prefetch)

    @property
    def has_exact_set(self) -> bool:
        """Return whether `files` is of this very identity."""
        return self.files is not None and self.files.manifest.identity == self._identity

    def before_compiling(self, *, is_warm: bool, waits: bool) -> None:
        """Make sure that the caches have been looked for.

        All ranks call this together. Unless they have what they need, it `waits` for a peer that compiles.
        """
        with self._holding_up():
            wait([self._fetching], 0 if is_warm else self._node.settings.wait_timeout)
            if all(self._ranks.gather("caches", is_warm or self.has_exact_set or not waits)):
                return
            journal = CacheJournal(self._subject, self._ranks.rank)
            sink = FilesSink(self._identity, self._key, self._packed, self._node.peers.suppliers)
            # The engine compiles once this has returned, and `offer` publishes the result.
            compile_later = Origin(lambda _: None, reads_storage=False)
            loaded = load(sink, [LiveSeeds(), compile_later], self._node, journal, self._ranks)
            # Ranks differ only if a file failed its signature. They must publish together.
            if all(self._ranks.gather("caches forked", sink.files is not None)):
                self._replace_publication(loaded.publish())
            else:
                self._unpublished = loaded
            self._take(sink, journal, as_cache_miss(loaded.failures.main()))

    def install(self, caches: Iterable[Cache]) -> None:
        """Put the peer's entries of these caches in place."""
        if self.files is not None:
            try:
                with inspecting("installing the caches", Reason.CANNOT_INSTALL):
                    self.installed += install(self.files, caches)
            except ForkError as error:
                self.failure = error.detached()

    def offer(self, caches: Callable[[], list[Cache]], labels: dict[str, str], *, compiled: bool) -> None:
        """Offer the caches, and later what they gain. They are packed in the background, so no request waits."""
        self._caches, self._labels = caches, labels
        growth = Growth(caches, self.files.manifest if self.files and self.has_exact_set else None)
        threads.start("caches", self._keep_offering, growth, compiled)

    def outcome(self) -> CacheOutcome:
        """Return where the caches came from, as far as the swarm knows.

        The engine knows whether it had to compile all the same.
        """
        return CacheOutcome(
            source="peer" if self.has_exact_set and not self.failure else "origin",
            reason=self.failure.reason.value if self.failure else None,
            detail=self.failure.detail if self.failure else "",
            differences=self.failure.differences if self.failure else {},
            seconds=self.held_up_seconds,
            bytes=self.files.manifest.nbytes if self.files else 0,
            seeds=self._seeds,
            entries=self.installed,
        )

    def _prefetch(self) -> None:
        for identity in (self._identity, self._identity.named(None)):
            sink, journal = (
                FilesSink(identity, self._key),
                CacheJournal(self._subject, self._ranks.rank),
            )
            miss = None
            try:
                self._replace_publication(fetch_files(sink, self._node, journal))
            except ForkError as error:
                miss = as_cache_miss(error)
            self._take(sink, journal, miss)
            if self.files or not (miss and "content" in miss.differences):
                return

    def _take(self, sink: FilesSink, journal: CacheJournal, miss: ForkError | None) -> None:
        if sink.identity == self._identity and not self.has_exact_set:
            self.failure = self._most_telling(miss) if miss and not sink.files else None
        if sink.files:
            self.files, self._seeds = sink.files, journal.report.seeds
            self.install(self._early)

    def _most_telling(self, miss: ForkError) -> ForkError:
        if miss.reason is Reason.NO_SEED and self.files and self.failure:
            return self.failure  # A planner names one holder of the family's set, which may now be ourselves.
        if miss.differences.keys() == {"content"}:
            detail = "a peer's graphs are for another model or other options, and its set could not be read"
            return ForkError(Reason.IDENTITY_MISMATCH, detail)
        return miss

    def _packed(self) -> FileSet:
        with inspecting("packing the caches", Reason.INCOMPLETE):
            return pack(self._identity, self._caches(), self._key, self._labels)

    def _offer_afresh(self) -> None:
        with suppress(ForkError):  # Drained, or short of memory: the earlier set stays.
            journal = CacheJournal(self._subject, self._ranks.rank)
            self._replace_publication(offer(lambda: self._packed().payload(), self._node, journal))

    def _replace_publication(self, publication: Publication | None) -> None:
        if publication is not None:
            previous, self._publication = self._publication, publication
            if previous is not None:
                threads.start("caches", previous.withdraw, _DRAIN_SECONDS)

    def _keep_offering(self, growth: Growth, compiled: bool) -> None:
        started, seeder = time.monotonic(), self._node.seeder
        try:
            has_grown = seeder and attempt("listing the caches", growth.has_new_entries) is True
            if seeder and (has_grown or compiled or self._unpublished):
                self._offer_afresh()
            if self._unpublished and self._ranks.leads:
                self._await_siblings()
        finally:
            if self._unpublished:  # Those that wait for this instance now go on.
                self._unpublished.finish()
        while seeder and not seeder.draining:
            time.sleep(_LOOK_SECONDS if time.monotonic() - started < _EARLY_SECONDS else _LOOK_SECONDS_LATER)
            if growth.has_new_entries():
                self._offer_afresh()

    def _await_siblings(self) -> None:
        """Wait until every rank offers its set, since a replica needs them all. This thread cannot use `gather`."""
        seeder, kind = self._node.seeder, self._identity.traits["files"]
        waiting = {url for url in seeder.siblings if url and url != seeder.url} if seeder else set()
        deadline = time.monotonic() + self._node.settings.stall_timeout
        while waiting and time.monotonic() < deadline:
            for url, status in self._node.peers.survey(urls=waiting, rank=0).wait().statuses.items():
                if any(o.complete and o.identity.traits.get("files") == kind for o in status.file_offers):
                    waiting.discard(url)
            time.sleep(_POLL_SECONDS if waiting else 0)

    @contextmanager
    def _holding_up(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.held_up_seconds += time.monotonic() - started
