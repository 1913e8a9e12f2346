"""Giving a scheduler that has chosen rfork its agent, and patching SGLang so that the agent sees its events."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI

from rfork.engine.agent import LiveUpdates, WorkerAgent
from rfork.engine.method_hooks import run_within
from rfork.engine.timeline import StartTimeline, process_started_at
from rfork.settings import Settings
from rfork.sglang import versions
from rfork.sglang.choice import Choice
from rfork.sglang.model_load import with_rfork
from rfork.swarm.offering.seeder import Seeder
from rfork.util import signatures
from rfork.util.log import logger

# SGLang kills a scheduler 15 s after it has asked it to exit.
_SHUTDOWN_DRAIN_SECONDS = 5
_MEMORY_TAGS = frozenset({"weights", "kv_cache", "cuda_graph"})
# Every other method of the weight updater is taken to change the weights.
_LEAVE_THE_WEIGHTS = {
    "destroy_weights_update_group",
    "flush_cache_after_weight_update",
    "get_weights_by_name",
    "init_weights_update_group",
    "record_weight_version_after_update",
    "save_remote_model",
    "save_sharded_model",
}
_CHECKS_THAT_ONLY_READ = {"snapshot", "compare", "checksum", "raw_checksum"}


class _NoUpdates(LiveUpdates):
    def add_routes(self, app: FastAPI, seeder: Seeder) -> None:
        seeder.no_updates = (
            "it runs SGLang, which rfork cannot update: use /update_weights_from_disk, or restart it"
        )


def install(choice: Choice) -> None:
    """Patch this scheduler's process. If SGLang differs from what rfork knows, only report why it reads storage."""
    settings, obstacle = Settings.resolve(choice.settings), versions.unsupported()
    agent = WorkerAgent(drain_seconds=_SHUTDOWN_DRAIN_SECONDS)
    agent.updates = _NoUpdates()
    if get_loader := signatures.find(versions.LOAD_STEPS, "get_model_loader"):
        wrapper = functools.partial(with_rfork, get_loader, settings, agent, obstacle)
        importlib.import_module(versions.LOAD_STEPS).get_model_loader = wrapper  # type: ignore[attr-defined]
    if obstacle:
        logger.warning("rfork: %s", obstacle)
        return
    from rfork.sglang.caches import INDUCTOR_ADAPTOR, SchedulerCaches

    agent.timeline = StartTimeline([*choice.stages, ("imports", process_started_at())])
    agent.caches = caches = SchedulerCaches()
    scheduler = signatures.find(versions.SCHEDULER, "Scheduler")
    run_within(scheduler, "init_tp_model_worker", agent.load)
    run_within(scheduler, "init_all_attention_backends", agent.profile)
    run_within(scheduler, "init_all_cuda_graphs", agent.warm_up)
    run_within(scheduler, "run_event_loop", functools.partial(_serving, agent))
    run_within(scheduler, "release_host_resources", agent.stop)
    if adaptor := signatures.find(*INDUCTOR_ADAPTOR):
        run_within(adaptor, "initialize_cache", caches.following_directories)
    checkpoints = signatures.find(versions.CHECKPOINTS, "SchedulerCheckpointManager")
    run_within(checkpoints, "_release", agent.freeze)
    run_within(checkpoints, "_resume", agent.thaw)
    updater = signatures.find(versions.UPDATER, "SchedulerWeightUpdaterManager")
    for name, _ in inspect.getmembers(updater, inspect.isfunction):
        if not name.startswith("_") and name not in _LEAVE_THE_WEIGHTS:
            run_within(updater, name, functools.partial(_guard, agent, name))


@contextmanager
def _guard(agent: WorkerAgent, name: str, updater: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Withdraw the weights before a method of the weight updater, and afterwards offer what has not changed."""
    request = next(iter((*args, *kwargs.values())), None)
    if name == "release_memory_occupation":
        agent.before_sleep(1, getattr(request, "tags", None) or _MEMORY_TAGS)
    elif (
        name != "resume_memory_occupation" and getattr(request, "action", None) not in _CHECKS_THAT_ONLY_READ
    ):
        agent.withdraw_for_update()
    yield
    # Within a session, a trainer may write to the weights at any moment. A busy scheduler releases nothing.
    if updater._session is None:
        agent.after_waking(_MEMORY_TAGS - updater.offload_tags)


@contextmanager
def _serving(agent: WorkerAgent, _scheduler: object) -> Iterator[None]:
    agent.serving()
    yield
