"""An instance whose workers run on other machines than its front end, as under Ray or with `--nnodes`."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from rfork.util.log import logger
from rfork.vllm import patching
from rfork.vllm.patches import LEAVING_METHOD

# In the loader's extra config, which reaches workers on any machine.
ADDRESSES_KEY = "_front_end_addresses"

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
