"""A real `vllm serve`, with none of the short cuts that `Instance` takes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from testbed.real_vllm.instances import PROMPTS
from testbed.real_vllm.options import DEFAULTS
from testbed.real_vllm.processes import ProcessGroup, environment


class Server(ProcessGroup):
    """Starts `vllm serve` on a free loopback port and returns at once. Takes the options of `Instance`."""

    def __init__(self, model, *, env=None, python=None, **options):
        super().__init__(env)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        flags = _flags(DEFAULTS | {"host": "127.0.0.1", "port": port} | options)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [python or sys.executable, Path(sys.executable).with_name("vllm"), "serve", model, *flags],
                cwd=self._scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(self._env),
                process_group=0,
            )
        self.pid = self._process.pid
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @property
    def returncode(self):
        return self._process.poll()

    def wait_ready(self, timeout=240):
        self._wait(lambda: self.returncode is not None or self._healthy(), "did not start", timeout)
        if self.returncode is not None:
            raise self._error(f"exited with status {self.returncode}")
        return self

    def complete(self, prompt=PROMPTS[0], *, tokens=8, timeout=60):
        """The greedy `text` and `logprobs` for a string or a list of tokens. Compare with ==."""
        choice = self._complete(timeout, prompt=prompt, max_tokens=tokens, logprobs=5, ignore_eos=True)
        return {"text": choice["text"], "logprobs": choice["logprobs"]["top_logprobs"]}

    def first_token(self, timeout=300):
        """A plain request, for one token."""
        return self._complete(timeout, prompt=PROMPTS[0], max_tokens=1)["text"]

    def close(self):
        self._client.close()
        super().close()

    def _complete(self, timeout, **body):
        self.wait_ready()
        response = self._client.post("/v1/completions", json=body | {"temperature": 0}, timeout=timeout)
        if response.is_error:
            raise self._error(f"answered {response.status_code}: {response.text}")
        return response.json()["choices"][0]

    def _healthy(self):
        try:
            return self._client.get("/health", timeout=1).is_success
        except httpx.TransportError:
            return False


def _flags(options):
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
