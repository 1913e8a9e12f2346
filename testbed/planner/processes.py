"""Real planner and Redis processes on loopback, as context managers."""

import sys
import tempfile
from contextlib import contextmanager

from testbed.processes import Process, clean_environment, free_port

PLANNER_COMMAND = [sys.executable, "-m", "seed_server.planner.main"]


class Server(Process):
    """A process that is ready once it has printed `ready`, and can be started again on its port."""

    def __init__(self, command, ready, env=None):
        super().__init__()
        self.url = None
        self._command, self._ready, self._env = command, ready, clean_environment(env)

    def start(self):
        return self.spawn(self._command, env=self._env).wait_for(self._ready)

    def restart(self):
        self.kill()
        self.start()


@contextmanager
def running_planner(*flags, env=None):
    port = free_port()
    command = [*PLANNER_COMMAND, "--port", str(port), *map(str, flags)]
    with Server(command, r"listening on (\S+) ", env) as planner:
        planner.url = planner.start()[1]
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
        with Server(command, "Ready to accept connections") as redis:
            redis.start()
            redis.url = f"redis{'s' if tls else ''}://{f':{password}@' if password else ''}127.0.0.1:{port}"
            yield redis
