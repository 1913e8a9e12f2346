"""Where rfork steps into vLLM: the load format, its configuration, and the life of a worker."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rfork.vllm import LOAD_FORMAT, versions

if TYPE_CHECKING:
    from rfork.security import Security

_SHUTDOWN_DRAIN_SECONDS = 1


def install() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from rfork.vllm.loader import RforkModelLoader

    register_model_loader(LOAD_FORMAT)(RforkModelLoader)
    _wrap_method("vllm.config", "VllmConfig", "try_verify_and_update_config", _verify_config)
    _wrap_method("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_device", _init_device)


def _wrap_method(module: str, class_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    try:
        owner = getattr(importlib.import_module(module), class_name)
        original = getattr(owner, name)
    except (ImportError, AttributeError):
        return  # `versions.unsupported` reports it to those who use rfork.

    @functools.wraps(original)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(original, self, *args, **kwargs))

    setattr(owner, name, wrapped)


def _verify_config(vllm_config: Any, original: Callable[[], None]) -> None:
    """Stop on a bad setting before any worker starts, and get object-store models past vLLM's list."""
    load_config = vllm_config.load_config
    if load_config is None or load_config.load_format != LOAD_FORMAT:
        return original()
    from rfork.vllm.storage import settings_of

    settings = settings_of(load_config)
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
    def drain_first(manager: Any, original: Callable[[], None]) -> None:
        from rfork.vllm.stopping import drain_workers

        try:
            drain_workers(getattr(manager, "processes", ()), security, _SHUTDOWN_DRAIN_SECONDS)
        finally:
            original()

    _wrap_method("vllm.v1.engine.utils", "CoreEngineProcManager", "shutdown", drain_first)


def _init_device(wrapper: Any, original: Callable[[], Any]) -> Any:
    if wrapper.vllm_config.load_config.load_format == LOAD_FORMAT:
        _watch_worker(wrapper.worker)
    return original()


def _watch_worker(worker: Any) -> None:
    """Wrap this one worker's methods: much that changes weights never reaches a loader."""
    from rfork.vllm.seeding import Seeding

    seeding = Seeding()

    def around(name: str, before: Callable[[], None], after: Callable[..., None] | None = None) -> None:
        if (original := getattr(worker, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            before()
            result = original(*args, **kwargs)
            if after:
                after(*args, **kwargs)
            return result

        setattr(worker, name, wrapped)

    def after_waking(tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            seeding.offer_again()

    load_model = worker.load_model

    @functools.wraps(load_model)
    def load_then_publish(*args: Any, **kwargs: Any) -> Any:
        with seeding.loading():
            return load_model(*args, **kwargs)

    worker.load_model = load_then_publish
    for name in versions.WORKER_METHODS_THAT_UNMAP_WEIGHTS:
        around(name, seeding.withdraw)
    for name in versions.WORKER_METHODS_THAT_CHANGE_WEIGHTS:
        around(name, seeding.withdraw_for_update)
    for name in versions.WORKER_METHODS_THAT_END_AN_UPDATE:
        around(name, seeding.withdraw_for_update, lambda *_, **__: seeding.offer_again())
    around("wake_up", lambda: None, after_waking)
    around("shutdown", lambda: seeding.close(_SHUTDOWN_DRAIN_SECONDS))
