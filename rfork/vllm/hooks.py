"""Every patch that rfork makes to vLLM, and the checks that each one took."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from rfork.errors import ForkError, Reason, SettingsError
from rfork.log import logger
from rfork.vllm import LOAD_FORMAT, updates, versions
from rfork.vllm.patching import patch_functions
from rfork.vllm.small_files import patches as small_files
from rfork.vllm.start import front_end, precompiled_header, spare_engine
from rfork.vllm.start.worker import WorkerStart

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from rfork.loading.seeding import Seeding
    from rfork.net.security import Security

# Patches to classes, as module, class and method.
_VERIFY_CONFIG = ("vllm.config", "VllmConfig", "try_verify_and_update_config")
_INIT_DEVICE = ("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_device")
_STOP_ENGINES = ("vllm.v1.engine.utils", "CoreEngineProcManager", "shutdown")

# Patches that time the start or shorten it. vLLM starts without any one of them, so none is checked.
_FRONT_END_PATCHES = (
    ("vllm.entrypoints.cli.serve", "ServeSubcommand.cmd", spare_engine.serve),
    ("vllm.engine.arg_utils", "EngineArgs.create_engine_config", front_end.configure),
    ("vllm.entrypoints.launchers.api_server.entry", "serve_http", front_end.serve),
)
_LAUNCH_PATCHES = (
    ("vllm.v1.engine.utils", "CoreEngineProcManager.__init__", front_end.launch),
    ("vllm.v1.engine.utils", "get_mp_context", spare_engine.engine_context),
)
_COMPILER_PATCHES = (
    ("vllm.compilation.decorators", "monitor_torch_compile", WorkerStart.compiling),
    ("torch._inductor.codecache", "_precompile_header", precompiled_header.defer),
    ("torch._inductor.cpp_builder", "CppBuilder.build", precompiled_header.build_first),
)

# For small files from peers: a module, a function in it, and what is called in its place, with the original as
# its first argument. Without one of them, vLLM asks the hub or inspects the model as usual.
_SMALL_FILE_PATCHES = (
    ("vllm.engine.arg_utils", "get_model_path", small_files.snapshot_path),
    ("vllm.engine.arg_utils", "EngineArgs.create_engine_config", small_files.configure),
    ("vllm.config.model", "ModelConfig.__post_init__", small_files.configure_model),
    (
        "vllm.model_executor.models.registry",
        "_LazyRegisteredModel._load_modelinfo_from_cache",
        small_files.cached_model_info,
    ),
)
# And the client that vLLM keeps for the hub becomes a `RecordedHub`.
_HUB_CLIENT = ("vllm.transformers_utils.repo_utils", "_hf_api")

# Patches to each worker that loads through rfork: its method, and the method of `WorkerGuard` that runs
# around it. Every tested version has all of them.
WORKER_PATCHES = {
    "load_model": "load",
    "sleep": "sleep",
    "discard": "discard",
    "wake_up": "wake",
    "checkpoint_prepare": "freeze",
    "checkpoint_restore": "thaw",
    "start_weight_update": "change",
    "start_draft_weight_update": "change",
    "update_weights": "change",
    "reset_weights": "change",
    "elastic_ep_execute": "change",
    "reload_weights": "finish_change",
    "finish_weight_update": "finish_change",
    "shutdown": "stop",
}

# Likewise, with the methods of `WorkerCaches`. Without any one of these, no cache is forked.
_CACHE_PATCHES = {"determine_available_memory": "profile", "compile_or_warm_up_model": "warm_up"}
_LOAD_ARTIFACT = ("vllm.compilation.decorators", "_try_load_aot_compiled_fn")

# Likewise, with the methods of `WorkerUpdates`, on a worker that has `updates` or uses rfork's back end.
_UPDATE_PATCHES = {
    "load_model": "load",
    "compile_or_warm_up_model": "warm_up",
    "reload_weights": "reload",
    "start_weight_update": "transfer",
    "reset_weights": "change",
    "elastic_ep_execute": "change",
    "sleep": "sleep",
    "discard": "discard",
    "shutdown": "stop",
}
_ENGINE_LOOP = ("vllm.v1.engine.core", "EngineCoreProc.run_busy_loop")

# Any other public method with such a name may change or unmap the weights behind a seed's back.
_MAY_TOUCH_WEIGHTS = re.compile(
    "weight|param|state_dict|checkpoint|sleep|wake|suspend|resume|hibernat|discard|restore|refit|quantiz"
    "|(^|_)(re|un|off|on)?load(_|$)|(update|swap|replace|patch|release|free)_(model|tensor|expert|memory)"
)
_LEAVE_WEIGHTS_ALONE = frozenset(
    {
        "compute_weight_checksums",
        "has_incomplete_weight_update",
        "init_weight_transfer_engine",
        "shutdown_weight_transfer_engine",
        "supports_draft_weight_updates",
    }
)

_SHUTDOWN_DRAIN_SECONDS = 1


def install() -> None:
    """Register the load format and patch vLLM's classes. Those who do not use rfork hear of no failure."""
    from vllm.model_executor.model_loader import register_model_loader

    from rfork.vllm.loader import RforkModelLoader
    from rfork.vllm.small_files.recorded_hub import RecordedHub

    register_model_loader(LOAD_FORMAT)(RforkModelLoader)
    _patch_class(*_VERIFY_CONFIG, _verify_config)  # `versions.unsupported` checks this one,
    _patch_class(*_INIT_DEVICE, _init_device)  # and `unwrapped_worker` this one.
    updates.register_backend()
    if _ENGINE_LOOP[0] in sys.modules:
        patch_functions(((*_ENGINE_LOOP, _run_engine),))
    # The timers go on last, so they count the fetching of small files too.
    for patches in (_SMALL_FILE_PATCHES, _FRONT_END_PATCHES):
        patch_functions(tuple(patch for patch in patches if patch[0] in sys.modules))
    if versions.find(_HUB_CLIENT[0], "hf_api"):
        client = RecordedHub(library_name="vllm", library_version=versions.vllm_version())
        setattr(sys.modules[_HUB_CLIENT[0]], _HUB_CLIENT[1], client)


