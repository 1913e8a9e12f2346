"""The stages of a start that pass before a worker exists. Its ancestors leave them in its environment."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from rfork.engine.spares import dismiss_spares
from rfork.engine.timeline import process_started_at
from rfork.util.log import logger
from rfork.vllm import hooks
from rfork.vllm.patches import SERVING_METHOD

# A list of stages, each with the Unix time at which it began.
_VARIABLE = "_RFORK_STAGES"
_TELLING_SECONDS = 5

# vLLM loads its plugins once it has imported itself. A second engine of one process has nothing to import.
_imported_at = [hooks.LOADED_AT]


def stages_so_far() -> list[tuple[str, float]]:
    """Return the stages of this start so far, each with the time at which it began.

    With no front end among its ancestors, as under Ray, a worker's start is that of its own process.
    """
    inherited = json.loads(os.environ.get(_VARIABLE, "[]"))
    return [(name, began) for name, began in inherited] or [("imports", process_started_at())]


def configure(create_engine_config: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the stages so far around `EngineArgs.create_engine_config`, which only a front end calls."""
    stages = [("config", time.time())]
    if _imported_at:
        stages = [("imports", process_started_at()), ("config", _imported_at.pop())]
    os.environ[_VARIABLE] = json.dumps(stages)
    return create_engine_config(engine_args, *args, **kwargs)


def launch(start_engines: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Note a new stage around the start of the engines' processes, after which a spare is of no more use."""
    if _VARIABLE in os.environ:
        os.environ[_VARIABLE] = json.dumps([*stages_so_far(), ("imports", time.time())])
    start_engines(*args, **kwargs)
    dismiss_spares()


async def serve(serve_http: Callable[..., Awaitable[Any]], app: Any, *args: Any, **kwargs: Any) -> Any:
    """Tell the workers, which hold the reports, that the HTTP server starts."""
    if _VARIABLE in os.environ:
        from rfork.vllm.engine_hooks import drain_before_shutdown

        try:
            drain_before_shutdown(app.state.engine_client)
            await asyncio.wait_for(app.state.engine_client.collective_rpc(SERVING_METHOD), _TELLING_SECONDS)
        except Exception as error:  # noqa: BLE001 - vLLM raises a worker's failure as a bare Exception
            logger.warning("rfork: the timeline ends at warm-up, as the workers were not told: %r", error)
    return await serve_http(app, *args, **kwargs)
