"""Scenarios for test_staging.py, which runs each in a process whose CUDA driver is stand_in_cuda.c."""

import ctypes
import itertools
import sys
from contextlib import suppress

import numpy as np

from rfork.transfer import (
    AgentConfig,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
    create_agent,
)
from rfork.transfer.ranges import engine_regions
from testbed.transfer.buffers import MIB, pattern

DRAM, VRAM = MemoryType.DRAM, MemoryType.VRAM

driver = ctypes.CDLL("libcuda.so.1")
driver.allocate.argtypes, driver.allocate.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_uint64


def place(kind, array):
    address = array.ctypes.data if kind is DRAM else driver.allocate(array.ctypes.data, array.size)
    return MemoryDescs(kind, [(address, array.size, 0)])


def pair():
    seed = create_agent("stream", AgentConfig("seed", use_listen_thread=True))
    return seed, create_agent("stream", AgentConfig("reader", num_workers=4, timeout=5))


def start_read(reader, local, remote):
    return reader.submit_transfer_requests(TransferRequest(TransferOp.READ, local, remote, "seed"))


def every_pair_of_memory_types():
    seed, reader = pair()
    source = pattern(70 * MIB + 5, 1)  # More than all the pinned buffers.
    reads = []
    for here, there in itertools.product((DRAM, VRAM), repeat=2):
        target = np.zeros_like(source)
        reads.append((target, place(here, target), place(there, source)))
        reader.register_memory(reads[-1][1])
        seed.register_memory(reads[-1][2])
    assert driver.count_pinned_allocations() == 1
    reader.load_remote_agent("seed", seed.get_local_agent_desc())
    for status in [start_read(reader, local, remote) for _, local, remote in reads]:
        assert status.wait() is TransferState.SUCCESS, status.error
    assert all(np.array_equal(target, source) for target, _, _ in reads)
    assert driver.count_pinned_allocations() == 1


def failed_copies_return_their_buffers():
    seed, reader = pair()
    source, target = pattern(1000, 1), np.zeros(1000, np.uint8)
    remote, local = place(VRAM, source), place(VRAM, target)
    nowhere = MemoryDescs(VRAM, [(4096, 1000, 0)])
    for agent, descs in itertools.product((seed, reader), (remote, local, nowhere)):
        agent.register_memory(descs)
    reader.load_remote_agent("seed", seed.get_local_agent_desc())
    for _ in range(70):
        assert start_read(reader, local, nowhere).wait() is TransferState.FAILURE
        assert (status := start_read(reader, nowhere, remote)).wait() is TransferState.FAILURE
        assert "CUDA_ERROR_INVALID_VALUE" in status.error.detail
    assert start_read(reader, local, remote).wait() is TransferState.SUCCESS
    assert np.array_equal(target, source)


def regions_stay_inside_their_allocations():
    backing = np.zeros(2000, np.uint8)
    first, second = (place(VRAM, half).descs[0].addr for half in (backing[:1000], backing[1000:]))
    descs = MemoryDescs(VRAM, [(first, 10, 0), (first + 990, 10, 0), (second, 10, 0)])
    assert engine_regions(descs, limit=1) == [(first, 1000, 0), (second, 10, 0)]
    with suppress(TransferError):
        engine_regions(MemoryDescs(VRAM, [(4096, 1, 0)]))
        raise AssertionError("an address outside every allocation was accepted")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert driver.thread_is_as_it_was()