def unwrapped_worker() -> ForkError | None:
    """What is wrong, if a worker is loading a model although its own patches are not in effect."""
    base, frame = versions.find(_INIT_DEVICE[0], "WorkerBase"), inspect.currentframe()
    if base is None:
        return _unguarded(f"it lacks {_INIT_DEVICE[0]}.WorkerBase")
    while frame := frame and frame.f_back:
        if isinstance(worker := frame.f_locals.get("self"), base):
            return _unguarded(f"{type(worker).__name__} is loading outside the methods that rfork wraps")
    return None


def unguarded_methods(worker_class: type) -> ForkError | None:
    """What is wrong, if such a worker could change its weights without the seed being withdrawn."""
    methods = {name for name in dir(worker_class) if callable(getattr(worker_class, name, None))}
    suspects = {name for name in methods if not name.startswith("_") and _MAY_TOUCH_WEIGHTS.search(name)}
    problems: dict[str, Collection[str]] = {
        "lacks {}": WORKER_PATCHES.keys() - methods,
        "has {}, which rfork does not know": suspects - WORKER_PATCHES.keys() - _LEAVE_WEIGHTS_ALONE,
    }
    found = [text.format(", ".join(sorted(names))) for text, names in problems.items() if names]
    return _unguarded(f"{worker_class.__name__} {' and '.join(found)}") if found else None


def _unguarded(why: str) -> ForkError:
    detail = f"changed weights could stay on offer in vLLM {versions.vllm_version()}: {why}"
    return ForkError(Reason.UNSUPPORTED_VLLM, detail)


def _patch_class(module: str, class_name: str, name: str, wrapper: Callable[..., Any]) -> bool:
    """Whether the method exists."""
    if (original := versions.find(module, f"{class_name}.{name}")) is None:
        return False

    @functools.wraps(original)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(original, self, *args, **kwargs))

    setattr(versions.find(module, class_name), name, wrapped)
    return True


def _patch_worker(worker: object, name: str, around: Callable[..., AbstractContextManager[None]]) -> None:
    if (original := getattr(worker, name, None)) is None:
        return  # `unguarded_methods` has named it.

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs):
            return original(*args, **kwargs)

    setattr(worker, name, wrapped)


def _verify_config(vllm_config: "VllmConfig", original: Callable[[], None]) -> None:
    """Stop on a bad setting before any worker starts, and get object-store models past vLLM's list."""
    load_config = vllm_config.load_config
    if load_config is None or load_config.load_format != LOAD_FORMAT:
        return original()
    from rfork.vllm.storage import note_front_end_addresses, settings_of

    settings = settings_of(load_config)
    note_front_end_addresses(load_config, settings)
    patch_functions(_LAUNCH_PATCHES)
    if settings.updates:
        if not (settings.security.token and settings.serve):
            raise SettingsError("`updates` needs `serve`, and a token in `token_file` or RFORK_TOKEN")
        if lacking := [".".join(name) for name in versions.FOR_UPDATES if versions.find(*name) is None]:
            raise SettingsError(f"`updates` needs {lacking[0]}, which vLLM {versions.vllm_version()} lacks")
        patch_functions(((*_ENGINE_LOOP, _run_engine),))  # For an engine that is forked from this process.
    if settings.serve:
        settings.checked_bind_host()
        _drain_before_stopping(settings.security)
    load_config.load_format = settings.storage_format
    try:
        original()
    finally:
        load_config.load_format = LOAD_FORMAT


