"""What the processes of benchmarks.busy_seed do. Without a card, they import no torch."""

import threading
import time

from rfork.transfer import create_agent
from rfork.transfer.types import AgentConfig, MemoryDescs, MemoryType, TransferOp, TransferRequest
from testbed.transfer import stand_in_cuda
from testbed.transfer.buffers import Buffer, digest

_held = {}
_resting = threading.Event()


def start_seed(nbytes, on_a_card):
    buffer = _held["buffer"] = Buffer(MemoryType.VRAM if on_a_card else MemoryType.DRAM, nbytes, seed=1)
    address = buffer.address
    if not on_a_card:
        driver = stand_in_cuda.load()
        driver.start_copy_engines()
        address = driver.allocate(address, nbytes)
    agent = _held["agent"] = create_agent("stream", AgentConfig("seed", use_listen_thread=True))
    agent.register_memory(MemoryDescs(MemoryType.VRAM, [(address, nbytes, 0)]))
    return agent.get_local_agent_desc(), address, digest(buffer.read())


def get_busy():
    """A thread that gives up the GIL only when it must, as a model's Python code can."""

    def spin():
        while not _resting.is_set():
            pass

    _resting.clear()
    _held["thread"] = threading.Thread(target=spin, daemon=True)
    _held["thread"].start()


def rest():
    _resting.set()
    _held.pop("thread").join()


def read(seed, nbytes, lanes, request_bytes):
    """Seconds to read all of the seed's memory into resident host memory."""
    descriptor, address, expected = seed
    buffer = _held["buffer"] = _held.get("buffer") or Buffer(MemoryType.DRAM, nbytes)
    buffer.clear()
    remote = MemoryDescs(MemoryType.VRAM, [(address, nbytes, 0)])
    with create_agent("stream", AgentConfig("reader", num_workers=lanes)) as agent:
        agent.register_memory(buffer.descs)
        agent.load_remote_agent("seed", descriptor)
        started = time.perf_counter()
        statuses = [
            agent.submit_transfer_requests(
                TransferRequest(
                    TransferOp.READ,
                    MemoryDescs(buffer.kind, [ours]),
                    MemoryDescs(remote.type, [theirs]),
                    "seed",
                )
            )
            for ours, theirs in zip(
                buffer.descs.slices(request_bytes), remote.slices(request_bytes), strict=True
            )
        ]
        for status in statuses:
            status.wait()
        seconds = time.perf_counter() - started
    if digest(buffer.read()) != expected:
        raise AssertionError(f"wrong bytes: {[status.error for status in statuses]}")
    return seconds
