"""A model loaded by an official vLLM wheel, on a stand-in card, in a process of its own."""

import functools

from testbed.real_vllm.fork_server import ForkServer
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.official_wheel import WHEELS, wheel_environment

# As deployed, where the other tests choose what is quick on a CPU. Loading compiles nothing.
OPTIONS = {
    "dtype": "auto",
    "enforce_eager": False,
    "enable_prefix_caching": None,
    "skip_tokenizer_init": True,
}


class CudaInstance(Instance):
    """Calls `get_model()` on one rank and stays alive until closed. It cannot answer.

    `call` and `rpc` pass an object with `vllm_config` and `get_model()`.
    """

    def __init__(self, model, *, version, capability, **options):
        self._fork_server = functools.partial(_fork_server, version, capability)
        super().__init__(model, **OPTIONS | options)


@functools.cache
def _fork_server(version, capability):
    wheel = WHEELS[version]
    env = wheel_environment(version) | {
        "LANE_WHEEL": str(wheel),
        "LANE_CAPABILITY": str(capability),
        "VLLM_CACHE_ROOT": str(wheel / "cuda-lane-cache"),
        # vLLM then keeps Triton, though it finds no driver.
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    return ForkServer("testbed.cuda_lane.engine", env)
