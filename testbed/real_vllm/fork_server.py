"""A process that imports vLLM once and forks each instance, which spares each some 15 s."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback

from testbed import ROOT
from testbed.real_vllm import child
from testbed.real_vllm.processes import VllmError, environment

IMPORT_TIMEOUT = 240


class ForkServer:
    """The tests' end. `engine` names a module with `preload()` and a class `Engine`."""

    def __init__(self, engine, env):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(IMPORT_TIMEOUT)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, engine],
                stdin=theirs,
                cwd=ROOT,
                env=environment(env),
                # Ctrl-C is for the tests, whose clean-up still needs this process.
                start_new_session=True,
            )
        atexit.register(self._close)

    def fork(self, connection, log):
        """Start a child that takes orders on `connection` and prints to `log`. Returns its pid."""
        return self._ask(None, [connection.fileno(), log.fileno()])

    def returncode(self, pid):
        return self._ask(pid, [])

    def _ask(self, request, descriptors):
        with self._lock:
            try:
                socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
                return json.loads(self._socket.recv(64))
            except BaseException as error:
                # A late reply would be taken for the answer to the next question.
                self._socket.close()
                if isinstance(error, OSError | ValueError):
                    raise VllmError("the fork server is gone: see the first failure's stderr") from error
                raise

    def _close(self):
        self._socket.close()
        self._process.wait(IMPORT_TIMEOUT)


def main(engine_name):
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    engine = importlib.import_module(engine_name)
    # Collections walk every imported object, and vLLM asks for several in each start.
    gc.disable()
    engine.preload()
    gc.freeze()
    gc.enable()

    children = []
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not request:
                return
            if descriptors:
                children.append(reply := _fork(engine, control, *descriptors))
            else:
                reply = _returncode(json.loads(request))
            control.send(json.dumps(reply).encode())
    finally:
        # However the tests ended, no instance outlives them.
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def _fork(engine, control, connection, log):
    pid = os.fork()
    if pid:
        os.setpgid(pid, pid)
        os.close(connection)
        os.close(log)
        return pid
    try:
        os.setpgid(0, 0)
        control.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        child.run(engine.Engine, connection)
    except BaseException:  # noqa: BLE001 - a child must never return into the server's loop
        traceback.print_exc()
    finally:
        os._exit(1)


def _returncode(pid):
    # Children are never reaped, so a signal sent to a dead one's pid cannot reach a stranger.
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if status is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


if __name__ == "__main__":
    main(sys.argv[1])
    # Tearing torch down takes seconds, and there is nothing to save.
    os._exit(0)
