"""What a peer can be told to do with a transfer agent. It holds one agent at a time."""

import threading
import time
from contextlib import suppress
from types import SimpleNamespace

from rfork.net.security import Security
from rfork.transfer import create_agent
from rfork.transfer.types import (
    AgentConfig,
    MemoryDescs,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
)
from testbed.processes import PATIENCE
from testbed.transfer import buffers

here = SimpleNamespace(backend=None, config=None, agent=None, buffers={}, readers=[])


def start(backend, security=None, **config):
    config = {"name": "peer", "use_listen_thread": True} | config
    here.backend, here.config = backend, AgentConfig(**config, security=Security(**security or {}))
    reopen()


def reopen():
    here.agent = create_agent(here.backend, here.config)


def allocate(kind, sizes, seed=None):
    """Registered buffers: zeros, or the patterns of `seed`, `seed + 1` and so on."""
    made = [
        buffers.Buffer(kind, size, None if seed is None else seed + index) for index, size in enumerate(sizes)
    ]
    here.buffers.update((buffer.address, buffer) for buffer in made)
    descs = MemoryDescs(kind, [(buffer.address, buffer.size, 0) for buffer in made])
    here.agent.register_memory(descs)
    return descs


def deregister(address):
    here.agent.deregister_memory(here.buffers[address].descs)


def describe():
    return here.agent.get_local_agent_desc()


def describe_as_text():
    return describe().backend_agent_desc.decode()


def connection():
    return here.agent.get_local_connection_info()


def digest(address):
    return buffers.digest(here.buffers[address].read())


def messages():
    arrived = here.agent.get_notified_sync_messages()
    return {sender: [body.decode("latin-1") for body in bodies] for sender, bodies in arrived.items()}


def close_and_free():
    """Returns the seconds that closing took."""
    began = time.monotonic()
    here.agent.close()
    seconds = time.monotonic() - began
    here.buffers.clear()
    return seconds


def share_of_a_core(seconds):
    before = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - before) / seconds


def keep_reading(descriptor, remote):
    """Read `remote` again and again, from two threads. Returns once a read has succeeded."""
    request, agent, succeeded = _read_of(remote, "seed"), here.agent, threading.Event()
    agent.load_remote_agent("seed", descriptor)

    def read():
        with suppress(TransferError):
            while agent.submit_transfer_requests(request).wait() is TransferState.SUCCESS:
                succeeded.set()

    here.readers = [threading.Thread(target=read, daemon=True) for _ in range(2)]
    for thread in here.readers:
        thread.start()
    assert succeeded.wait(PATIENCE)


def seconds_to_fail(descriptor, remote):
    request, began = _read_of(remote, "gone"), time.monotonic()
    with suppress(TransferError):
        here.agent.load_remote_agent("gone", descriptor)
        assert here.agent.submit_transfer_requests(request).wait() is TransferState.FAILURE
    return time.monotonic() - began


def reads_end_within(seconds):
    for thread in here.readers:
        thread.join(seconds)
    return not any(thread.is_alive() for thread in here.readers)


def _read_of(remote, name):
    local = allocate(remote.type, [length for _, length, _ in remote.descs])
    return TransferRequest(TransferOp.READ, local, remote, name)
