"""What a peer can be told to do. It holds one module, and perhaps a seed, at a time."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import rfork
from rfork.transfer import create_agent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.foreign_sockets import listeners
from rfork.transfer.types import AgentConfig
from testbed.swarm import models

here = SimpleNamespace(module=None, seed=None, reads_storage=False)
_storage_may_finish = threading.Event()


def build(factory, *args):
    here.module = factory(*args)


def serve(mib=None, variant=1, name="m", **settings):
    """Without `mib`, the module that `build` made. Returns the URL."""
    if mib is not None:
        build(models.weights, mib, variant)
    here.seed = rfork.serve(here.module, name, **settings)
    return here.seed.url


def fork(mib=None, name="m", **settings):
    if mib is not None:
        build(models.weights, mib, 0)
    return rfork.fork(here.module, name, **settings)


def fork_and_die(mib, **settings):
    """SIGKILL, as soon as the first bytes have landed."""
    build(models.weights, mib, 0)
    threading.Thread(target=fork, kwargs=settings).start()
    await_mib(1)
    os.kill(os.getpid(), signal.SIGKILL)


def load(mib=None, stored=1, name="m", storage_seconds=0, origin=None, **settings):
    """Storage holds the variant `stored`. It runs `origin`, and takes `storage_seconds` or until `finish_storage`."""

    def from_storage(module):
        here.reads_storage = True
        if origin:
            origin(module, _storage_may_finish)
        _storage_may_finish.wait(storage_seconds)
        models.fill(module, stored)

    if mib is not None:
        build(models.weights, mib, 0)
    here.seed = rfork.load(here.module, name, from_storage, **settings)
    return here.seed.report


def reads_storage():
    return here.reads_storage


def finish_storage():
    _storage_may_finish.set()


def url():
    return here.seed.url


def key():
    return here.seed.key


def _descriptor(transport):
    [publication] = here.seed._node.seeder.offered()
    return Descriptor.model_validate_json(publication.placement.agents[transport])


def engine_session():
    return _descriptor("mooncake").engine


def stream_address():
    return f"{(agent := _descriptor('stream')).host}:{agent.port}"


def describe_stream(address, security):
    with create_agent("stream", AgentConfig("reader", security=security)) as agent:
        agent.load_remote_agent_by_connection("seed", address)


def listening_ports():
    return [port for _, port in listeners()]


def tensors():
    """The address and the length of each."""
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in here.module.buffers()]


def close(drain_seconds=0):
    here.seed.close(drain_seconds)


def digest():
    return models.digest(here.module)


def await_mib(count, seconds=50):
    """Returns once that many tensors of a blank module have landed: the way to catch a read halfway."""
    deadline = time.monotonic() + seconds
    while here.module is None or sum(bool(tensor[-1]) for tensor in here.module.buffers()) < count:
        if time.monotonic() > deadline:
            raise AssertionError(f"{count} MiB did not arrive within {seconds} s")
        time.sleep(0.005)


def corrupt(*names):
    """Flip one bit in each of these tensors, or in all, behind the seed's back."""
    for name, tensor in here.module.named_buffers():
        if name in names or not names:
            tensor.numpy().view("u1")[12345] ^= 1
