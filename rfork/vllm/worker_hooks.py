"""Patching one worker that has chosen rfork, and checking that nothing else of it can change the weights."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from rfork.errors import ForkError, Reason, SettingsError
from rfork.loading.seeding import Seeding
from rfork.loading.worker_guard import WorkerGuard
from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT, patching, updates, versions
from rfork.vllm.engine_hooks import SHUTDOWN_DRAIN_SECONDS
from rfork.vllm.loader import RforkModelLoader
from rfork.vllm.patches import PATCHES, WORKER, Feature, Patch, When
from rfork.vllm.start.worker import WorkerStart

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

_Context = Callable[..., AbstractContextManager[Callable[[], None] | None]]
"""Runs around a worker's method. It may give a function to call in that one's place."""

_GUARDED = {p.target.removeprefix(f"{WORKER}:") for p in PATCHES if p.by.startswith("guard.")}
# They make and close the channel. The weights change in the guarded methods between them.
_HARMLESS = {"init_weight_transfer_engine", "shutdown_weight_transfer_engine"}

# A method's name is read as a phrase: a verb, and what it acts on.
_ONLY_READS = re.compile(r"(get|has|is|list|supports|compute|check|count|save|describe)_(?!.*_(and|or)_)")
_WEIGHTS = re.compile(
    "weight|param|state_dict|checkpoint|sleep|wake|hibernat|refit"
    "|(update|swap|replace|patch|release|free|load|discard|restore|suspend|resume|quantize)_(model|tensor|expert|memory)"
)
_MOVES_SOMETHING = re.compile("suspend|resume|discard|restore|quantiz|(^|_)(re|un|off|on)?load(_|$)")
_SOMETHING_ELSE = re.compile(
    "(^|_)(kv|caches?|blocks?|connectors?|loras?|profil[a-z]+|requests?|comms?)(_|$)"
)
# What vLLM's own methods call in order to change or unmap the weights.
_CHANGES_WEIGHTS = {
    "sleep_mode_backend",
    "get_mem_allocator_instance",
    "load_weights",
    "zero_weights",
    "start_reload",
    "initialize_layerwise_reload",
    "process_weights_after_loading",
}


def init_device(original: Callable[..., Any], wrapper: "WorkerWrapperBase", *args: Any, **kwargs: Any) -> Any:
    """Patch this one worker, since much that changes the weights never reaches a loader."""
    config, worker = wrapper.vllm_config, wrapper.worker
    roles: dict[str, object] = {}
    seeding = Seeding()
    if config.load_config.load_format == LOAD_FORMAT:
        roles["start"] = WorkerStart()
        seeding = Seeding(unguarded_methods(type(worker)))
        roles["guard"] = WorkerGuard(seeding, SHUTDOWN_DRAIN_SECONDS)
        roles |= _prepare_to_fork(config, type(worker), seeding)
    if updates.takes_orders(config) or updates.uses_backend(config):
        if obstacle := versions.unsupported(Feature.UPDATES, type(worker)):
            raise SettingsError(f"rfork cannot update this worker: {obstacle.detail}")
        from rfork.vllm.updates.worker import WorkerUpdates

        roles["updates"] = WorkerUpdates(worker, seeding)
    for patch in PATCHES:
        _apply(patch, worker, roles)
    return original(wrapper, *args, **kwargs)


def unwrapped_worker() -> ForkError | None:
    """What is wrong, if a worker is loading a model although its own patches are not in effect."""
    if obstacle := versions.unsupported(Feature.SEEDING):
        return _unguarded(obstacle.detail)
    base, frame = versions.find("vllm.v1.worker.worker_base", "WorkerBase"), inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(worker := frame.f_locals.get("self"), base):
            return _unguarded(f"{type(worker).__name__} is loading outside the methods that rfork wraps")
    return None


def unguarded_methods(worker_class: type) -> ForkError | None:
    """What is wrong, if such a worker could change its weights without the seed being withdrawn."""
    if obstacle := versions.unsupported(Feature.SEEDING, worker_class):
        return _unguarded(obstacle.detail)
    others = (name for name in dir(worker_class) if name not in _GUARDED | _HARMLESS and name[0] != "_")
    if suspects := [name for name in others if _may_touch_weights(name, getattr(worker_class, name, None))]:
        return _unguarded(f"{worker_class.__name__} has {', '.join(suspects)}, which rfork does not know")
    return None


def _may_touch_weights(name: str, method: Any) -> bool:
    """Judge a method that rfork does not guard by its name, and by what its code refers to."""
    if not callable(method):
        return False
    if _CHANGES_WEIGHTS.intersection(_names_in(method)):
        return True
    if _ONLY_READS.match(name):
        return False
    return bool(_WEIGHTS.search(name) or (_MOVES_SOMETHING.search(name) and not _SOMETHING_ELSE.search(name)))


def _names_in(method: Callable[..., Any]) -> tuple[str, ...]:
    """The attributes and globals that a method's code refers to."""
    return getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())


def _unguarded(why: str) -> ForkError:
    return ForkError(Reason.UNSUPPORTED_VLLM, f"changed weights could stay on offer: {why}")


def _prepare_to_fork(config: "VllmConfig", worker_class: type, seeding: Seeding) -> dict[str, object]:
    """Fetch the front end's small files if they are missing here. Returns the role `caches`, if it can be had."""
    if (obstacle := versions.unsupported(Feature.FORKING)) is None:
        from rfork.vllm.small_files.worker import follow_front_end

        follow_front_end(config)
    if obstacle := obstacle or versions.unsupported(Feature.CACHES, worker_class):
        logger.warning("rfork: compile caches are not forked: %s", obstacle.detail)
        return {}
    from rfork.vllm.caches import WorkerCaches

    caches = WorkerCaches(config, seeding)
    seeding.on_joining.append(caches.start)
    return {"caches": caches}


def _apply(patch: Patch, worker: object, roles: dict[str, object]) -> None:
    role = "start" if ":" in patch.by else patch.by.partition(".")[0]
    if patch.when is When.IN_WORKER:
        patching.uninstall(patch)  # That of an earlier worker in this process.
    if role not in roles:
        return
    name = patch.target.removeprefix(f"{WORKER}:")
    if patch.when is When.IN_WORKER:
        patching.install(patch, patching.wrapper_of(patch, roles))
    elif patch.when is When.ADDED_TO_WORKER:
        setattr(worker, name, patching.wrapper_of(patch, roles))
    elif patch.when is When.AROUND_WORKER and not versions.difference(patch, type(worker)):
        context = patching.wrapper_of(patch, roles)
        if patch.public_hook in _names_in(getattr(worker, name)):
            _wrap(worker, "load_model", functools.partial(_wrap_unless_hooked, worker, name, context))
        else:
            _wrap(worker, name, context)


@contextmanager
def _wrap_unless_hooked(
    worker: Any, name: str, context: _Context, *_: object, **__: object
) -> Iterator[None]:
    """vLLM finds the loader by the runner's model, and so misses it if the runner has wrapped the model."""
    yield
    bound_to = versions.find("vllm.model_executor.model_loader.base_loader", "get_bound_model_loader")
    model = getattr(getattr(worker, "model_runner", None), "model", None)
    if not (bound_to and isinstance(bound_to(model), RforkModelLoader)):
        _wrap(worker, name, context)


def _wrap(worker: object, name: str, context: _Context) -> None:
    method = getattr(worker, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs) as instead:
            return instead() if instead else method(*args, **kwargs)

    setattr(worker, name, wrapped)
