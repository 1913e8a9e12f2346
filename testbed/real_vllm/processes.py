"""What every vLLM that the tests start has in common: its environment and its errors."""

import os

from testbed.processes import Process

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


class VllmProcess(Process):
    error_class = VllmError

    def __init__(self, env):
        super().__init__()
        # vLLM's sockets default to TMPDIR, and one of pytest's making is too long for a socket's name.
        self._env = {"VLLM_RPC_BASE_PATH": str(self.scratch), "TMPDIR": str(self.scratch)}
        self._env |= {key: str(value) for key, value in (env or {}).items()}
