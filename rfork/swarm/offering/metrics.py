"""A seed's Prometheus metrics.

They are built at each scrape, in a registry of their own: vLLM puts prometheus_client's counters into
multiprocess mode, where they would end up in its files.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rfork.errors import Reason, printable
from rfork.protocol.messages import Offer, Status
from rfork.report import Report
from rfork.report.timeline import Timeline

_Samples = Mapping[tuple[str, ...], float]
_Add = Callable[[str, str, tuple[str, ...], _Samples], None]


@dataclass
class Totals:
    """`Totals` holds sums over this process's loads."""

    loads: Counter[tuple[str, ...]] = field(default_factory=Counter)
    phase_seconds: dict[tuple[str, ...], float] = field(default_factory=dict)
    received_bytes: Counter[tuple[str, ...]] = field(default_factory=Counter)
    passed_over: Counter[tuple[str, ...]] = field(default_factory=Counter)
    wasted_bytes: int = 0
    storage_bytes: int = 0
    start: Report | None = None
    """The first with a timeline, which goes on growing: a worker has one start, however many models."""

    def add(self, report: Report) -> None:
        """Count one load."""
        self.loads["none" if report.failed else report.source, report.reason or ""] += 1
        for phase, seconds in report.phases.items():
            self.phase_seconds[phase,] = self.phase_seconds.get((phase,), 0) + seconds
        for transport, paths in report.paths.items():
            self.received_bytes.update({(transport, path): count for path, count in paths.items()})
        self.passed_over.update((attempt.reason,) for attempt in report.attempts)
        self.wasted_bytes += report.wasted_bytes
        self.storage_bytes += report.storage_bytes
        if self.start is None and report.timeline:
            self.start = report


@dataclass
class _Fixed(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render_metrics(status: Status, totals: Totals, sent_bytes: int) -> bytes:
    """Return the answer to a scrape."""
    families: list[Metric] = []

    def add(name: str, meaning: str, labels: tuple[str, ...], samples: _Samples) -> None:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"rfork_{name}", meaning, labels=labels)
        for values, value in list(samples.items()):
            family.add_metric(values, value)
        families.append(family)

    add("loads_total", "Loads, by where the weights came from and why.", ("source", "reason"), totals.loads)
    add("load_phase_seconds_total", "Time spent in each phase of loading.", ("phase",), totals.phase_seconds)
    add(
        "received_bytes_total",
        "Verified bytes read from peers.",
        ("transport", "path"),
        totals.received_bytes,
    )
    add(
        "wasted_bytes_total",
        "Bytes asked of peers that failed or did not verify.",
        (),
        {(): totals.wasted_bytes},
    )
    add("storage_read_bytes_total", "Bytes that loads read from storage.", (), {(): totals.storage_bytes})
    add("sources_passed_over_total", "Sources that a load gave up on.", ("reason",), totals.passed_over)
    digest_failures = totals.passed_over[Reason.DIGEST_MISMATCH.value,]
    add("digest_failures_total", "Seeds dropped for bytes that did not verify.", (), {(): digest_failures})
    add(
        "stream_sent_bytes_total",
        "Bytes sent over stream. An engine's reads cannot be seen.",
        (),
        {(): sent_bytes},
    )
    add("draining", "1 once the seed has been drained.", (), {(): status.draining})

    if replica := status.replica:
        version: _Samples = {
            (printable(replica.served_name or ""), printable(replica.version), (replica.digest or "")[:12]): 1
        }
        add(
            "version",
            "1 for the version that the replica runs.",
            ("served_name", "version", "digest"),
            version,
        )
        updates: _Samples = {("updated",): replica.updates, ("failed",): replica.failed_updates}
        add("updates_total", "Live updates, by their result.", ("result",), updates)
        add("update_pause_seconds_total", "Time spent applying updates.", (), {(): replica.paused_seconds})

    loading: _Samples = {(printable(load.model), load.phase): load.seconds for load in status.loads}
    add("loading_seconds", "For how long a load has been going on.", ("model", "phase"), loading)
    if totals.start and totals.start.timeline:
        _add_start(add, totals.start, totals.start.timeline)

    offers: dict[tuple[str, ...], Offer] = {
        (printable(o.model), str(o.rank), o.layout, o.identity.key[:12], printable(o.model_version)): o
        for o in status.offers
    }
    for name, meaning, attribute in (
        ("offer_complete", "1 for whole weights, 0 while relaying.", "complete"),
        ("offered_bytes", "Size of the weights on offer.", "bytes"),
        ("retained_bytes", "Host memory held only in order to seed.", "retained_bytes"),
        ("readers", "Replicas reading now.", "readers"),
        ("queued_readers", "Replicas waiting for a place.", "queued"),
    ):
        samples = {labels: getattr(offer, attribute) for labels, offer in offers.items()}
        add(name, meaning, ("model", "rank", "layout", "key", "version"), samples)
    return generate_latest(_Fixed(families))


def _add_start(add: _Add, report: Report, timeline: Timeline) -> None:
    started_with = printable(report.model), printable(report.model_version)

    def add_labelled(name: str, meaning: str, labels: tuple[str, ...], samples: _Samples) -> None:
        add(
            name, meaning, ("model", "version", *labels), {(*started_with, *k): v for k, v in samples.items()}
        )

    stages: _Samples = {(stage,): seconds for stage, seconds in timeline.stages.items()}
    add_labelled("start_seconds", "Time in each stage of this rank's start.", ("stage",), stages)
    add_labelled("start_ready", "1 once this rank has warmed up.", (), {(): timeline.ready})
    whole: _Samples = {(str(report.rank), report.source): timeline.seconds} if timeline.ready else {}
    add_labelled("time_to_ready_seconds", "The whole start, once it is over.", ("rank", "source"), whole)
    add_labelled("start_compiled_graphs", "Graphs that were in no cache.", (), {(): timeline.graphs_compiled})
    savings: _Samples = {(saving.name,): saving.seconds for saving in timeline.savings}
    add_labelled("start_avoidable_seconds", "The most that the next start could save.", ("saving",), savings)
    caches: _Samples = {(name, c.source, c.reason or ""): 1 for name, c in list(report.caches.items())}
    add_labelled("start_caches", "1 for where each cache came from.", ("cache", "source", "reason"), caches)
