"""Move chosen blocks of a paged KV-cache pool from one process to another.

    python examples/kv_blocks.py nixl --blocks 7 2 40

The prefill process fills a pool. The decode process reads the chosen blocks into the first slots of its own.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np

from rfork.transfer import RegionExtractor, create_agent
from rfork.transfer.types import (
    AgentConfig,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
)

BLOCKS = 64
BLOCK_SHAPE = (2, 16, 8, 128)  # Keys and values, tokens, heads, head size.
PATIENCE = 60


def filled_pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((BLOCKS, *BLOCK_SHAPE), np.float32)


def whole(pool: np.ndarray) -> MemoryDescs:
    return MemoryDescs(MemoryType.DRAM, [(pool.ctypes.data, pool.nbytes, 0)])


def blocks(base: int, block_bytes: int, ids: Sequence[int]) -> MemoryDescs:
    group = RegionExtractor(base, block_bytes, BLOCKS).extract(ids)
    return MemoryDescs(MemoryType.DRAM, [(ptr, group.bytes_per_region, 0) for ptr in group.ptrs.tolist()])


def prefill(backend: str, pipe: Connection) -> None:
    pool = filled_pool()
    with create_agent(backend, AgentConfig("prefill", use_listen_thread=True)) as agent:
        agent.register_memory(whole(pool))
        pipe.send((agent.get_local_connection_info(), pool.ctypes.data))
        pipe.poll(PATIENCE)  # Until decode hangs up.
        for sender, messages in agent.get_notified_sync_messages().items():
            print(f"prefill: {sender} says {messages[0].decode()!r}")


def decode(backend: str, wanted: list[int], pipe: Connection) -> None:
    pool = np.zeros((BLOCKS, *BLOCK_SHAPE), np.float32)
    with create_agent(backend, AgentConfig("decode")) as agent:
        agent.register_memory(whole(pool))
        if not pipe.poll(PATIENCE):
            sys.exit("the prefill process did not start")
        address, remote_base = pipe.recv()
        agent.load_remote_agent_by_connection("prefill", address)
        request = TransferRequest(
            TransferOp.READ,
            src_descs=blocks(pool.ctypes.data, pool[0].nbytes, range(len(wanted))),
            dst_descs=blocks(remote_base, pool[0].nbytes, wanted),
            remote_name="prefill",
            sync_message=f"blocks {wanted} may be freed",
        )
        status = agent.submit_transfer_requests(request)
        if status.wait() is not TransferState.SUCCESS:
            sys.exit(str(status.error))
    if not np.array_equal(pool[: len(wanted)], filled_pool()[wanted]) or pool[len(wanted) :].any():
        sys.exit("the blocks differ")
    print(f"decode: read blocks {wanted} over {backend}, and they match")


def main() -> None:
    parser = argparse.ArgumentParser(description="Move blocks of a paged KV-cache pool between processes.")
    parser.add_argument("backend", choices=("stream", "mooncake", "nixl"))
    parser.add_argument("--blocks", type=int, nargs="+", default=[7, 2, 40], help=f"ids below {BLOCKS}")
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")  # Engines have threads, which a fork would lose.
    ours, theirs = context.Pipe()
    process = context.Process(target=prefill, args=(arguments.backend, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        with ours:
            decode(arguments.backend, arguments.blocks, ours)
    except (TransferError, ValueError) as error:
        sys.exit(str(error))
    process.join(PATIENCE)


if __name__ == "__main__":
    main()
