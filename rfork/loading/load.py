"""A load, which is a loop over sources that fill a sink.

    loaded = load(sink, [LiveSeeds(), Origin(read_storage)], node, journal)
    loaded.publish()

`sources.py` has the sources that most loads use. This module needs neither torch nor an inference engine.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic

from rfork.errors import ForkError, Reason, printable
from rfork.loading.search import Kind, LoadRequest, Search
from rfork.payload import Payload, Segment, Segments
from rfork.report.journal import Journal
from rfork.swarm.failures import Failures
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import seeding_failures_named
from rfork.util import threads
from rfork.util.log import logger
from rfork.util.ranks import Ranks


class Sink(ABC, Generic[Kind]):
    """A sink says what a load asks its peers for, and gives the memory that their bytes go into.

    Most sinks define only `kind`, `request` and `allocate`. Every method reports a failure as a ForkError.
    """

    kind: type[Kind]
    """The class of manifest that describes this sink's bytes."""

    @abstractmethod
    def request(self) -> LoadRequest:
        """Return what to ask peers for. It is called before each search."""

    def allocate(self, manifest: Kind) -> Segments | Sequence[Segment]:
        """Return memory for the segments that a seed's manifest lists, or for some. Only a whole payload is relayed."""
        raise ForkError(Reason.UNSUPPORTED_MODEL, "there is no place for a seed's bytes")

    def prefill(self, payload: Payload) -> None:
        """Fill and `accept` the chunks that this process already has, so that they are not fetched."""

    def commit(self, search: Search[Kind]) -> None:
        """Finish a fork whose bytes have all been verified.

        The search's payload is what will be published, unless this method releases it.
        """

    def reset(self) -> None:
        """Undo whatever the sources so far have written, before the next one is tried."""

    def describe(self) -> Payload:
        """Return the payload to publish, when no search holds one."""
        raise ForkError(Reason.INCOMPLETE, "there is no payload to offer")


class SourceFailed(Exception):
    """This exception means that a source could not fill the sink, and that the next one should be tried.

    Any other error ends the load.
    """

    def __init__(self, error: ForkError | None = None) -> None:
        """Without an `error`, the source did not apply, and the earlier source's failure stands."""
        super().__init__(error)
        self.error = error and error.detached()


class Source(ABC):
    """A source is one way to get a payload, such as live seeds, a checkpoint seed or storage."""

    is_origin = False
    """Whether it makes the payload without peers. Only a load with such a source can be elected to use it."""
    reads_storage = False
    """Whether the setting `fallback` can forbid it."""

    @abstractmethod
    def fill(self, load: "Load") -> None:
        """Fill the load's sink. All ranks call this together, and all return or all raise.

        Raises:
            SourceFailed: The next source should be tried.
        """


