"""The one wrapper of the processes that tests start, with ports, environments and waits for them."""

import functools
import itertools
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from signal import SIGTERM

import psutil

from testbed import ROOT

PATIENCE = 60


@functools.cache
def _ports_in_turn():
    """A port may be bound a minute after it is chosen, so each of pytest's workers goes round a share of its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = range(20000, 32000, 8)[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
    return itertools.cycle(random.SystemRandom().sample(share, len(share)))


def free_port():
    """With the next ones, which a seed takes too. Below the range that outgoing connections draw from."""
    for first in itertools.islice(_ports_in_turn(), 100):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + 8):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no free ports")


def eventually(condition, seconds=10):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {seconds} s")
        time.sleep(0.02)
    return value


def clean_environment(extra=None):
    return {name: value for name, value in os.environ.items() if not name.startswith("RFORK_")} | (
        extra or {}
    )


def freeze(pid):
    """Returns once every thread has stopped: the signal alone leaves them running for a moment."""
    os.kill(pid, signal.SIGSTOP)

    def stopped(thread):
        try:
            return (thread / "stat").read_text().rpartition(") ")[2][0] in "TZX"
        except OSError:
            return True

    eventually(lambda: all(map(stopped, Path(f"/proc/{pid}/task").iterdir())), PATIENCE)


class Process:
    """A process that a test has started, with its group, its output and a scratch directory.

    `spawn` starts a command. A subclass that starts one in another way sets `pid`, and gives `returncode`.
    """

    pid = None
    error_class = AssertionError

    def __init__(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="rfork-test-", dir="/tmp"))
        self._log = self.scratch / "output"
        self._shared_memory = set()
        self._final_output = None

    def spawn(self, command, *, cwd=ROOT, stdin=subprocess.DEVNULL, **options):
        """Start a command as the leader of a new group. Its output replaces that of the last one."""
        with self._log.open("wb") as log:
            self._popen = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                stdin=stdin,
                stdout=log,
                stderr=log,
                process_group=0,
                **options,
            )
        self.pid = self._popen.pid
        return self

    @property
    def returncode(self):
        return self._popen.poll()

    @property
    def alive(self):
        return self.returncode is None

    def freeze(self):
        freeze(self.pid)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.resume()

    def kill(self):
        """SIGKILL to the first process alone."""
        if self.alive:
            self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def output(self):
        """What all its processes have printed so far. Still there after `close`."""
        if self._final_output is not None:
            return self._final_output
        return self._log.read_text(errors="replace")

    @property
    def pids(self):
        """The living processes of the group."""
        members = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    members.append(pid)
        return members

    def signal(self, number):
        """Signal every process: SIGSTOP freezes the workers too. `os.kill(pid, ...)` reaches only one."""
        self._note_shared_memory()
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, number=SIGTERM, timeout=30):
        """Signal the first process alone, as an orchestrator does. Returns the exit status."""
        self._note_shared_memory()
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)
        return self.wait_exit(timeout)

    def wait_exit(self, timeout=30):
        self._wait(lambda: self.returncode is not None, "did not exit", timeout)
        return self.returncode

    def wait_output(self, text, timeout=60):
        self._wait(lambda: text in self.output or not self.pids, f"did not print {text!r}", timeout)
        if text not in self.output:
            raise self._error(f"exited without printing {text!r}")

    def wait_for(self, pattern, timeout=120):
        """The first match of `pattern` in the output."""
        self._wait(
            lambda: re.search(pattern, self.output) or not self.alive, f"did not print {pattern!r}", timeout
        )
        if not (match := re.search(pattern, self.output)):
            raise self._error(f"exited without printing {pattern!r}")
        return match

    def close(self):
        """Kill the whole group, and remove what it leaves behind."""
        if self._final_output is not None:
            return
        self._note_shared_memory()
        if self.pid:
            self._wait(self._kill_members, "survived SIGKILL", 30)
        self._final_output = self.output
        shutil.rmtree(self.scratch)
        for path in self._shared_memory:
            path.unlink(missing_ok=True)

    def _kill_members(self):
        """True once none is left."""
        members = self.pids
        for pid in members:
            with suppress(OSError, psutil.Error):
                # Python's resource tracker outlives the others to remove their shared memory, then exits.
                tracker = "multiprocessing.resource_tracker" in " ".join(psutil.Process(pid).cmdline())
                os.kill(pid, signal.SIGCONT if tracker else signal.SIGKILL)
        return not members and self.returncode is not None

    def _note_shared_memory(self):
        # No tracker knows of the all-reduce's segments, and a test may kill the tracker too.
        for pid in self.pids:
            with suppress(OSError):
                mapped = (line.split()[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
                self._shared_memory |= {Path(name) for name in mapped if _is_segment(name)}

    def _wait(self, condition, complaint, timeout):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                raise self._error(f"{complaint} within {timeout} s")
            time.sleep(0.02)

    def _error(self, what):
        return self.error_class(
            f"{type(self).__name__} (pid {self.pid}) {what}\n--- its output ---\n{self.output}"
        )


def _is_segment(name):
    """Python's segments and those of vLLM's CPU all-reduce; never a checkpoint that lives in /dev/shm."""
    return name.startswith("/dev/shm/") and name.count("/") == 3
