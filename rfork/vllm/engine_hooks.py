"""What rfork does around the configuration, the launch, the loop and the shutdown of an engine that has chosen it."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rfork.discovery.local import drain_workers
from rfork.errors import SettingsError
from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT, patching, updates, versions
from rfork.vllm.patches import LEAVING_METHOD, Feature
from rfork.vllm.storage import note_front_end_addresses, settings_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SHUTDOWN_DRAIN_SECONDS = 1


def verify_config(original: Callable[..., Any], vllm_config: "VllmConfig", *args: Any, **kwargs: Any) -> Any:
    """Stop on a bad setting before any worker starts, and get object-store models past vLLM's list."""
    load_config = vllm_config.load_config
    if load_config is None or load_config.load_format != LOAD_FORMAT:
        return original(vllm_config, *args, **kwargs)
    settings = settings_of(load_config)
    note_front_end_addresses(load_config, settings)
    if settings.updates:
        if not (settings.security.token and settings.serve):
            raise SettingsError("`updates` needs `serve`, and a token in `token_file` or RFORK_TOKEN")
        if obstacle := versions.unsupported(Feature.UPDATES):
            raise SettingsError(f"`updates` cannot be used: {obstacle.detail}")
    if settings.serve:
        settings.checked_bind_host()
        if obstacle := versions.unsupported(Feature.DRAINING):
            logger.warning(
                "rfork: SIGTERM may cut readers off, so run `rfork drain` first: %s", obstacle.detail
            )
    load_config.load_format = settings.storage_format
    try:
        return original(vllm_config, *args, **kwargs)
    finally:
        load_config.load_format = LOAD_FORMAT


def drain_on_shutdown(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    """Have the manager of an engine's processes drain their seeds, since it stops them with no time to withdraw."""
    original(manager, *args, **kwargs)
    configs = [value for value in (*args, *kwargs.values()) if hasattr(value, "load_config")]
    if not configs or configs[0].load_config.load_format != LOAD_FORMAT or not hasattr(manager, "shutdown"):
        return
    settings, shutdown = settings_of(configs[0].load_config), manager.shutdown

    def drain_first(*args: Any, **kwargs: Any) -> None:
        try:
            drain_workers(getattr(manager, "processes", ()), settings.security, SHUTDOWN_DRAIN_SECONDS)
        finally:
            shutdown(*args, **kwargs)

    if settings.serve:
        patching.replace(manager, "shutdown", drain_first)


def run_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap the engine's loop, which is the only place where it can pause for an update."""
    if updates.takes_orders(engine.vllm_config):
        from rfork.vllm.updates.engine_loop import EngineLoop

        EngineLoop(engine)
    return original(engine, *args, **kwargs)


def drop_old_results(
    original: Callable[..., Any], engine: Any, method: object, *args: Any, **kwargs: Any
) -> Any:
    """Wrap a call of the workers, and reset the caches after one that updates the weights.

    Only the scheduler can forget what it has cached of the old weights.
    """
    result = original(engine, method, *args, **kwargs)
    if method == "update_weights" and updates.uses_backend(engine.vllm_config):
        engine.reset_encoder_cache()
        # Requests that the trainer has kept running keep their blocks.
        engine.reset_prefix_cache(reset_connector=True)
    return result


async def add_version_header(serve_http: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap the start of the HTTP server, and add the header `X-Weights-Version` to its answers."""
    client = getattr(app.state, "engine_client", None)
    if client and updates.takes_orders(client.vllm_config):
        from rfork.vllm.updates.header import VersionHeader

        # `add_middleware` is refused by now: vLLM's SageMaker routes have built the stack.
        app.middleware_stack = VersionHeader(app.middleware_stack or app.build_middleware_stack(), client)
    return await serve_http(app, *args, **kwargs)


_LEAVING_SECONDS = 5


def drain_before_shutdown(engine_client: Any) -> None:
    """Ray kills its workers unwarned, and the front end knows only the seeds of its own children."""
    parallel, loop = engine_client.vllm_config.parallel_config, asyncio.get_running_loop()
    uses_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    if not uses_ray and parallel.nnodes == 1:
        return
    shutdown: Callable[..., None] = engine_client.shutdown
    loops_thread = threading.current_thread()

    def drain_first(*args: object, **kwargs: object) -> None:
        undo()
        try:
            # After a signal, vLLM calls this on another thread, while the loop still runs.
            if threading.current_thread() is not loops_thread:
                leaving = asyncio.run_coroutine_threadsafe(engine_client.collective_rpc(LEAVING_METHOD), loop)
                leaving.result(_LEAVING_SECONDS)
        except Exception as error:  # noqa: BLE001 - vLLM raises a worker's failure as a bare Exception
            logger.warning("rfork: the workers' readers may be cut off: %r", error)
        shutdown(*args, **kwargs)

    undo = patching.replace(engine_client, "shutdown", drain_first)
