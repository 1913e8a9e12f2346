"""What the transfer cases share: the paths that bytes can take, and agents and peers that are cleaned up."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from rfork.transfer import TransferAgent, TransferStatus, create_agent
from rfork.transfer.backends import is_installed
from rfork.transfer.types import (
    AgentConfig,
    MemoryDescs,
    MemoryType,
    TransferOp,
    TransferRequest,
    TransferState,
)
from testbed.peer import Peer
from testbed.processes import PATIENCE
from testbed.transfer import roles
from testbed.transfer.buffers import Buffer

PATHS = ("stream", "mooncake", "nixl", "nixl-tcp")


class Rig:
    def __init__(self, path: str, kind: MemoryType, stack: ExitStack) -> None:
        self.path, self.kind, self._stack = path, kind, stack
        self.backend = path.removesuffix("-tcp")
        self._buffers: list[Buffer] = []

    def peer(self, prefix: tuple[str, ...] = (), **config: Any) -> Peer:
        """With an agent of this path, for `roles` to use."""
        peer = Peer({"OPENBLAS_NUM_THREADS": "1"}, prefix)
        self._stack.callback(peer.close)
        # pytest shows this only for a test that failed.
        self._stack.callback(lambda: print(f"--- peer {peer.pid} ---\n{peer.output}"))
        peer.call(roles.start, self.backend, **config)
        return peer

    def agent(self, registrar: Any = None, **config: Any) -> TransferAgent:
        return self._stack.enter_context(create_agent(self.backend, AgentConfig("test", **config), registrar))

    def buffer(self, agent: TransferAgent | None, size: int, seed: int | None = None) -> Buffer:
        """Registered with `agent`, and alive until every agent has closed."""
        self._buffers.append(buffer := Buffer(self.kind, size, seed))
        if agent is not None:
            agent.register_memory(buffer.descs)
        return buffer

    def descs(self, *ranges: tuple[int, int]) -> MemoryDescs:
        return MemoryDescs(self.kind, [(address, length, 0) for address, length in ranges])


@contextmanager
def rigged(path: str, kind: MemoryType = MemoryType.DRAM) -> Iterator[Rig]:
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        rig = Rig(path, kind, stack)
        if not is_installed(rig.backend):
            pytest.skip(f"{rig.backend} is not installed")
        if path == "nixl-tcp":
            # NIXL refuses to start beside a GPU unless UCX may copy to and from it.
            patch.setenv("UCX_TLS", "tcp,cuda_copy")
        yield rig


def submit(
    agent: TransferAgent,
    local: MemoryDescs,
    remote: MemoryDescs,
    op: TransferOp = TransferOp.READ,
    name: str = "peer",
    message: bytes | None = None,
) -> TransferStatus:
    return agent.submit_transfer_requests(TransferRequest(op, local, remote, name, message))


def finish(status: TransferStatus) -> None:
    assert status.wait(PATIENCE * 1000) is TransferState.SUCCESS, status.error


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """A deadline that the product promises, with room for a busy machine."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds
