"""The one way to load: find, fetch, verify, relay, elect, fall back, offer and report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rfork.errors import ForkError
from rfork.loading.destination import Destination, Origin
from rfork.loading.following import following
from rfork.loading.search import Kind, Search
from rfork.payload import Payload
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.failures import seeding_failures_named
from rfork.swarm.offering.publication import Publication
from rfork.util.ranks import Ranks


def load(
    destination: Destination[Kind],
    origin: Origin | None,
    node: SwarmNode,
    journal: Journal,
    ranks: Ranks | None = None,
    when_ready: Callable[[Callable[[], None]], None] = lambda conclude: conclude(),
) -> Report:
    """Fill `destination` from peers, else from `origin`, and offer the result through `node`.

    `when_ready` may put off the offer, and so the end of the report. Until then, replicas that wait for this
    one go on waiting. Raises ForkError if no peer has the payload and the origin may not be used.
    """
    ranks, searches = ranks or Ranks(), ExitStack()

    @contextmanager
    def reporting_failure() -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            journal.failed(error)
            searches.__exit__(type(error), error, error.__traceback__)
            finish()
            raise

    def finish(seconds: float | None = None) -> None:
        searches.close()
        _finish(journal, node, seconds)

    def conclude() -> None:
        put_off = journal.elapsed - filled_after
        with reporting_failure():
            try:
                with seeding_failures_named():
                    destination.publication = search.complete_relay() or offer(
                        lambda: search.payload or destination.describe(), node, journal
                    )
            except ForkError as error:
                if destination.must_seed:
                    raise
                journal.not_seeding(error)
            seconds = journal.elapsed - put_off
            ranks.gather("published", None)  # Replicas that wait for this instance need all of its ranks.
        finish(seconds)

    with reporting_failure(), following(journal, node):
        search = _fill(destination, origin, node, journal, ranks, searches)
    filled_after = journal.elapsed
    when_ready(conclude)
    return journal.report


def load_instead(fill: Callable[[], bool], node: SwarmNode, journal: Journal) -> bool:
    """Whether `fill` has put other weights in place of those that a load would seek. If so, the report ends here."""
    has_ended = True
    try:
        with following(journal, node):
            has_ended = fill()
    except BaseException as error:
        journal.failed(error)
        raise
    finally:
        if has_ended:
            _finish(journal, node)
    return has_ended


def _finish(journal: Journal, node: SwarmNode, seconds: float | None = None) -> None:
    report = journal.finish(node.settings.report_dir, seconds)
    if node.seeder and journal.is_kept:
        node.seeder.record(report)


def offer(describe: Callable[[], Payload], node: SwarmNode, journal: Journal) -> Publication | None:
    """Publish a whole payload. None if the node is not meant to seed. Raises ForkError if it cannot."""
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


def _fill(
    destination: Destination[Kind],
    origin: Origin | None,
    node: SwarmNode,
    journal: Journal,
    ranks: Ranks,
    searches: ExitStack,
) -> Search[Kind]:
    """Gives the last search."""
    origin = origin if node.settings.fallback or not destination.obeys_fallback else None
    refusal = None
    while True:
        with journal.phase("inventory"):
            wanted = destination.wanted()
        search = Search[Kind](wanted, node, journal, ranks, stands=origin is not None)
        searches.enter_context(search)
        if search.run(destination.kind, destination.place, destination.prefill):
            try:
                destination.adopt(search)
                return search
            except ForkError as error:
                refusal = refusal or error.detached()
                search.release()
        if not destination.search_again(search):
            break
        searches.close()
    if failure := destination.fill_otherwise(search, refusal or search.failure):
        if origin is None:
            raise failure
        journal.read_storage(failure)
        destination.reset()
        with journal.phase("storage"):
            origin(search.relay)
    return search
