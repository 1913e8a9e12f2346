"""Synthetic weights, and what the benchmarks share."""

import ctypes
import os
import platform
import re
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
import xxhash

from rfork.util.memory import fault_in, host_view, prefer_huge_pages
from testbed.peer import Peer

MIB, GIB = 1 << 20, 1 << 30


def empty_model(nbytes, tensors):
    """In fresh memory: no page of it has been touched."""
    model = torch.nn.Module()
    for index in range(tensors):
        model.register_buffer(f"w{index}", torch.empty(nbytes // tensors // 2, dtype=torch.bfloat16))
    return model


def views(model):
    return [host_view(tensor.data_ptr(), tensor.nbytes) for tensor in model.buffers()]


def make_resident(model):
    """As a card's memory is: no method has a page to fault in."""
    for tensor in model.buffers():
        ctypes.memset(
            tensor.data_ptr(), 0, tensor.nbytes
        )  # torch's threads would spin on into the stopwatch.


def fill(model):
    """The same random bytes in every process, and other ones in every tensor."""
    buffers = views(model)
    noise = np.random.default_rng(0).bytes(len(buffers[0]) + len(buffers))
    for index, view in enumerate(buffers):
        view[:] = memoryview(noise)[index : index + len(view)]
    return model


def checksum(model):
    digest = xxhash.xxh3_64()
    for view in views(model):
        digest.update(view)
    return digest.hexdigest()


def reclaim_from_hypervisor(nbytes):
    """A virtual machine gives idle pages back to its host, which would slow down whoever runs first."""
    # Small pages and huge ones come from different free lists, and each method should find its kind.
    blocks = [torch.empty(nbytes, dtype=torch.uint8) for _ in range(2)]
    small, huge = ([(block.data_ptr(), block.data_ptr() + nbytes)] for block in blocks)
    prefer_huge_pages(huge)
    fault_in(huge + small)


def process_memory(counter):
    return int(re.search(rf"{counter}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def spread(values, digits=2):
    if not values:
        return "not run"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def print_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    print(f"{cores}, torch {torch.__version__}\n")


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def verdict(met):
    return "met" if met else "MISSED"


@contextmanager
def processes():
    """Gives a function that starts a process. They find no one else's seeds, and are killed on the way out."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start(env=None, prefix=None):
            peer = Peer({"TMPDIR": folder} | (env or {}), prefix)
            stack.callback(peer.close)
            return peer

        yield start
