"""A real `python -m sglang.launch_server`."""

import functools
import os
import runpy
import sys
import traceback
from multiprocessing import Pipe

import cloudpickle
import httpx

from testbed import ROOT
from testbed.processes import Process, free_port
from testbed.real_vllm.fork_server import ForkServer
from testbed.real_vllm.processes import environment
from testbed.real_vllm.servers import flags_of

SGLANG = ROOT / ".venv" / "sglang"
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT / 'testbed/real_sglang/stand_ins'}:{SGLANG}",
    "SGLANG_USE_CPU_ENGINE": "1",
    # Or SGLang opens a socket to a public address, to learn its own.
    "SGLANG_HOST_IP": "127.0.0.1",
}
DEFAULTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 1024,
    "context_length": 256,
    "disable_overlap_schedule": True,
    "disable_radix_cache": True,
    "skip_server_warmup": True,
    "sleep_on_idle": True,  # Or each scheduler spins on a core.
    "host": "127.0.0.1",
    "admin_api_key": "admin",
}
PROMPTS = [[1, 17, 99, 300, 42], [1, 5, 6, 7]]


class SglangError(Exception):
    """SGLang failed, died or missed a deadline. The message ends with its output."""


class Server(Process):
    """Starts a server on a free loopback port and returns at once. Options are its flags."""

    error_class = SglangError

    def __init__(self, model, *, env=None, **options):
        super().__init__()
        ranks = options.get("tp_size", 1) * options.get("pp_size", 1) * options.get("dp_size", 1)
        # SGLang wants a NUMA node for each rank, or else a list of cores. Without its kernels, it binds nothing.
        cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks)}
        own = cores | {"TMPDIR": self.scratch, "SGLANG_CACHE_DIR": self.scratch / "cache"}
        self._env = {name: str(value) for name, value in (own | (env or {})).items()}
        port = free_port()
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False)
        self._launch(list(flags_of(DEFAULTS | {"model_path": model, "port": port} | options)))

    def _launch(self, flags):
        command = [sys.executable, "-m", "sglang.launch_server", *flags]
        self.spawn(command, cwd=self.scratch, env=environment(ENVIRONMENT | self._env))

    def wait_ready(self, timeout=280):
        self._wait(lambda: self.returncode is not None or self._answers(), "did not start", timeout)
        if self.returncode is not None:
            raise self._error(f"exited with status {self.returncode}")
        return self

    def post(self, route, **body):
        response = self.wait_ready()._client.post(route, json=body, headers={"Authorization": "Bearer admin"})
        if response.is_error:
            raise self._error(f"answered {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def answers(self, prompts=PROMPTS, tokens=8):
        """For each prompt, its greedy tokens and the top five log-probabilities at each. Compare with ==."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        outputs = (
            self.post(
                "/generate",
                input_ids=prompt,
                sampling_params=sampling,
                return_logprob=True,
                top_logprobs_num=5,
            )
            for prompt in prompts
        )
        return [(output["output_ids"], output["meta_info"]["output_top_logprobs"]) for output in outputs]

    def close(self):
        self._client.close()
        super().close()

    def _answers(self):
        try:
            return self._client.get("/model_info", timeout=1).is_success
        except httpx.TransportError:
            return False


class ForkedServer(Server):
    """The same server, spared its imports by a fork server. `prepare` runs first, and its processes inherit that."""

    def __init__(self, model, *, prepare=None, **options):
        self._prepare = prepare
        super().__init__(model, **options)

    @staticmethod
    @functools.cache
    def _fork_server():
        return ForkServer("testbed.real_sglang.preloaded", ENVIRONMENT)

    @property
    def returncode(self):
        return self._fork_server().returncode(self.pid)

    def _launch(self, flags):
        ours, theirs = Pipe()
        with ours, theirs, self._log.open("ab") as log:
            self.pid = self._fork_server().fork(theirs, log)
            for message in (self._env, (functools.partial(_run_command, self._prepare, flags), {})):
                ours.send_bytes(cloudpickle.dumps(message))


def _run_command(prepare, flags):
    from sglang.srt import environ

    # On import, SGLang has pointed these into the cache directory of the fork server.
    os.environ.update(environ.third_party_cache_defaults())
    sys.argv = ["launch_server", *flags]
    try:
        if prepare:
            prepare()
        runpy.run_module("sglang.launch_server", run_name="__main__")
    except BaseException:  # noqa: BLE001 - nobody is listening for a reply
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
