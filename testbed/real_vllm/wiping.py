"""A worker extension with which a client of `vllm serve` wipes what a level-2 sleep would discard on a GPU."""

import os

from testbed.real_vllm import forks, workers


class Extension:
    wipe = workers.wipe


# Only a worker imports this, just before it builds its model.
if os.environ.get("TESTBED_AS_ON_A_GPU"):
    forks.as_on_a_gpu()
