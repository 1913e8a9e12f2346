"""Tensors that have aborted engines."""

import threading

import psutil
import pytest

from testbed.processes import PATIENCE
from testbed.swarm import models, roles
from testbed.swarm.roles import here

pytestmark = pytest.mark.slow


def geometry():
    module = here.module
    rest_of_storage = module.short.as_strided((models.MIB - 5,), (1,), 5)
    pointers = {name: tensor.data_ptr() for name, tensor in module.named_buffers(remove_duplicate=False)}
    return pointers, module.transposed.stride(), rest_of_storage.unique().tolist()


def test_empty_scalar_tied_transposed_and_short_tensors_fork_in_place(spawn, transport):
    seed, replica = spawn(), spawn()
    seed.call(roles.build, models.awkward, 1)
    replica.call(roles.build, models.awkward, 0)
    before = replica.call(geometry)
    report = replica.call(roles.fork, seeds=seed.call(roles.serve))
    assert replica.call(roles.digest) == seed.call(roles.digest)
    assert replica.call(geometry) == before
    assert (report.transport, report.bytes) == (transport, 4 * (1 + 700 * 512 + 30 * 50 + 5))


def test_20000_tensors_fork_over_few_sockets(spawn, transport):
    seed, replica = spawn(), spawn()
    seed.call(roles.build, models.crumbs, 20_000, 1)
    replica.call(roles.build, models.crumbs, 20_000, 0)
    forking = replica.start(roles.fork, seeds=seed.call(roles.serve))
    done = threading.Event()
    forking.add_done_callback(lambda _: done.set())
    most = 0
    for _ in range(PATIENCE * 50):
        most = max(most, len(psutil.Process(replica.pid).net_connections("tcp")))
        if done.wait(0.02):
            break
    assert forking.result(0).transport == "stream"  # No tensor this small is given to an engine.
    assert replica.call(roles.digest) == seed.call(roles.digest)
    assert 0 < most < 100
