"""A model loaded through the official vLLM wheel, which `make test` puts in a folder of its own."""

import functools
import sys
from pathlib import Path

from testbed.real_vllm.fork_server import ForkServer
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.processes import VllmError

FOLDER = Path(sys.prefix) / "official-vllm"


class OfficialInstance(Instance):
    """Calls `get_model()` on one rank and stays alive until closed. With no CPU kernels, it cannot answer.

    There is no engine and no worker: `rpc` and `call` pass an object with `vllm_config` and `get_model()`.
    """

    @staticmethod
    @functools.cache
    def _fork_server():
        if not FOLDER.is_dir():
            raise VllmError("the official wheel is not installed: run `make setup-official-vllm`")
        env = {
            "PYTHONPATH": str(FOLDER),
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CACHE_ROOT": str(FOLDER / "cache"),
        }
        return ForkServer("testbed.real_vllm.official_engine", env)
