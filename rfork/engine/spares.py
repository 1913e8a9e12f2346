"""Spare processes, which let an engine's processes share one round of imports.

An engine starts each of its processes in a new interpreter, since by then it has threads and sockets and may have
opened a device. So spares are forked earlier, while that is safe, and wait. One of them takes the place of each new
interpreter, and is told all that `spawn` would pass on. It is a direct child, as the interpreter would have been.
"""

import atexit
import ctypes
import gc
import io
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import context, popen_fork, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess, current_process
from pathlib import Path
from typing import Any, NoReturn

import torch

from rfork.util.log import logger

_MAX_DESCRIPTORS = 250
_CUDA_NOT_INITIALIZED = 3
_ACCELERATORS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/", "/dev/accel/", "/dev/davinci")
# jemalloc, which Arrow brings, makes its own thread safe to fork.
_SAFE_THREADS = {"jemalloc_bg_thd"}


@dataclass(frozen=True)
class Rules:
    """Rules say how one engine's spares behave."""

    may_change: Callable[[str], bool]
    """Whether a spare can follow a change to this variable. Any other may have been read on import."""
    follow: Callable[[Collection[str]], None]
    """Is called in a spare that has been given its job, with the variables that have changed."""
    starts_others: Callable[[str], bool]
    """Whether a process of this name has a use for spares of its own."""


@dataclass
class _Spare:
    pid: int
    channel: socket.socket
    """It carries the job. After that, each end learns from it of the other's death."""
    rules: Rules
    environment: dict[str, str]
    executable: object


_idle: list[_Spare] = []
_channels: list[socket.socket] = []
_inherited: list[int] = []


def fork_spares(count: int, rules: Rules, while_idle: Callable[[], None] = lambda: None) -> None:
    """Fork spares, if that is safe now. Each calls `while_idle` first, and may fork spares of its own there."""
    for _ in range(count):
        if (obstacle := _obstacle_to_forking()) is None:
            gc.freeze()  # Or each collection, here and there, would walk and copy all that was imported.
            _idle.append(_fork(rules, while_idle))
            # Only now have libraries such as OpenBLAS stopped the threads that they know to be in the way.
            if names := _native_threads():
                obstacle = f"a library has started the thread {min(names)}"
                _dismiss(_idle.pop())
        if obstacle:
            logger.info("rfork: each process will import the engine again, since %s", obstacle)
            return


def dismiss_spares() -> None:
    """End this process's spares that have no job."""
    while _idle:
        _dismiss(_idle.pop())


class _Process(context.SpawnProcess):
    @staticmethod
    def _Popen(process: BaseProcess) -> Any:
        if _idle:
            if (obstacle := _obstacle_to_using(_idle[-1])) is None:
                return _Popen(process)
            logger.info("rfork: %s imports the engine again, since %s", process.name, obstacle)
            _dismiss(_idle.pop())
        return context.SpawnProcess._Popen(process)


class SpareContext(context.SpawnContext):
    """This multiprocessing context starts a process in a spare where it can, and otherwise spawns it."""

    Process = _Process


def _obstacle_to_forking() -> str | None:
    if others := [
        thread.name for thread in threading.enumerate() if thread is not threading.current_thread()
    ]:
        return f"the thread {others[0]} is running"
    if torch.cuda.is_initialized() or _has_initialized_cuda():
        return "CUDA has been initialized"
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (path := str(link.readlink())).startswith(_ACCELERATORS):
                return f"{path} is open"
    return None


