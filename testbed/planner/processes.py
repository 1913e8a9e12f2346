"""Real planner and Redis processes on loopback, as context managers."""

import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from testbed.processes import clean_environment, eventually, free_port, freeze

PLANNER_COMMAND = [sys.executable, "-m", "seed_server.planner.main"]
_START_SECONDS = 60


class Server:
    """A process that can be frozen, killed and started again on its port. `url` reaches it."""

    def __init__(self, command, ready, folder, env=None):
        self.url = None
        self.process = None
        self._command = command
        self._ready = ready
        self._log = Path(folder, "log")
        self._env = clean_environment(env)

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=subprocess.STDOUT
            )
        eventually(
            lambda: re.search(self._ready, self.log) or self.process.poll() is not None, _START_SECONDS
        )
        if self.process.poll() is not None:
            raise RuntimeError(f"the server did not start:\n{self.log}")

    def kill(self):
        self.process.kill()
        self.process.wait(10)

    def restart(self):
        self.kill()
        self.start()

    @contextmanager
    def frozen(self):
        freeze(self.process.pid)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def _running(server):
    try:
        server.start()
        yield server
    finally:
        if server.process is not None:
            server.kill()


@contextmanager
def running_planner(*flags, env=None):
    port = free_port()
    command = [*PLANNER_COMMAND, "--port", str(port), *map(str, flags)]
    with (
        tempfile.TemporaryDirectory() as folder,
        _running(Server(command, r"listening on \S+ ", folder, env)) as planner,
    ):
        planner.url = re.search(r"listening on (\S+) ", planner.log)[1]
        yield planner


@contextmanager
def running_redis(password=None, tls=None):
    """`tls` is a certificate's path and its key's. A restart loses the data."""
    port = str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", folder]
        command += ["--requirepass", password] if password else []
        if tls:
            command += ["--port", "0", "--tls-port", port, "--tls-auth-clients", "no"]
            command += ["--tls-cert-file", str(tls[0]), "--tls-key-file", str(tls[1])]
        else:
            command += ["--port", port]
        with _running(Server(command, "Ready to accept connections", folder)) as redis:
            redis.url = f"redis{'s' if tls else ''}://{f':{password}@' if password else ''}127.0.0.1:{port}"
            yield redis
