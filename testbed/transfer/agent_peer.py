"""An agent in a process of its own. `Peer` is the test's end, and running this module is the other."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from rfork.net.security import Security
from rfork.transfer import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
    create_agent,
)
from testbed import ROOT
from testbed.processes import PATIENCE
from testbed.transfer.buffers import Buffer, digest


class Peer:
    def __init__(self, backend: str, prefix: tuple[str, ...] = (), **config: Any) -> None:
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "testbed.transfer.agent_peer"],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
        self._send("start", backend, config)
        self._started = False

    def _send(self, *call: Any) -> None:
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def _receive(self) -> Any:
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the peer hangs"
        line = self.process.stdout.readline()
        assert line, f"the peer ended with status {self.process.wait()}"
        return json.loads(line)

    def call(self, *call: Any) -> Any:
        """Run a method of `_Served` there."""
        if not self._started:
            self._started = True
            self._receive()
        self._send(*call)
        return self._receive()

    def allocate(self, kind: MemoryType, sizes: list[int], seed: int | None = None) -> MemoryDescs:
        """Registered buffers: zeros, or the patterns of `seed`, `seed + 1` and so on."""
        return MemoryDescs(kind, self.call("allocate", kind.value, sizes, seed))

    def describe(self) -> AgentDesc:
        return AgentDesc(self.call("describe"))

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


class _Served:
    def start(self, backend: str, config: dict[str, Any]) -> None:
        security = Security(**config.pop("security", {}))
        config = {"name": "peer", "use_listen_thread": True, **config}
        self._backend, self._config = backend, AgentConfig(**config, security=security)
        self.reopen()

    def reopen(self) -> None:
        self._agent = create_agent(self._backend, self._config)
        self._buffers: dict[int, Buffer] = {}
        self._reads = 0

    def allocate(self, kind: str, sizes: list[int], seed: int | None) -> list[tuple[int, int, int]]:
        buffers = [
            Buffer(MemoryType(kind), size, None if seed is None else seed + index)
            for index, size in enumerate(sizes)
        ]
        self._buffers.update((buffer.address, buffer) for buffer in buffers)
        rows = [(buffer.address, buffer.size, 0) for buffer in buffers]
        self._agent.register_memory(MemoryDescs(MemoryType(kind), rows))
        return rows

    def deregister(self, address: int) -> None:
        self._agent.deregister_memory(self._buffers[address].descs)

    def describe(self) -> str:
        return self._agent.get_local_agent_desc().backend_agent_desc.decode()

    def connection(self) -> str:
        return self._agent.get_local_connection_info()

    def digest(self, address: int) -> str:
        return digest(self._buffers[address].read())

    def messages(self) -> dict[str, list[str]]:
        arrived = self._agent.get_notified_sync_messages()
        return {sender: [body.decode("latin-1") for body in bodies] for sender, bodies in arrived.items()}

    def close_and_free(self) -> float:
        """Returns the seconds that closing took."""
        began = time.monotonic()
        self._agent.close()
        seconds = time.monotonic() - began
        self._buffers.clear()
        return seconds

    def share_of_a_core(self, seconds: float) -> float:
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds

    def keep_reading(self, descriptor: str, kind: str, row: tuple[int, int, int]) -> None:
        """Read the range again and again, from two threads. Returns once a read has succeeded."""
        remote = MemoryDescs(MemoryType(kind), [row])
        local = MemoryDescs(remote.type, self.allocate(kind, [row[1]], None))
        request = TransferRequest(TransferOp.READ, local, remote, "seed")
        agent, succeeded = self._agent, threading.Event()
        agent.load_remote_agent("seed", AgentDesc(descriptor))

        def read() -> None:
            with suppress(TransferError):
                while agent.submit_transfer_requests(request).wait() is TransferState.SUCCESS:
                    succeeded.set()

        self._readers = [threading.Thread(target=read, daemon=True) for _ in range(2)]
        for thread in self._readers:
            thread.start()
        assert succeeded.wait(PATIENCE)

    def seconds_to_fail(self, descriptor: str, kind: str, row: tuple[int, int, int]) -> float:
        remote = MemoryDescs(MemoryType(kind), [row])
        local = MemoryDescs(remote.type, self.allocate(kind, [row[1]], None))
        began = time.monotonic()
        with suppress(TransferError):
            self._agent.load_remote_agent("gone", AgentDesc(descriptor))
            request = TransferRequest(TransferOp.READ, local, remote, "gone")
            assert self._agent.submit_transfer_requests(request).wait() is TransferState.FAILURE
        return time.monotonic() - began

    def reads_end_within(self, seconds: float) -> bool:
        for thread in self._readers:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._readers)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # UCX logs to standard output.
    served = _Served()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(served, method)(*arguments)), file=answers, flush=True)
    os._exit(0)