def _has_initialized_cuda() -> bool:
    """Any library may have done so without torch's knowledge, and then no child can use a GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def _native_threads() -> set[str]:
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            # A thread that has been joined is still listed for a moment, but has no memory.
            if task.name != str(threading.get_native_id()) and (task / "statm").read_text()[0] != "0":
                names.add((task / "comm").read_text().strip())
    return names - _SAFE_THREADS


def _obstacle_to_using(spare: _Spare) -> str | None:
    changed = {name for name, _ in spare.environment.items() ^ os.environ.items()}
    if unsafe := sorted(name for name in changed if not spare.rules.may_change(name)):
        return f"its parent has changed {', '.join(unsafe)}"
    if spawn.get_executable() != spare.executable:
        return "it is to run under another program, as for NUMA binding"
    return (
        "its spare has died" if os.waitid(os.P_PID, spare.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) else None
    )


def _dismiss(spare: _Spare) -> None:
    spare.channel.close()
    with suppress(ChildProcessError, ProcessLookupError):
        os.kill(spare.pid, signal.SIGKILL)
        os.waitpid(spare.pid, 0)


def _fork(rules: Rules, while_idle: Callable[[], None]) -> _Spare:
    ours, theirs = socket.socketpair()
    _channels.append(ours)
    sys.stdout.flush()
    sys.stderr.flush()
    if (pid := os.fork()) == 0:
        _live_as_spare(theirs, rules, while_idle)
    theirs.close()
    return _Spare(pid, ours, rules, dict(os.environ), spawn.get_executable())


def _live_as_spare(channel: socket.socket, rules: Rules, while_idle: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        atexit._clear()
        for other in _channels:  # Or the death of a process at one end would go unnoticed at the other.
            other.close()
        _idle.clear()
        _channels[:] = [channel]
        before = dict(os.environ)
        while_idle()
        if process := _take_job(channel, rules, before):
            if not rules.starts_others(process.name):
                dismiss_spares()
            status = process._bootstrap(channel.fileno())  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
    except KeyboardInterrupt:
        pass
    except BaseException:  # noqa: BLE001 - a child must never return into its parent's code
        traceback.print_exc()
    finally:
        dismiss_spares()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


def _take_job(channel: socket.socket, rules: Rules, before: dict[str, str]) -> BaseProcess | None:
    """Wait for a job. There is none if the parent has ended, which is this wait's only deadline."""
    greeting, _inherited[:], _, _ = socket.recv_fds(channel, 1, _MAX_DESCRIPTORS)
    if not greeting:
        return None
    resource_tracker._resource_tracker._fd = _inherited[0]  # type: ignore[attr-defined]
    with channel.makefile("rb") as job:  # It comes from this process's own parent.
        environment, open_files, cores, preparation = pickle.load(job)
        changed = {name for name, _ in before.items() ^ environment.items()}
        # What is the same stays where it is, which is how setproctitle finds the room for a title.
        for name in changed - environment.keys():
            os.environ.pop(name, None)
        os.environ.update({name: environment[name] for name in changed & environment.keys()})
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        os.sched_setaffinity(0, cores)
        rules.follow(changed)
        current_process()._inheriting = True  # type: ignore[attr-defined]
        spawn.prepare(preparation)
        process: BaseProcess = pickle.load(job)
        del current_process()._inheriting  # type: ignore[attr-defined]
    return process


@dataclass
class _Descriptor:
    """Stands for a descriptor in a pickled job, by its place among those that were sent."""

    index: int

    def detach(self) -> int:
        return _inherited[self.index]


class _Popen(popen_fork.Popen):
    """Starts a process by giving it to a spare, where multiprocessing's own class would fork."""

    method = "spawn"
    DupFd = _Descriptor

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    def _launch(self, process: BaseProcess) -> None:
        self._descriptors: list[int] = [resource_tracker.getfd()]  # type: ignore[list-item]
        limits = resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0)
        job = io.BytesIO()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            reduction.dump((dict(os.environ), *limits, spawn.get_preparation_data(process.name)), job)
            reduction.dump(process, job)
        finally:
            context.set_spawning_popen(None)
        spare = _idle.pop()
        self.pid, self.sentinel = spare.pid, spare.channel.fileno()
        socket.send_fds(spare.channel, [b"!"], self._descriptors)
        spare.channel.sendall(job.getbuffer())
