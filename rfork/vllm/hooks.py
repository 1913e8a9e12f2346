"""Noticing that rfork has been chosen. Until then a process has three pass-through hooks and no other patch.

Every vLLM process imports this file, so the rest of rfork is imported on use.
"""

import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT, patching, updates
from rfork.vllm.patches import CONFIGURE, INIT_DEVICE, OFFLINE_PATH, PATCHES, SERVE, Patch, When

LOADED_AT = time.time()

# Those of vLLM's functions that load plugins, or look a model up offline, hold the user's choice in a local.
_CALLERS = {"__post_init__": "self", "__init__": "vllm_config", "init_worker": "vllm_config"}

_always: list[Patch] = []
_is_chosen = False


def install() -> None:
    """Register the load format and the weight-transfer backend, and install the three hooks."""
    from vllm.model_executor.model_loader import register_model_loader

    from rfork.vllm.loader import RforkModelLoader

    register_model_loader(LOAD_FORMAT)(RforkModelLoader)
    # `vllm serve` shows its choice before it makes any `EngineArgs`, and its children inherit the command line.
    _always.extend((CONFIGURE, INIT_DEVICE, SERVE if sys.argv[1:2] == ["serve"] else OFFLINE_PATH))
    for patch in filter(_is_used_here, _always):
        patching.install(patch, functools.partial(_hook, patch))
    _notice_caller()
    updates.register_backend()


def _hook(patch: Patch, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = original
    try:
        if _NOTICE[patch](*args[:1]):
            call = functools.partial(patching.wrapper_of(patch), original)
    except Exception as error:  # noqa: BLE001 - this server may not use rfork at all
        logger.warning("rfork: %s runs without rfork's hook: %r", patch.target, error)
    return call(*args, **kwargs)


def _notice_options(options: Any) -> bool:
    """Follow the choice in a command line, an `EngineArgs` or a `VllmConfig`. Returns whether it is rfork."""
    global _is_chosen
    _is_chosen = _chooses_rfork(options)
    for patch in PATCHES:
        if patch in _always:
            continue
        if not (updates.uses_backend(options) if patch.when is When.WITH_BACKEND else _is_chosen):
            patching.uninstall(patch)
        elif patch.when in (When.ALWAYS, When.CHOSEN, When.WITH_BACKEND) and _is_used_here(patch):
            patching.install(patch, patching.wrapper_of(patch))
    return _is_chosen


def callers_options() -> object:
    """Return the options of the vLLM function that is calling, if they choose rfork.

    vLLM loads a plugin from inside `EngineArgs` or an engine's constructor, and passes it nothing. By then it is too
    late to patch that function, so its frame is the only place where the choice can be read.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_vllms = frame.f_globals.get("__name__", "").startswith("vllm.")
        local = _CALLERS.get(frame.f_code.co_name)
        options = frame.f_locals.get(local) if is_vllms and local else None
        if _chooses_rfork(options) or updates.uses_backend(options):
            return options
    return None


def _notice_caller(*_: object) -> bool:
    return _is_chosen if (options := callers_options()) is None else _notice_options(options)


def _notice_worker(wrapper: Any) -> bool:
    return _notice_options(wrapper.vllm_config) or updates.uses_backend(wrapper.vllm_config)


def _chooses_rfork(options: object) -> bool:
    return getattr(getattr(options, "load_config", options), "load_format", None) == LOAD_FORMAT


def _is_used_here(patch: Patch) -> bool:
    """A process that runs vLLM's server has imported it by now, and the others need not spend seconds on that."""
    module = patch.target.partition(":")[0]
    return module in sys.modules or not module.startswith("vllm.entrypoints.")


_NOTICE: dict[Patch, Callable[..., bool]] = {
    SERVE: _notice_options,
    OFFLINE_PATH: _notice_caller,
    CONFIGURE: _notice_options,
    INIT_DEVICE: _notice_worker,
}
