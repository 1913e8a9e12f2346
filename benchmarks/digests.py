"""The device digest beside one pass over the same memory: python -m benchmarks.digests

It runs on a CUDA card if there is one. Otherwise the same torch code runs on one core, timed in CPU time.
"""

import statistics
import time

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rfork.payload import Chunks
from rfork.weights.digests import digest_chunks
from rfork.weights.extent import Extent

MIB, GIB = 1 << 20, 1 << 30
TOTAL_BYTES = 512 * MIB
ROUNDS = 7


class Kernels(TorchDispatchMode):
    """Counts the operations that a device would launch a kernel for, and the bytes that they touch."""

    def __init__(self):
        super().__init__()
        self.launches = self.nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.overloadpacket not in (torch.ops.aten.empty, torch.ops.aten.set_):
            given = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
            self.launches += 1
            self.nbytes += sum(item.nbytes for item in (*given, result) if isinstance(item, torch.Tensor))
        return result


def measure(extent, chunk_size, clock):
    chunks = Chunks([extent.nbytes], chunk_size)
    ids = np.arange(len(chunks))
    seconds = {"sum": [], "digest": []}
    for _ in range(ROUNDS):
        started = clock()
        extent.as_bytes().view(torch.int64).sum().item()
        seconds["sum"].append((summed := clock()) - started)
        digest_chunks([extent], chunks, ids, "prime_sums")
        seconds["digest"].append(clock() - summed)
    with Kernels() as kernels:
        digest_chunks([extent], chunks, ids, "prime_sums")
    rates = " | ".join(f"{extent.nbytes / GIB / statistics.median(own):.1f}" for own in seconds.values())
    ratio = statistics.median(one / ours for one, ours in zip(*seconds.values(), strict=True))
    print(
        f"| {chunk_size // MIB} MiB | {rates} | {ratio:.2f} "
        f"| {kernels.launches / len(chunks):.1f} | {kernels.nbytes / extent.nbytes:.2f} |"
    )


def main():
    on_a_card = torch.cuda.is_available()
    torch.set_num_threads(1)
    data = torch.randint(1 << 62, (TOTAL_BYTES // 8,), device="cuda" if on_a_card else "cpu")
    print(f"{TOTAL_BYTES // MIB} MiB on {torch.cuda.get_device_name() if on_a_card else 'one core'}\n")
    print("| chunk | one sum, GiB/s | `prime_sums`, GiB/s | ratio | kernels a chunk | passes over memory |")
    print("|---|---|---|---|---|---|")
    for chunk_size in (MIB, 4 * MIB, 16 * MIB):
        extent = Extent(data.untyped_storage(), 0, TOTAL_BYTES)
        measure(extent, chunk_size, time.perf_counter if on_a_card else time.process_time)


if __name__ == "__main__":
    main()
