"""Starting the engines and workers of `vllm serve` in spare processes, so that vLLM is imported once."""

import importlib
import os
import re
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import psutil
import torch

from rfork.engine.spares import Rules, SpareContext, dismiss_spares, fork_spares
from rfork.vllm import LOAD_FORMAT

# vLLM or rfork sets these before it starts a process. They are read on use, or the functions below see to them.
# Any other may have been read on import, as VLLM_USE_BREAKABLE_CUDAGRAPH is.
_MAY_CHANGE = re.compile(
    "_RFORK_(STAGES|HUB_MODELS)"
    "|VLLM_(WORKER_MULTIPROC_METHOD|DISABLE_SHARED_EXPERTS_STREAM|SSM_CONV_STATE_LAYOUT|OMP_NUM_THREADS_SET_BY_VLLM)"
    "|NCCL_(GRAPH_REGISTER|NO_CACHE|RAS_ENABLE|MAX_CTAS)|UCX_(MEMTYPE_CACHE|RCACHE_MAX_UNRELEASED)"
    "|OMP_(NUM_THREADS|PLACES|PROC_BIND)|GOMP_CPU_AFFINITY|KMP_(AFFINITY|BLOCKTIME|TPAUSE)|NUMEXPR_MAX_THREADS"
    "|TORCHINDUCTOR_(CPP_DYNAMIC|COMPILE)_THREADS"
    "|LD_PRELOAD|LOCAL_WORLD_SIZE|PROMETHEUS_MULTIPROC_DIR|TOKENIZERS_PARALLELISM"
)
_BINDING_VARIABLES = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES")


def serve(command: Callable[..., None], arguments: Namespace, *args: Any, **kwargs: Any) -> None:
    """Fork the spares before `vllm serve` runs. A user who names a start method gets that one."""
    is_chosen = getattr(arguments, "load_format", None) == LOAD_FORMAT
    if is_chosen and "VLLM_WORKER_MULTIPROC_METHOD" not in psutil.Process().environ():
        from vllm.platforms import current_platform

        children, workers = process_counts(vars(arguments), is_cpu=current_platform.is_cpu())
        while_idle = (
            partial(fork_spares, workers, RULES, _get_ready_to_load) if workers else _get_ready_to_load
        )
        fork_spares(children, RULES, while_idle)
    try:
        command(arguments, *args, **kwargs)
    finally:
        dismiss_spares()


def process_counts(options: dict[str, Any], *, is_cpu: bool) -> tuple[int, int]:
    """Return how many processes the front end will start, and how many each of those will. Too many do no harm."""

    def size(name: str) -> int:
        return max(int(options.get(name) or 1), 1)

    ranks = (
        size("tensor_parallel_size") * size("pipeline_parallel_size") * size("prefill_context_parallel_size")
    )
    engines = size(
        "data_parallel_size_local" if options.get("data_parallel_size_local") else "data_parallel_size"
    )
    backend = options.get("distributed_executor_backend")
    has_workers = backend == "mp" or (backend in (None, "uni") and (ranks > 1 or is_cpu))
    if size("nnodes") > 1:
        ranks_here = max(ranks * size("data_parallel_size") // size("nnodes"), 1)
        if (options.get("node_rank") or 0) * ranks_here % ranks:
            return ranks_here, 0  # This host has workers and no engine.
        ranks, engines = min(ranks, ranks_here), max(ranks_here // ranks, 1)
    if options.get("data_parallel_rank") is not None:
        engines = 1
    if options.get("data_parallel_backend") == "ray":
        engines = 0
    coordinators = size("data_parallel_size") > 1
    return engines + coordinators, ranks * has_workers


def spare_context(vllms_choice: Callable[[], BaseContext]) -> BaseContext:
    """Stand in for `get_mp_context`."""
    context = vllms_choice()
    return SpareContext() if context.get_start_method() == "spawn" else context


def _get_ready_to_load() -> None:
    """Do a worker's chores while the front end makes the configuration. None depends on that, or opens a device."""
    with suppress(Exception):  # Whatever fails here fails again where it is needed.
        importlib.import_module("rfork.engine.model_load")
        # vLLM's key for compiled code hashes the sources of torch and Triton, once in each process.
        importlib.import_module("torch._inductor.codecache").torch_key()
        importlib.import_module("triton.runtime.cache").triton_key()


def _follow(changed: Collection[str]) -> None:
    """Do what OpenMP would have done with the variables, had it been loaded only now."""
    for name in set(_BINDING_VARIABLES).intersection(changed, os.environ):
        if cores := re.findall(r"\d+", os.environ[name]):
            os.sched_setaffinity(0, map(int, cores))
    if "OMP_NUM_THREADS" in changed and (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        torch.set_num_threads(int(threads))


RULES = Rules(
    lambda name: bool(_MAY_CHANGE.fullmatch(name)), _follow, lambda name: name.startswith("EngineCore")
)


def follow_environment() -> None:
    """Apply what Inductor reads on import, in a worker that was forked before vLLM had set it.

    That may be rfork's doing or a launcher's. vLLM's key for compiled code would differ from a spawned worker's.
    """
    from torch._inductor import config

    if os.environ.get("TORCHINDUCTOR_CPP_DYNAMIC_THREADS") == "1":
        config.cpp.dynamic_threads = True
