"""The planner's Prometheus metrics. No label takes its value from a request."""

import time
from collections.abc import AsyncIterator, Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seed_server.planner.registry import Record
from seed_server.planner.store import StoreUnavailable

_PREFIX = "rfork_planner_"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    """`Metrics` holds one planner's metrics, in a Prometheus registry of their own."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.lookups = self._outcomes("lookups", "Look-ups, by the best match", "complete", "partial", "none")
        self.elections = self._outcomes(
            "elections", "Rounds of elections of a storage reader", "won", "renewed", "waiting", "vacant"
        )
        self.store_errors = Counter(
            f"{_PREFIX}store_errors", "Requests that the store failed", registry=self._registry
        )
        self.latency = Histogram(
            f"{_PREFIX}request_seconds",
            "Time to answer a request",
            ["route", "status"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    async def render(self, seeds: AsyncIterator[Record]) -> bytes:
        """Return the body of /metrics, with gauges counted from `seeds`."""
        # Counted anew at each scrape: other planners write to the same store.
        census = CollectorRegistry()
        store_up = Gauge(f"{_PREFIX}store_up", "Whether the store answered this scrape", registry=census)
        try:
            await _take_census(seeds, census)
            store_up.set(1)
        except StoreUnavailable:
            self.store_errors.inc()
        return generate_latest(self._registry) + generate_latest(census)

    def _outcomes(self, name: str, described: str, *outcomes: str) -> Counter:
        counter = Counter(_PREFIX + name, described, ["outcome"], registry=self._registry)
        for outcome in outcomes:
            counter.labels(outcome)
        return counter


async def _take_census(seeds: AsyncIterator[Record], census: CollectorRegistry) -> None:
    urls = set()
    complete = partial = readers = queued = retained = 0
    async for seed in seeds:
        urls.add(seed.url)
        for offer in seed.offers:
            if len(set(offer.keys)) < len(offer.keys):
                continue  # A further name of another.
            complete += offer.complete
            partial += not offer.complete
            readers += offer.readers
            queued += offer.queued
            retained += offer.retained_bytes
    offers = Gauge(f"{_PREFIX}offers", "Publications on offer", ["state"], registry=census)
    offers.labels("complete").set(complete)
    offers.labels("partial").set(partial)
    for name, described, value in (
        ("seeds", "Seed processes", len(urls)),
        ("readers", "Readers that seeds have admitted", readers),
        ("queued_readers", "Readers that wait for a place at a seed", queued),
        ("retained_bytes", "Host memory that seeds keep only to serve peers", retained),
    ):
        Gauge(_PREFIX + name, described, registry=census).set(value)


class RequestTimer:
    """`RequestTimer` times every request, those refused for their token included."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def timed_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.latency.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed_send)
