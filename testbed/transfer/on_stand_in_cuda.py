"""Scenarios for test_staging.py, which runs each in a process whose CUDA driver is stand_in_cuda.c."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from rfork.swarm.exposure import LEAST_BYTES
from rfork.swarm.offering.publication import PackedCopy
from rfork.transfer import create_agent
from rfork.transfer.ranges import engine_regions
from rfork.transfer.stream import staging
from rfork.transfer.types import (
    AgentConfig,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
)
from rfork.util.memory import host_view
from testbed.processes import PATIENCE
from testbed.transfer import stand_in_cuda
from testbed.transfer.buffers import MIB, pattern

DRAM, VRAM = MemoryType.DRAM, MemoryType.VRAM

driver = stand_in_cuda.load()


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
    source = pattern(70 * MIB + 5, 1)  # More than two of the largest buffers.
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


def every_pair_with_copies_in_the_background():
    driver.start_copy_engines()
    every_pair_of_memory_types()


def scattered_ranges_share_buffers():
    seed, reader = pair()
    source, target = pattern(40 * MIB, 1), np.zeros(40 * MIB, np.uint8)
    remote, local = place(VRAM, source), place(VRAM, target)
    seed.register_memory(remote)
    reader.register_memory(local)
    reader.load_remote_agent("seed", seed.get_local_agent_desc())
    stride, length = 10 << 10, 10_001  # The last range in a buffer is cut in two.
    order = np.random.default_rng(0).permutation(len(source) // stride).tolist()
    here, there = (
        MemoryDescs(VRAM, [(0, 0, 5), *((side.descs[0].addr + slot * stride, length, 0) for slot in slots)])
        for side, slots in ((local, sorted(order)), (remote, order))
    )
    assert start_read(reader, here, there).wait() is TransferState.SUCCESS
    expected = source.reshape(-1, stride)[order]
    expected[:, length:] = 0
    assert np.array_equal(target, expected.ravel())


def a_copy_is_under_way_while_the_socket_works():
    descs = place(VRAM, memory := np.zeros(104 * MIB, np.uint8)).descs
    staging.prepare(0)
    for move, overlapping in (
        (lambda use: staging.download(descs, use, 5, len(memory)), [1, 1, 1, 0]),
        (lambda use: staging.upload(descs, use, 5), [0, 1, 1, 1]),
    ):
        seen, before = [], driver.count_calls_without_gil()
        move(lambda view, seen=seen: seen.append((len(view) // MIB, driver.count_queued_copies())))
        assert seen == list(zip([32, 32, 32, 8], overlapping, strict=True))
        assert driver.count_queued_copies() == 0
        # Only a wait for a buffer gives the GIL away.
        assert 0 < driver.count_calls_without_gil() - before <= len(seen)


def no_copy_outlives_a_failed_transfer():
    descs = place(VRAM, memory := np.zeros(100 * MIB, np.uint8)).descs
    staging.prepare(0)
    for move in (
        lambda use: staging.download(descs, use, 5, len(memory)),
        lambda use: staging.upload(descs, use, 5),
    ):
        queued = []

        def fail_once_a_copy_is_queued(_, queued=queued):
            queued.append(driver.count_queued_copies())
            if queued[-1]:
                raise ConnectionError

        with suppress(ConnectionError):
            move(fail_once_a_copy_is_queued)
        assert (queued[-1], driver.count_queued_copies()) == (1, 0)


def frozen_readers_leave_buffers_for_the_others():
    descs = place(VRAM, source := pattern(24 * MIB, 1)).descs
    staging.prepare(0)
    frozen, thaw, count, received = threading.Semaphore(0), threading.Event(), 56, bytearray()

    def freeze(_):
        frozen.release()
        thaw.wait(PATIENCE)

    with ThreadPoolExecutor(count) as pool:
        try:
            for _ in range(count):
                pool.submit(staging.download, descs, freeze, 5, 8 * MIB)
                assert frozen.acquire(timeout=PATIENCE)
            staging.download(descs, received.extend, 0, len(source))
        finally:
            thaw.set()
    assert received == source.tobytes()


def a_paced_seed_sends_small_steps():
    seed = create_agent("stream", AgentConfig("seed", use_listen_thread=True, max_rate=4 * MIB))
    reader = create_agent("stream", AgentConfig("reader"))
    source, target = pattern(MIB, 1), np.zeros(MIB, np.uint8)
    seed.register_memory(remote := place(VRAM, source))
    reader.register_memory(local := place(DRAM, target))
    reader.load_remote_agent("seed", seed.get_local_agent_desc())
    before = driver.count_calls_without_gil()
    assert start_read(reader, local, remote).wait() is TransferState.SUCCESS
    assert driver.count_calls_without_gil() - before >= 25
    assert np.array_equal(target, source)


def failed_copies_return_their_buffers():
    seed, reader = pair()
    source, target = pattern(1000, 1), np.zeros(1000, np.uint8)
    remote, local = place(VRAM, source), place(VRAM, target)
    nowhere = MemoryDescs(VRAM, [(4096, 1000, 0)])
    for agent, descs in itertools.product((seed, reader), (remote, local, nowhere)):
        agent.register_memory(descs)
    reader.load_remote_agent("seed", seed.get_local_agent_desc())
    for _ in range(90):
        assert start_read(reader, local, nowhere).wait() is TransferState.FAILURE
        assert (status := start_read(reader, nowhere, remote)).wait() is TransferState.FAILURE
        assert "CUDA_ERROR_INVALID_VALUE" in status.error.detail
    assert start_read(reader, local, remote).wait() is TransferState.SUCCESS
    assert np.array_equal(target, source)


def regions_hold_no_more_of_an_allocation_than_the_tensors():
    backing = np.zeros(4000, np.uint8)
    first, second, third, _ = (place(VRAM, part).descs[0].addr for part in np.split(backing, 4))
    # The last range spans two allocations, as a tensor does with expandable segments.
    descs = MemoryDescs(VRAM, [(first + 500, 10, 0), (first + 10, 10, 0), (second + 990, 20, 0)])
    assert engine_regions(descs) == [
        (first + 10, 10, 0),
        (first + 500, 10, 0),
        (second + 990, 10, 0),
        (third, 10, 0),
    ]
    with suppress(TransferError):
        engine_regions(MemoryDescs(VRAM, [(4096, 1, 0)]))
        raise AssertionError("an address outside every allocation was accepted")


def small_tensors_are_packed_for_a_stock_client():
    sources = [pattern(size, size) for size in (4, 1000, LEAST_BYTES, 64)]
    segments = [
        SimpleNamespace(address=place(VRAM, each).descs[0].addr, nbytes=each.size, device_index=0, padding=0)
        for each in sources
    ]
    staging.prepare(0)
    held = []
    addresses = PackedCopy(segments, SimpleNamespace(hold_segment=held.append)).addresses
    assert ([buffer.nbytes for buffer in held], addresses[2]) == ([1068], segments[2].address)
    assert all(host_view(addresses[n], sources[n].size) == sources[n].tobytes() for n in (0, 1, 3))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert driver.thread_is_as_it_was()