class Load:
    """A load is the state that its sources share. Once `load` has returned it, its sink is full.

    Until the caller ends it with `publish` or `finish`, the replicas that wait for this one go on waiting.
    """

    def __init__(
        self, sink: Sink[Any], node: SwarmNode, journal: Journal, ranks: Ranks, *, has_origin: bool
    ) -> None:
        self.sink = sink
        self.node = node
        self.journal = journal
        self.ranks = ranks
        self.failures = Failures(journal)
        """The peers and the sources that were passed over."""
        self.failure = self.failures.main()
        """Why the sources so far did not fill the sink."""
        self.source: Source | None = None
        """The source that filled it."""
        self.search: Search[Any]
        """The latest search for peers. The sources after `LiveSeeds` use what it has found."""
        self.publication: Publication | None = None
        """The offer that `publish` has made."""
        self._has_origin = has_origin
        self._is_using_origin = False
        self._open_search = ExitStack()
        self._filled_after = 0.0

    def begin_search(self) -> Search[Any]:
        """End the last search, if any, and begin one for what the sink requests now."""
        self._open_search.close()
        with self.journal.phase("inventory"):
            request = self.sink.request()
        self.search = Search(
            request, self.node, self.journal, self.failures, self.ranks, can_be_elected=self._has_origin
        )
        return self._open_search.enter_context(self.search)

    @contextmanager
    def using_origin(self) -> Iterator[None]:
        """Time an origin's work, and report once why no peer supplied the payload."""
        if not self._is_using_origin:
            self._is_using_origin = True
            self.journal.read_storage(self.failure)
        with self.journal.phase("storage"):
            yield

    def publish(self, *, required: bool = False) -> Publication | None:
        """Offer the payload to peers, and end the load. All ranks call this together.

        Returns:
            The offer, or None if the node does not seed or the payload cannot be offered. The report says which.

        Raises:
            ForkError: The payload cannot be offered, and that was `required`.
        """
        idle_seconds = self.journal.elapsed - self._filled_after
        with self.ending_on_error():
            try:
                with seeding_failures_named():
                    self.publication = self.search.complete_relay() or offer(
                        lambda: self.search.payload or self.sink.describe(), self.node, self.journal
                    )
            except ForkError as error:
                if required:
                    raise
                self.journal.not_seeding(error)
            seconds = self.journal.elapsed - idle_seconds
            # Replicas that wait for this instance need all of its ranks.
            self.ranks.gather("published", None)
        self.finish(seconds)
        return self.publication

    def finish(self, seconds: float | None = None) -> None:
        """End the load without offering anything, and write its report."""
        self._open_search.close()
        report = self.journal.finish(self.node.settings.report_dir, seconds)
        if self.node.seeder and self.journal.is_kept:
            self.node.seeder.record(report)

    def _fill_from(self, sources: Sequence[Source]) -> None:
        for index, source in enumerate(sources):
            if index:
                self.sink.reset()
            try:
                source.fill(self)
            except SourceFailed as failed:
                self.failure = failed.error or self.failure
            else:
                self.source, self._filled_after = source, self.journal.elapsed
                return
        raise self.failure.detached()

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """End the load, and report it as failed, if the block raises."""
        try:
            yield
        except BaseException as error:
            self.journal.failed(error)
            self._open_search.__exit__(type(error), error, error.__traceback__)
            self.finish()
            raise


def load(
    sink: Sink[Any], sources: Sequence[Source], node: SwarmNode, journal: Journal, ranks: Ranks | None = None
) -> Load:
    """Fill the sink from the first source that can.

    Args:
        sink: The memory to fill.
        sources: The ways to fill it, best first.
        node: This process's place in the swarm.
        journal: Collects the report.
        ranks: The processes that make this call together. By default this one is alone.

    Returns:
        The finished load, which the caller publishes when the payload may be read.

    Raises:
        ForkError: Every source has failed.
    """
    allowed = [source for source in sources if node.settings.fallback or not source.reads_storage]
    state = Load(sink, node, journal, ranks or Ranks(), has_origin=any(each.is_origin for each in allowed))
    with state.ending_on_error(), log_progress(journal, node):
        state._fill_from(allowed)
    return state


def offer(describe: Callable[[], Payload], node: SwarmNode, journal: Journal) -> Publication | None:
    """Publish a whole payload. It returns None if the node is not meant to seed, and raises ForkError if it cannot."""
    if node.cannot_seed:
        raise node.cannot_seed
    if node.seeder is None:
        return None
    with journal.phase("publish"), seeding_failures_named():
        payload = describe()
        publication = node.seeder.publish(payload, journal.model, journal.rank)
        node.seeder.flush_announcements()  # The caller may start a replica next.
    node.seeder.report_on(publication, journal)
    return publication


FIRST_NEWS_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 30


@contextmanager
def log_progress(journal: Journal, node: SwarmNode) -> Iterator[None]:
    """Show the load in the node's status, and now and then in the log and at the planner.

    So a pod that is killed for being slow has still said where its time went.
    """
    if not journal.is_kept:
        yield
        return
    journal.on_change, ended = node.share_report, threading.Event()

    def tell() -> None:
        pause = FIRST_NEWS_SECONDS
        while not ended.wait(pause):
            so_far = journal.progress().summary()
            logger.info("rfork: %s rank %d is loading: %s", printable(journal.model), journal.rank, so_far)
            journal.share_unfinished()
            pause = min(1.5 * pause, _LONGEST_SILENCE_SECONDS)

    if node.seeder:
        node.seeder.begin_load(journal)
    threads.start("progress", tell)
    try:
        yield
    finally:
        ended.set()
        if node.seeder:
            node.seeder.loads.remove(journal)
