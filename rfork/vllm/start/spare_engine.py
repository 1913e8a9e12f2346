"""Sparing the engine's process its imports.

`vllm serve` starts the engine in a new interpreter, which imports all that the front end already has. So the
front end forks a spare while it has no thread, socket, event loop or device, and that becomes the engine.
Workers still start as vLLM chooses: an engine that would run the model itself never uses the spare.
"""

import gc
import multiprocessing
import os
import re
import threading
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext, ForkProcess, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch

from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT

# vLLM sets these after the fork, and they are read on use or by workers alone. Any other variable may have been
# read on import, as HF_HUB_OFFLINE is, so a change to it needs a new interpreter.
_MAY_CHANGE = re.compile(r"(VLLM|_?RFORK|TORCHINDUCTOR|NCCL|NUMEXPR)_\w+|LD_PRELOAD|LOCAL_WORLD_SIZE")


class _Spare(ForkProcess):
    """Forked when it is made. To vLLM it is a process that has yet to be started."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        theirs, self._orders = multiprocessing.Pipe(duplex=False)
        with theirs:
            super().__init__(target=self._await_orders, args=(theirs,))
            super().start()

    def obstacle(self, engine_arguments: dict[str, Any]) -> str | None:
        """Why that engine needs a new interpreter, if it does."""
        parallel = engine_arguments["vllm_config"].parallel_config
        changed = {name for name, _ in self._environment.items() ^ os.environ.items()}
        if unsafe := sorted(name for name in changed if not _MAY_CHANGE.fullmatch(name)):
            return f"the front end changed {', '.join(unsafe)}"
        if parallel.distributed_executor_backend != "mp":
            return "it has no worker processes of its own"
        if parallel.data_parallel_size > 1 or parallel.numa_bind or engine_arguments.get("tensor_queue"):
            return "it uses data parallelism, NUMA binding or a tensor queue"
        return None if self.is_alive() else "the spare has died"

    def assign(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> None:
        """Say what `start` will run."""
        self.name, self._job = name, (target, name, kwargs)

    def start(self) -> None:
        """As with `spawn`, the process gets the environment and the arguments as they are now."""
        with self._orders:
            self._orders.send(dict(os.environ))
            self._orders.send(self._job)

    def dismiss(self) -> None:
        """End it, unless it has been started."""
        if not self._orders.closed:
            self._orders.close()
            self.kill()
            self.join()

    def _await_orders(self, orders: Connection) -> None:
        self._orders.close()  # Or the front end's death would go unnoticed.
        try:
            with orders:
                _change_environment(orders.recv())
                target, self.name, kwargs = orders.recv()
        except (EOFError, KeyboardInterrupt):
            return
        multiprocessing.set_start_method("spawn", force=True)
        target(**kwargs)


def _change_environment(wanted: dict[str, str]) -> None:
    """What is the same stays where it is, which is how setproctitle finds the room for a title."""
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


class _SpareFirst(SpawnContext):
    def Process(self, **options: Any) -> BaseProcess:  # type: ignore[override]
        spare = _spares.pop() if _spares else None
        if spare and options.keys() == {"target", "name", "kwargs"}:
            if (obstacle := spare.obstacle(options["kwargs"])) is None:
                spare.assign(**options)
                return spare
            logger.debug("rfork: the engine imports vLLM again: %s", obstacle)
        if spare:
            spare.dismiss()
        return SpawnProcess(**options)


_spares: list[_Spare] = []


def serve(command: Callable[..., None], arguments: Namespace, *args: Any, **kwargs: Any) -> None:
    """Fork a spare process before `vllm serve` runs. A user who names a start method gets that one."""
    if (
        getattr(arguments, "load_format", None) != LOAD_FORMAT
        or "VLLM_WORKER_MULTIPROC_METHOD" in psutil.Process().environ()
        or threading.active_count() > 1
        or torch.cuda.is_initialized()
        or torch.xpu.is_initialized()
    ):
        return command(arguments, *args, **kwargs)
    gc.freeze()  # Or each collection, here and there, would walk and copy all that was imported.
    _spares.append(spare := _Spare())
    try:
        command(arguments, *args, **kwargs)
    finally:
        _spares.clear()
        spare.dismiss()


def engine_context(vllms_choice: Callable[[], BaseContext]) -> BaseContext:
    """Stand in for `get_mp_context`, where the front end starts engines."""
    context = vllms_choice()
    return _SpareFirst() if _spares and context.get_start_method() == "spawn" else context
