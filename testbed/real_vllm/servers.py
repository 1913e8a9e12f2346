"""A real `vllm serve`. `Server` takes none of the short cuts that `Instance` does."""

import functools
import json
import os
import sys
import traceback
from multiprocessing import Pipe
from pathlib import Path

import cloudpickle
import httpx

from testbed.processes import free_port
from testbed.real_vllm.instances import PROMPTS, Instance
from testbed.real_vllm.options import DEFAULTS
from testbed.real_vllm.processes import VllmProcess, environment


class Server(VllmProcess):
    """Starts `vllm serve` on a free loopback port and returns at once. Takes the options of `Instance`."""

    def __init__(self, model, *, env=None, **options):
        super().__init__(env)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = flags_of(DEFAULTS | {"host": "127.0.0.1", "port": port} | options)
        self._launch(["serve", str(model), *flags])
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def _launch(self, arguments):
        command = [sys.executable, Path(sys.executable).with_name("vllm"), *arguments]
        self.spawn(command, cwd=self.scratch, env=environment(self._env))

    def wait_ready(self, timeout=240):
        self._wait(lambda: self.returncode is not None or self._healthy(), "did not start", timeout)
        if self.returncode is not None:
            raise self._error(f"exited with status {self.returncode}")
        return self

    def complete(self, prompt=PROMPTS[0], *, tokens=8, timeout=60):
        """The greedy `text` and `logprobs` for a string or a list of tokens. Compare with ==."""
        response = self.request(timeout, prompt=prompt, max_tokens=tokens, logprobs=5, ignore_eos=True)
        (choice,) = response.json()["choices"]
        return {"text": choice["text"], "logprobs": choice["logprobs"]["top_logprobs"]}

    def first_token(self, timeout=300):
        """A plain request, for one token."""
        return self.request(timeout, prompt=PROMPTS[0], max_tokens=1).json()["choices"][0]["text"]

    def post(self, route, timeout=300, **body):
        """A call of one of the routes that VLLM_SERVER_DEV_MODE adds, such as `/sleep?level=2`."""
        response = self._client.post(route, json=body or None, timeout=timeout)
        if response.is_error:
            raise self._error(f"answered {response.status_code}: {response.text}")

    def close(self):
        self._client.close()
        super().close()

    def request(self, timeout=60, **body):
        """The whole response to a greedy completion."""
        self.wait_ready()
        response = self._client.post("/v1/completions", json=body | {"temperature": 0}, timeout=timeout)
        if response.is_error:
            raise self._error(f"answered {response.status_code}: {response.text}")
        return response

    def _healthy(self):
        try:
            return self._client.get("/health", timeout=1).is_success
        except httpx.TransportError:
            return False


class ForkedServer(Server):
    """`vllm serve` too, but spared its imports by the fork server of `like`. It takes `prepare`."""

    def __init__(self, model, *, like=Instance, prepare=None, **options):
        self._forks, self._prepare = like._fork_server(), prepare
        super().__init__(model, **options)

    @property
    def returncode(self):
        return self._forks.returncode(self.pid)

    def _launch(self, arguments):
        ours, theirs = Pipe()
        with ours, theirs, self._log.open("ab") as log:
            self.pid = self._forks.fork(theirs, log)
            for message in (self._env, (functools.partial(_run_command, self._prepare, arguments), {})):
                ours.send_bytes(cloudpickle.dumps(message))


def _run_command(prepare, arguments):
    from vllm.entrypoints.cli.main import main

    if prepare:
        prepare()
    sys.argv = ["vllm", *arguments]
    try:
        main()
    except BaseException:  # noqa: BLE001 - nobody is listening for a reply
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def flags_of(options):
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
