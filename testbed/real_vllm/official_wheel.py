"""A model loaded through an official vLLM wheel. `make test` unpacks one for each tested release."""

import functools
import os
import sys
from pathlib import Path

from rfork.vllm.versions import TESTED_VERSIONS
from testbed.real_vllm.fork_server import ForkServer
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.processes import VllmError

WHEELS = {version: Path(sys.prefix) / "official-vllm" / version for version in TESTED_VERSIONS}
OLDEST, *_, NEWEST = WHEELS


def wheel_environment(version):
    """The variables with which a process imports that release."""
    if not WHEELS[version].is_dir():
        raise VllmError(f"the official {version} wheel is not installed: run `make setup-official-vllm`")
    # Setup compiles none of it, since the tests import only a small part.
    path = [str(WHEELS[version]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": ""}


class OfficialInstance(Instance):
    """Calls `get_model()` on one rank and stays alive until closed. With no CPU kernels, it cannot answer.

    There is no engine and no worker: `rpc` and `call` pass an object with `vllm_config` and `get_model()`.
    """

    def __init__(self, model, *, version=NEWEST, **options):
        self._fork_server = functools.partial(_fork_server, version)
        super().__init__(model, **options)


@functools.cache
def _fork_server(version):
    env = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(WHEELS[version] / "cache")}
    return ForkServer("testbed.real_vllm.official_engine", wheel_environment(version) | env)
