"""A Pod's command, run on this host at a loopback address."""

import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from testbed import ROOT
from testbed.real_vllm.processes import VllmProcess, environment


class Container(VllmProcess):
    """Starts at once."""

    def __init__(self, pod, command=None):
        super().__init__(pod.env)
        self.pod = pod
        self._environment = environment(self._env)
        self._environment["PATH"] = f"{Path(sys.executable).parent}:{self._environment['PATH']}"
        self._environment["PYTHONPATH"] = str(ROOT)
        self.spawn(command or pod.command, cwd=self.scratch, env=self._environment)
        self._client = httpx.Client(timeout=30, trust_env=False)

    def close(self):
        self._client.close()
        super().close()

    def wait_for_probes(self):
        """Until each HTTP probe has passed."""
        probes = [probe["httpGet"] for name, probe in self.pod.container.items() if name.endswith("Probe")]

        def passes(probe):
            if self.returncode is not None:
                raise self._error(f"exited with status {self.returncode}")
            try:
                return self.get(probe["port"], probe["path"]).is_success
            except httpx.TransportError:
                time.sleep(0.2)
                return False

        self._wait(lambda: all(map(passes, probes)), "did not pass its probes", 240)

    def get(self, port, path, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self._client.get(self.pod.url(port, path), headers=headers)

    def scrape(self, port, token):
        text = self.get(port, "/metrics", token).raise_for_status().text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def exec(self, *command):
        """The output of a command that must succeed, as with `kubectl exec`."""
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
