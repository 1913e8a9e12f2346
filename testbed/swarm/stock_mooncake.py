"""Roles for a peer that uses Mooncake as it comes, with none of rfork."""

from testbed.swarm import models
from testbed.swarm.roles import here


def offer(mib=None, variant=1):
    """Register the module's tensors, and return the session id and RFork's entry for each."""
    from mooncake.engine import TransferEngine

    if mib is not None:
        here.module = models.weights(mib, variant)
    here.engine = TransferEngine()
    assert here.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    tensors = dict(here.module.named_buffers())
    for tensor in tensors.values():
        assert not tensor.nbytes or here.engine.register_memory(tensor.data_ptr(), tensor.nbytes) == 0
    entries = {
        name: [t.data_ptr(), t.numel(), t.element_size(), list(t.shape)] for name, t in tensors.items()
    }
    return f"127.0.0.1:{here.engine.get_rpc_port()}", entries


def read(session, entries):
    tensors = [here.module.get_buffer(name) for name in entries]
    return here.engine.batch_transfer_sync_read(
        session,
        [tensor.data_ptr() for tensor in tensors],
        [entry[0] for entry in entries.values()],
        [tensor.nbytes for tensor in tensors],
    )


def fall_back(variant):
    models.fill(here.module, variant)
