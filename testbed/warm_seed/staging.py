"""How far a reader's memory rises while it streams a checkpoint, measured in a process of its own."""

import multiprocessing
import os
import time
from pathlib import Path

from testbed.warm_seed.checkpoints import streaming
from testbed.warm_seed.processes import memory_of


def reset_peak():
    """Returns the memory in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory_of(os.getpid())


def _stream_slowly(identity):
    before = reset_peak()
    with streaming(identity) as (stream, _):
        for number, _ in enumerate(stream):
            # A slow model lets the stream get as far ahead as it will. The loop holds the tensor, as vLLM's do.
            time.sleep(1.5 if number == 0 else 0)
    return memory_of(os.getpid(), "VmHWM") - before


def staging_of(identities):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map_async(_stream_slowly, identities).get(120)