@functools.cache
def _drain_before_stopping(security: "Security") -> None:
    def drain_first(manager: "CoreEngineProcManager", original: Callable[[], None]) -> None:
        from rfork.discovery.draining import drain_workers

        try:
            drain_workers(getattr(manager, "processes", ()), security, _SHUTDOWN_DRAIN_SECONDS)
        finally:
            original()

    if not _patch_class(*_STOP_ENGINES, drain_first):
        logger.warning(
            "rfork: vLLM %s lacks %s, so SIGTERM cuts readers off: run `rfork drain` first",
            versions.vllm_version(),
            ".".join(_STOP_ENGINES),
        )


def _init_device(wrapper: "WorkerWrapperBase", original: Callable[[], Any]) -> Any:
    """Patch this one worker: much that changes weights never reaches a loader."""
    seeding = None
    if wrapper.vllm_config.load_config.load_format == LOAD_FORMAT:
        start = WorkerStart()
        from rfork.loading.seeding import Seeding
        from rfork.loading.worker_guard import WorkerGuard
        from rfork.vllm.machines import LEAVING_METHOD
        from rfork.vllm.small_files.worker import follow_front_end

        follow_front_end(wrapper.vllm_config)
        seeding = Seeding(unguarded_methods(type(wrapper.worker)))
        guard = WorkerGuard(seeding, _SHUTDOWN_DRAIN_SECONDS)
        for name, around in WORKER_PATCHES.items():
            _patch_worker(wrapper.worker, name, getattr(guard, around))
        _patch_worker(wrapper.worker, "load_model", start.loading)
        # What passes between these two layers is spent on the caches.
        _time_warm_up(wrapper.worker, start, "warm_up")
        _patch_for_caches(wrapper, seeding)
        _time_warm_up(wrapper.worker, start, "caches")
        _patch_worker(wrapper.worker, "compile_or_warm_up_model", start.warming_up)
        setattr(wrapper.worker, front_end.SERVING_METHOD, start.serving)
        setattr(wrapper.worker, LEAVING_METHOD, guard.leave)
        patch_functions(_COMPILER_PATCHES)
    if updates.takes_orders(wrapper.vllm_config) or updates.uses_backend(wrapper.vllm_config):
        _patch_for_updates(wrapper.worker, seeding)
    return original()


def _patch_for_updates(worker: object, seeding: "Seeding | None") -> None:
    from rfork.loading.seeding import Seeding
    from rfork.vllm.updates.worker import WorkerUpdates

    worker_updates = WorkerUpdates(worker, seeding or Seeding())
    for name, around in _UPDATE_PATCHES.items():
        _patch_worker(worker, name, getattr(worker_updates, around))
    setattr(worker, updates.WORKER_METHOD, worker_updates.call)


def _run_engine(run_busy_loop: Callable[[Any], None], engine: Any) -> None:
    if updates.takes_orders(engine.vllm_config):
        from rfork.vllm.updates.engine_loop import EngineLoop

        EngineLoop(engine)
    run_busy_loop(engine)


def _time_warm_up(worker: object, start: WorkerStart, stage: str) -> None:
    for name in _CACHE_PATCHES:
        _patch_worker(worker, name, functools.partial(start.timing, stage))


def _patch_for_caches(wrapper: "WorkerWrapperBase", seeding: "Seeding") -> None:
    lacking = [name for name in _CACHE_PATCHES if not hasattr(wrapper.worker, name)]
    lacking += [".".join(n) for n in (_LOAD_ARTIFACT, *versions.FOR_CACHES) if versions.find(*n) is None]
    if lacking or versions.unsupported():
        logger.warning(
            "rfork: compile caches are not forked: vLLM %s lacks %s",
            versions.vllm_version(),
            ", ".join(lacking) or "what rfork needs",
        )
        return
    from rfork.vllm.caches import WorkerCaches

    caches = WorkerCaches(wrapper.vllm_config, seeding)
    seeding.on_joining.append(caches.start)
    for name, around in _CACHE_PATCHES.items():
        _patch_worker(wrapper.worker, name, getattr(caches, around))
    # A process may start one engine after another, and keeps only the last one's patch.
    original = inspect.unwrap(versions.find(*_LOAD_ARTIFACT))
    patched = functools.update_wrapper(functools.partial(caches.load_artifact, original), original)
    setattr(sys.modules[_LOAD_ARTIFACT[0]], _LOAD_ARTIFACT[1], patched)
