"""What only vLLM knows of a worker's start."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rfork.engine.timeline import StartTimeline, process_started_at
from rfork.report.timeline import Saving
from rfork.util import signatures
from rfork.vllm import versions
from rfork.vllm.patches import USES, Feature
from rfork.vllm.start.front_end import stages_so_far

_SPAWNED = (
    "Leave VLLM_WORKER_MULTIPROC_METHOD unset, so that vLLM's processes share one round of imports. "
    "If it is unset, the log says why they could not."
)
_CAPTURE_LESS = "Capture fewer CUDA graphs, with `--max-cudagraph-capture-size`."


class VllmTimeline(StartTimeline):
    """This timeline begins with the stages that the worker's ancestors have passed on."""

    def __init__(self) -> None:
        super().__init__(stages := stages_so_far())
        # A spare is older than the launch of the engines, and a new interpreter is younger.
        is_spawned = len(stages) > 2 and process_started_at() > stages[-1][1]
        self._imported_again = max(time.time() - stages[-1][1], 0) if is_spawned else 0
        self._counts_before = _counts()

    @contextmanager
    def compiling(self, monitor: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Time vLLM's `monitor_torch_compile`, inside which it compiles a model or loads it from its cache."""
        with self.timing("compilation"), monitor(*args, **kwargs) as value:
            yield value

    def can_time_dynamo(self) -> bool:
        return not any(versions.difference(row) for row in USES if row.feature is Feature.START)

    def graphs_compiled(self) -> int:
        counts = _counts() - self._counts_before
        # Beside an artifact, 0.35 passes some small modules through Inductor and its cache at every start.
        pieces = 0 if counts["num_aot_artifacts_loaded"] else counts["num_inductor_compiles"]
        return counts["num_aot_compiles"] or pieces

    def engine_savings(self, spent: dict[str, float]) -> Iterator[Saving]:
        if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn" and sys.argv[1:2] == ["serve"]:
            yield Saving(name="imports", seconds=self._imported_again, advice=_SPAWNED)
        if _counts()["num_cudagraph_captured"]:
            yield Saving(name="warm_up", seconds=spent.get("warm_up", 0), advice=_CAPTURE_LESS)


def _counts() -> Counter[str]:
    """vLLM's, of all that this process has compiled, loaded and captured."""
    counter = signatures.find("vllm.compilation.counter", "compilation_counter")
    return Counter(vars(counter) if counter else {})
