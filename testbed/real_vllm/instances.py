"""A real `vllm.LLM` in a process of its own."""

import contextlib
import functools
import os
import signal
import time
from multiprocessing import Pipe

import cloudpickle

from testbed.real_vllm import workers
from testbed.real_vllm.fork_server import ForkServer
from testbed.real_vllm.options import DEFAULTS
from testbed.real_vllm.processes import VllmProcess

PROMPTS = [[1, 17, 230, 45, 99, 301], [1, 400, 8], list(range(100, 140))]
TEXTS = ["The first replica reads storage.", "Each later one reads the memory of those already running."]
TIMEOUT = 120


class Instance(VllmProcess):
    """Starts `vllm.LLM(model, **options)` and returns at once. Each request waits until it is ready.

    `env` is set after vLLM was imported, so it cannot change what vLLM reads on import (its log level).
    `prepare`, a function or "module:function", runs before vLLM does anything. Workers are forked
    later, and inherit whatever it patched or registered.
    """

    def __init__(self, model, *, env=None, prepare=None, **options):
        super().__init__(env)
        self._ready = False
        self._connection, theirs = Pipe()
        with theirs, self._log.open("ab") as log:
            self.pid = self._fork_server().fork(theirs, log)
        self._send(self._env)
        self._send((prepare, DEFAULTS | {"model": str(model)} | options))

    @staticmethod
    @functools.cache
    def _fork_server():
        return ForkServer("testbed.real_vllm.engine", {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})

    @property
    def returncode(self):
        """None while it runs; negative for a signal."""
        return self._fork_server().returncode(self.pid)

    def wait_ready(self, timeout=TIMEOUT):
        if not self._ready:
            self._receive("start", timeout)
            self._ready = True
        return self

    def answers(self, lora=None, *, prompts=PROMPTS, tokens=8, timeout=TIMEOUT):
        """For each prompt, its greedy `tokens` and the top five `logprobs` at each. Compare with ==."""
        return self._request("answers", (prompts, tokens, lora and str(lora)), timeout)

    def embed(self, texts=TEXTS, *, timeout=TIMEOUT):
        return self._request("embed", (texts,), timeout)

    def rpc(self, method, *args, timeout=TIMEOUT, **kwargs):
        """Run the worker method of that name, or `method(worker, ...)`, on every rank. One result each."""
        return self._request("rpc", (method, args, kwargs), timeout)

    def call(self, function, *args, timeout=TIMEOUT):
        """Run `function(llm, *args)` in the instance's first process."""
        return self._request("call", (function, args), timeout)

    def digests(self, *, draft=False):
        """For each rank, name to (dtype, shape, digest). Weights that oneDNN took over are not seen."""
        return self.rpc(workers.digests, draft)

    def worker_pids(self):
        """By rank. A lone rank is the instance's own process."""
        return self.rpc(workers.pid)

    def close(self):
        super().close()
        self._connection.close()

    def _request(self, method, args, timeout):
        self.wait_ready()
        self._send((method, args))
        return self._receive(f"finish {method}()", timeout)

    def _send(self, message):
        try:
            self._connection.send_bytes(cloudpickle.dumps(message))
        except OSError:
            raise self._error("is no longer running") from None

    def _receive(self, action, timeout):
        if not self._connection.poll(timeout):
            self._dump_stacks()
            # A late reply would be taken for the answer to the next request.
            self.close()
            raise self._error(f"did not {action} within {timeout} s, and was killed")
        try:
            failure, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._error(f"exited with status {self.wait_exit()} and did not {action}") from None
        if failure:
            raise self._error(f"failed to {action}:\n{failure}")
        return result

    def _dump_stacks(self):
        """Put where each process is stuck into the output."""
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2)
            time.sleep(0.2)


class CompiledInstance(Instance):
    """In vLLM's default mode, as users run it. The first start with a `VLLM_CACHE_ROOT` takes a minute or two."""

    def __init__(self, model, **options):
        super().__init__(model, **{"enforce_eager": False} | options)

    @staticmethod
    @functools.cache
    def _fork_server():
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "0"}
        return ForkServer("testbed.real_vllm.engine", env)

    def wait_ready(self, timeout=4 * TIMEOUT):
        return super().wait_ready(timeout)
