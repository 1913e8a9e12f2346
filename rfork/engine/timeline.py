"""One worker's start, stage by stage, and what would make the next start shorter."""

import gc
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import psutil

from rfork.errors import Reason, printable
from rfork.report import CacheOutcome, Report
from rfork.report.journal import Journal, Stopwatch
from rfork.report.timeline import Saving, Timeline
from rfork.util.log import logger

_ORDER = ("imports", "config", "device", "weights", "caches", "compilation", "warm_up", "server")
_WORTH_SAYING_SECONDS = 0.5
_KEEP_A_SEED = "Keep a replica or `rfork-seed` running, so that the next replica finds them ready."
_KEEP_ONE_ALIKE = "The next replica with this model, options and hardware takes them from this one."
_NOT_ACCEPTED = "The engine compiled although it had caches. Its log says why it did not accept them."
_TURN_ON = "Leave `caches` at `auto`, and give all replicas the same `cache_key_file` or RFORK_CACHE_KEY."


class StartTimeline:
    """A start timeline times a worker's start, and keeps that in the reports of the models that it loads.

    It is made just before the worker opens its device. An engine's subclass adds what only the engine knows.
    """

    def __init__(self, earlier_stages: Sequence[tuple[str, float]]) -> None:
        """`earlier_stages` are those before this one, each with the Unix time at which it began."""
        self._earlier: dict[str, float] = {}
        until = time.time()
        # Backwards, so that a clock that was set meanwhile makes no stage negative.
        for name, began in reversed(earlier_stages):
            self._earlier[name] = self._earlier.get(name, 0) + max(until - began, 0)
            until = min(began, until)
        self._started_at = until
        self._callbacks = ExitStack()
        self._journals: list[Journal] = []
        self._ready = self._serving = False
        self._stopwatch = Stopwatch()
        self._stopwatch.switch("device")

    def graphs_compiled(self) -> int:
        """Return how many graphs the engine has compiled during this start."""
        return 0

    def engine_savings(self, spent: dict[str, float]) -> Iterable[Saving]:
        """Return what the engine's own options could save, given the seconds of each stage."""
        return ()

    def can_time_dynamo(self) -> bool:
        """Return whether torch has the callbacks that show when it compiles."""
        return False

    def follow(self, journal: Journal) -> None:
        """Give a load's report this timeline, unless the worker has started already."""
        if not self._ready:
            self._journals.append(journal)
            journal.timeline_of = self._timeline

    def timing(self, stage: str) -> AbstractContextManager[None]:
        """Return a context whose time counts for this stage."""
        return self._stopwatch.timing(stage)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Time the loading of the worker's models."""
        # Engines do so once they are warm. Until then each collection would walk all that was imported.
        gc.freeze()
        with self.timing("weights"):
            yield
        self._stopwatch.switch("warm_up")
        if self.can_time_dynamo():
            self._time_dynamo()

    def warmed_up(self) -> None:
        """End the worker's part of the start, and log it."""
        if not self._ready:
            self._ready = True
            with suppress(ValueError):  # `torch._dynamo.reset` has removed them.
                self._callbacks.close()
            self._save()
            self._stopwatch.switch("server")
            for report in (journal.report for journal in self._journals[:1]):
                summary = report.timeline.summary() if report.timeline else ""
                logger.info("rfork: %s rank %d is warm %s", printable(report.model), report.rank, summary)

    def serving(self) -> None:
        """Take in that the front end is about to answer requests."""
        if self._ready and not self._serving:
            self._serving = True
            self._save()

    def _save(self) -> None:
        for journal in self._journals:
            journal.save_timeline()

    def _time_dynamo(self) -> None:
        """An engine also compiles helpers, such as the sampler's, with plain `torch.compile`."""
        from torch._dynamo.callback import callback_handler as handler

        compiling = ExitStack()

        def begin(*_: object) -> None:
            compiling.enter_context(self._stopwatch.timing("compilation"))

        def end(*_: object) -> None:
            compiling.close()

        self._callbacks.callback(handler.remove_start_callback, handler.register_start_callback(begin))
        self._callbacks.callback(handler.remove_end_callback, handler.register_end_callback(end))

    def _timeline(self, report: Report) -> Timeline:
        spent = self._earlier | self._stopwatch.read()
        timeline = Timeline(
            started_at=self._started_at,
            ready=self._ready,
            seconds=sum(spent.values()),
            stages={name: spent[name] for name in _ORDER if name in spent},
            graphs_compiled=self.graphs_compiled(),
        )
        timeline.savings = savings_of(report, timeline, self.engine_savings(spent))
        return timeline


def process_started_at() -> float:
    """Return the Unix time at which this process began."""
    # psutil dates it from the time of boot, which the kernel gives only in whole seconds.
    since_boot: float = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot, 0)


def savings_of(report: Report, timeline: Timeline, others: Iterable[Saving] = ()) -> list[Saving]:
    """Return what would make the next start shorter, the largest saving first."""
    found = [Saving(name=n, seconds=max(s, 0), advice=a) for n, s, a in _avoidable(report, timeline)]
    worthwhile = (saving for saving in (*found, *others) if saving.seconds >= _WORTH_SAYING_SECONDS)
    return sorted(worthwhile, key=lambda saving: -saving.seconds)


def _avoidable(report: Report, timeline: Timeline) -> Iterator[tuple[str, float, str]]:
    waited = report.phases.get("wait", 0)
    if report.source == "storage":
        yield "weights", waited + report.phases.get("storage", 0), _remedy(report.reason, report.remedy)
    else:
        yield "weights", waited, _KEEP_A_SEED

    caches = dict(report.caches)
    compiled, waited = caches.pop("compiled", None), timeline.stages.get("caches", 0)
    if compiled and (_missed(compiled) or timeline.graphs_compiled):
        yield "compilation", waited + timeline.stages.get("compilation", 0), _advice(compiled)
    elif compiled and compiled.source == "peer":
        yield "caches", waited, _KEEP_A_SEED
    for name, outcome in caches.items():
        if _missed(outcome):
            yield name, outcome.seconds, _advice(outcome)


def _missed(outcome: CacheOutcome) -> bool:
    return outcome.source in ("origin", "off")


def _advice(outcome: CacheOutcome) -> str:
    if not _missed(outcome):
        return _NOT_ACCEPTED
    if outcome.reason == Reason.IDENTITY_MISMATCH:
        return _KEEP_ONE_ALIKE
    return _TURN_ON if outcome.source == "off" and not outcome.reason else _remedy(outcome.reason)


def _remedy(reason: str | None, own: str = "") -> str:
    return _KEEP_A_SEED if reason in (None, Reason.NO_SEED) else own or Reason(str(reason)).remedy
