"""Seeds, replicas and transfer agents as real processes.

`peer.call(function, ...)` runs any importable function there. `swarm.roles` and `transfer.roles` have the usual ones.
"""

import importlib
import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

from rfork.transfer.backends import is_installed
from testbed.processes import PATIENCE, Process

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rfork.api", "testbed.swarm.roles", "pytest"])

TRANSPORTS = {
    name: environment
    for name, environment in {
        "stream": {},
        "mooncake": {},
        "nixl": {},
        "nixl-tcp": {"UCX_TLS": "tcp", "RFORK_INSECURE": "true"},
    }.items()
    if is_installed(name.removesuffix("-tcp"))
}
"""Each way of moving bytes that this machine has, as the variables that select it."""
for _name, _environment in TRANSPORTS.items():
    _environment["RFORK_TRANSPORT"] = _name.removesuffix("-tcp")


class PeerDied(Exception):
    pass


class Peer(Process):
    """A process with this one's environment as it is now, and `env` on top.

    It is forked from a server that has imported torch and rfork already. With `prefix`, a command such as
    `ip netns exec NAME` or an empty one, it is a new interpreter that has imported no torch. Its `output` has
    rfork's log from DEBUG up.
    """

    def __init__(self, env=None, prefix=None):
        super().__init__()
        self._forked, log = None, str(self._log)
        self._log.touch()
        self._pipe, theirs = _context.Pipe()
        environment = os.environ | (env or {})
        with theirs:
            if prefix is None:
                self._forked = _context.Process(target=_run, args=(theirs, environment, log), daemon=True)
                self._forked.start()
                self.pid = self._forked.pid
            else:
                command = [*prefix, sys.executable, "-m", __name__, theirs.fileno(), log]
                self.spawn(command, pass_fds=[theirs.fileno()], env=environment)
        self._numbers = itertools.count()
        self._pending = {}
        self._lock = threading.Lock()
        self._collector = threading.Thread(target=self._collect, daemon=True)
        self._collector.start()

    def start(self, function, *args, **keywords):
        """A Future of the call, which runs on a thread of its own there."""
        future, number = Future(), next(self._numbers)
        with self._lock:
            if self._pipe.closed:
                raise PeerDied(self.output)
            self._pending[number] = future
            self._pipe.send((number, function, args, keywords))
        return future

    def call(self, function, *args, **keywords):
        return self.start(function, *args, **keywords).result(PATIENCE)

    @property
    def returncode(self):
        return self._forked.exitcode if self._forked else super().returncode

    def kill(self):
        super().kill()
        self._collector.join(PATIENCE)

    def close(self):
        self.kill()
        super().close()

    @property
    def descriptors(self):
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))

    def _collect(self):
        try:
            while True:
                number, value, error = self._pipe.recv()
                future = self._pending.pop(number)
                future.set_exception(error) if error else future.set_result(value)
        except (EOFError, OSError):
            with self._lock:
                self._pipe.close()
            for future in self._pending.values():
                future.set_exception(PeerDied(self.output))


def _run(pipe, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # The interpreter read PYTHONPATH when the server started.
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    logging.basicConfig(format="%(relativeCreated)d %(levelname)s %(message)s")
    logging.getLogger("rfork").setLevel(logging.DEBUG)
    sending = threading.Lock()

    def answer(number, function, args, keywords):
        value = error = None
        try:
            value = function(*args, **keywords)
        except Exception as raised:  # noqa: BLE001 - raised again, in the caller
            error = raised
            error.add_note(traceback.format_exc())
        with sending:
            pipe.send((number, value, error))

    try:
        while True:
            threading.Thread(target=answer, args=pipe.recv(), daemon=True).start()
    except EOFError:
        os._exit(0)


if __name__ == "__main__":
    # Or a process that the peer starts would hold the pipe open after its death.
    os.set_inheritable(int(sys.argv[1]), False)
    _run(Connection(int(sys.argv[1])), dict(os.environ), sys.argv[2])
