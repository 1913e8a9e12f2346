"""One worker's start, stage by stage, kept in the reports of the models that it loads."""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, ClassVar

from rfork.errors import printable
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.report.stopwatch import Stopwatch
from rfork.report.timeline import Saving, Timeline
from rfork.util.log import logger
from rfork.vllm import versions
from rfork.vllm.patches import USES, Feature
from rfork.vllm.start.front_end import stages_so_far
from rfork.vllm.start.savings import savings_of

_ORDER = ("imports", "config", "device", "weights", "caches", "compilation", "warm_up", "server")
_FORK = "Try VLLM_WORKER_MULTIPROC_METHOD=fork, with which vLLM's processes share one round of imports."
_CAPTURE_LESS = "Capture fewer CUDA graphs, with `--max-cudagraph-capture-size`."


class WorkerStart:
    """Made just before the worker opens its device."""

    current: ClassVar["WorkerStart | None"] = None

    def __init__(self) -> None:
        self._earlier: dict[str, float] = {}
        stages, until = stages_so_far(), time.time()
        # Backwards, so that a clock that was set meanwhile makes no stage negative.
        for name, began in reversed(stages):
            self._earlier[name] = self._earlier.get(name, 0) + max(until - began, 0)
            until = min(began, until)
        self._started_at = until
        self._imported_again = max(time.time() - stages[-1][1], 0) if len(stages) > 2 else 0
        self._counts_before = _counts()
        self._callbacks = ExitStack()
        self._journals: list[Journal] = []
        self._ready = self._serving = False
        self._stopwatch = Stopwatch()
        self._stopwatch.switch("device")
        WorkerStart.current = self

    @classmethod
    def follow(cls, journal: Journal) -> Journal:
        """Give a load's report the timeline of the worker that is starting, if one is."""
        if (start := cls.current) and not start._ready:
            start._journals.append(journal)
            journal.timeline_of = start._timeline
        return journal

    @contextmanager
    def compiling(self, monitor: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Around vLLM's `monitor_torch_compile`, inside which it compiles a model or loads it from its cache."""
        with self._stopwatch.timing("compilation"), monitor(*args, **kwargs) as value:
            yield value

    def running_model(self, *_: object, **__: object) -> AbstractContextManager[None]:
        """Directly around those methods of the worker that run the model before it serves."""
        return self._stopwatch.timing("warm_up")

    def fetching_caches(self, *_: object, **__: object) -> AbstractContextManager[None]:
        """Around the same methods and the patches for the caches, which take the time between the two."""
        return self._stopwatch.timing("caches")

    @contextmanager
    def loading(self, *_: object, **__: object) -> Iterator[None]:
        """Around `load_model`."""
        # vLLM does so once it is warm. Until then each collection would walk all that was imported.
        gc.freeze()
        with self._stopwatch.timing("weights"):
            yield
        self._stopwatch.switch("warm_up")
        self._time_dynamo()

    @contextmanager
    def warming_up(self, *_: object, **__: object) -> Iterator[None]:
        """Around `compile_or_warm_up_model`, the last step of a worker's start."""
        yield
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
        """The front end is about to answer requests."""
        if self._ready and not self._serving:
            self._serving = True
            self._save()

    def _save(self) -> None:
        for journal in self._journals:
            journal.save_timeline()

    def _time_dynamo(self) -> None:
        """vLLM also compiles helpers, such as the sampler's, with plain `torch.compile`."""
        if any(versions.difference(row) for row in USES if row.feature is Feature.START):
            return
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
            graphs_compiled=_graphs_compiled(_counts() - self._counts_before),
        )
        timeline.savings = savings_of(report, timeline, self._savings_in_vllm(spent))
        return timeline

    def _savings_in_vllm(self, spent: dict[str, float]) -> Iterator[Saving]:
        from vllm.platforms import current_platform

        # On a CPU, vLLM spawns its workers whatever the variable says.
        if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn" and not current_platform.is_cpu():
            yield Saving(name="imports", seconds=self._imported_again, advice=_FORK)
        if _counts()["num_cudagraph_captured"]:
            yield Saving(name="warm_up", seconds=spent.get("warm_up", 0), advice=_CAPTURE_LESS)


def _counts() -> Counter[str]:
    """vLLM's, of all that this process has compiled, loaded and captured."""
    counter = versions.find("vllm.compilation.counter", "compilation_counter")
    return Counter(vars(counter) if counter else {})


def _graphs_compiled(counts: Counter[str]) -> int:
    # Beside an artifact, 0.35 passes some small modules through Inductor and its cache at every start.
    pieces = 0 if counts["num_aot_artifacts_loaded"] else counts["num_inductor_compiles"]
    return counts["num_aot_compiles"] or pieces
