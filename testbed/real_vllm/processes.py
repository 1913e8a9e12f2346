"""What every vLLM that the tests start has in common: a process group, its output and its clean-up."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil

CPU_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Even in eager mode, the sampler would compile a helper: 14 s in each new TMPDIR.
    "TORCH_COMPILE_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
    "NO_COLOR": "1",
}


class VllmError(Exception):
    """vLLM failed, died or missed a deadline. The message ends with its output."""


def environment(extra):
    """The caller's environment, less any settings of theirs that would change a test."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RFORK_", "VLLM_"))}
    return inherited | CPU_ENVIRONMENT | extra


class ProcessGroup:
    """A subclass starts a group leader that writes to `_log`, sets `pid`, and gives `returncode`."""

    pid = None

    def __init__(self, env):
        self._scratch = Path(tempfile.mkdtemp(prefix="vllm-", dir="/tmp"))
        self._log = self._scratch / "output"
        # vLLM's sockets default to TMPDIR, and one of pytest's making is too long for a socket's name.
        self._env = {"VLLM_RPC_BASE_PATH": str(self._scratch), "TMPDIR": str(self._scratch)}
        self._env |= {key: str(value) for key, value in (env or {}).items()}
        self._shared_memory = set()
        self._final_output = None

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
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    members.append(pid)
        return members

    def signal(self, number):
        """Signal every process: SIGSTOP freezes the workers too. `os.kill(pid, ...)` reaches only one."""
        self._note_shared_memory()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def terminate(self, timeout=30):
        """SIGTERM to the first process alone, as an orchestrator sends it. Returns the exit status."""
        self._note_shared_memory()
        os.kill(self.pid, signal.SIGTERM)
        return self.wait_exit(timeout)

    def wait_exit(self, timeout=30):
        self._wait(lambda: self.returncode is not None, "did not exit", timeout)
        return self.returncode

    def wait_output(self, text, timeout=60):
        self._wait(lambda: text in self.output or not self.pids, f"did not print {text!r}", timeout)
        if text not in self.output:
            raise self._error(f"exited without printing {text!r}")

    def close(self):
        """Kill the whole group, and remove what it leaves behind."""
        if self._final_output is not None:
            return
        self._note_shared_memory()
        self._wait(self._kill_members, "survived SIGKILL", 30)
        self._final_output = self.output
        shutil.rmtree(self._scratch)
        for path in self._shared_memory:
            path.unlink(missing_ok=True)

    def _kill_members(self):
        """True once none is left."""
        members = self.pids
        for pid in members:
            with contextlib.suppress(OSError, psutil.Error):
                # Python's resource tracker outlives the others to remove their shared memory, then exits.
                tracker = "multiprocessing.resource_tracker" in " ".join(psutil.Process(pid).cmdline())
                os.kill(pid, signal.SIGCONT if tracker else signal.SIGKILL)
        return not members and self.returncode is not None

    def _note_shared_memory(self):
        # No tracker knows of the all-reduce's segments, and a test may kill the tracker too.
        for pid in self.pids:
            with contextlib.suppress(OSError):
                mapped = (line.split()[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
                self._shared_memory |= {Path(name) for name in mapped if _is_segment(name)}

    def _wait(self, condition, complaint, timeout):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                raise self._error(f"{complaint} within {timeout} s")
            time.sleep(0.02)

    def _error(self, what):
        return VllmError(f"vLLM (pid {self.pid}) {what}\n--- its output ---\n{self.output}")


def _is_segment(name):
    """Python's segments and those of vLLM's CPU all-reduce; never a checkpoint that lives in /dev/shm."""
    return name.startswith("/dev/shm/") and name.count("/") == 3
