"""Giving one worker that has chosen rfork its agent, and patching the worker so that the agent sees its events."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rfork.engine.agent import CompileCaches, WorkerAgent
from rfork.engine.method_hooks import MethodContext, run_within
from rfork.engine.spares import dismiss_spares
from rfork.errors import SettingsError
from rfork.util import signatures
from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT, agents, patching, updates, versions
from rfork.vllm.engine_hooks import SHUTDOWN_DRAIN_SECONDS
from rfork.vllm.loader import RforkModelLoader
from rfork.vllm.patches import PATCHES, WORKER, Feature, Patch, When
from rfork.vllm.start.processes import follow_environment
from rfork.vllm.start.timeline import VllmTimeline
from rfork.vllm.storage import settings_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase


def init_device(original: Callable[..., Any], wrapper: "WorkerWrapperBase", *args: Any, **kwargs: Any) -> Any:
    """Patch this one worker, since much that changes the weights never reaches a loader."""
    config, worker = wrapper.vllm_config, wrapper.worker
    is_chosen = config.load_config.load_format == LOAD_FORMAT
    agent = WorkerAgent(agents.unguarded_methods(type(worker)) if is_chosen else None, SHUTDOWN_DRAIN_SECONDS)
    if is_chosen:
        dismiss_spares()  # An engine that runs the model itself starts no workers.
        follow_environment()
        agents.register(agent, config)
        agent.timeline = VllmTimeline()
        _prepare_to_fork(config, type(worker), agent)
        _prepare_to_wake(config, worker, agent)
    if updates.takes_orders(config) or updates.uses_backend(config):
        if obstacle := versions.unsupported(Feature.UPDATES, type(worker)):
            raise SettingsError(f"rfork cannot update this worker: {obstacle.detail}")
        from rfork.vllm.updates.worker import WorkerUpdates

        agent.updates = WorkerUpdates(worker, agent)
    for patch in PATCHES:
        _apply(patch, worker, agent)
    return original(wrapper, *args, **kwargs)


def _prepare_to_fork(config: "VllmConfig", worker_class: type, agent: WorkerAgent) -> None:
    """Fetch the front end's small files if they are missing here. Then see to the compile caches."""
    if (obstacle := versions.unsupported(Feature.FORKING)) is None:
        from rfork.vllm.small_files.worker import follow_front_end

        follow_front_end(config)
    if obstacle := obstacle or versions.unsupported(Feature.CACHES, worker_class):
        logger.warning("rfork: compile caches are not forked: %s", obstacle.detail)
        return
    from rfork.vllm.caches import WorkerCaches

    agent.caches = WorkerCaches(config, agent)


def _prepare_to_wake(config: "VllmConfig", worker: object, agent: WorkerAgent) -> None:
    if obstacle := versions.unsupported(Feature.WAKING, type(worker)):
        logger.warning("rfork: after a level-2 sleep, call `reload_weights` yourself: %s", obstacle.detail)
        # A trainer sends its weights to a replica that is awake.
        agent.reloader = None if getattr(config, "weight_transfer_config", None) else obstacle
        return
    from rfork.vllm.reloader import VllmReloader

    agent.reloader = VllmReloader(worker, settings_of(config.load_config))


def _apply(patch: Patch, worker: object, agent: WorkerAgent) -> None:
    name = patch.target.removeprefix(f"{WORKER}:")
    if patch.when is When.IN_WORKER:
        patching.uninstall(patch)  # That of an earlier worker in this process.
        if agent.timeline and (
            patch.feature is not Feature.CACHES or type(agent.caches) is not CompileCaches
        ):
            patching.install(patch, patching.wrapper_of(patch, agent))
    elif patch.when is When.ADDED_TO_WORKER and (
        agent.updates.is_enabled or patch.feature is not Feature.UPDATES
    ):
        setattr(worker, name, patching.wrapper_of(patch, agent))
    elif patch.when is When.AROUND_WORKER and not versions.difference(patch, type(worker)):
        context = patching.wrapper_of(patch, agent)
        # With updates, the model may have come through another loader, or from the group's target.
        if (
            patch.public_hook in signatures.names_used_by(getattr(worker, name))
            and not agent.updates.is_enabled
        ):
            run_within(worker, "load_model", functools.partial(_wrap_unless_hooked, worker, name, context))
        else:
            run_within(worker, name, context)


@contextmanager
def _wrap_unless_hooked(
    worker: Any, name: str, context: MethodContext, *_: object, **__: object
) -> Iterator[None]:
    """vLLM finds the loader by the runner's model, and so misses it if the runner has wrapped the model."""
    yield
    bound_to = signatures.find("vllm.model_executor.model_loader.base_loader", "get_bound_model_loader")
    model = getattr(getattr(worker, "model_runner", None), "model", None)
    if not (bound_to and isinstance(bound_to(model), RforkModelLoader)):
        run_within(worker, name, context)
