"""What Mooncake and NIXL have in common: shared regions, and the path that they report."""

import numpy as np
import pytest

from rfork.transfer.ranges import StaleRegion
from rfork.transfer.types import TransferOp, TransferRequest
from testbed.transfer.buffers import MIB
from testbed.transfer.harness import finish, rigged, submit


@pytest.fixture(params=["mooncake", "nixl", "nixl-tcp"])
def rig(request):
    with rigged(request.param) as rig:
        yield rig


def test_registrations_may_overlap_and_a_range_may_span_them(rig):
    seed, reader = rig.agent(), rig.agent()
    source, target = rig.buffer(None, MIB, seed=1), rig.buffer(None, MIB)
    for agent, buffer, cut in ((seed, source, 1000), (reader, target, 600_000)):
        agent.register_memory(part := rig.descs((buffer.address + cut, 5000)))
        agent.register_memory(buffer.descs)
        agent.deregister_memory(part)
    reader.load_remote_agent("peer", seed.get_local_agent_desc())
    finish(submit(reader, target.descs, source.descs))
    assert np.array_equal(target.read(), source.read())


def test_memory_in_a_region_that_has_outlived_its_registration_is_refused(rig):
    agent, buffer = rig.agent(), rig.buffer(None, MIB)
    agent.register_memory(buffer.descs)
    agent.register_memory(rig.descs((buffer.address, 4)))
    assert not agent.holds_deregistered()
    agent.deregister_memory(buffer.descs)
    assert agent.holds_deregistered()
    with pytest.raises(StaleRegion):
        agent.register_memory(rig.descs((buffer.address + 4, 4)))


def test_the_path_is_the_one_that_the_engine_takes(rig):
    seed, reader = rig.agent(), rig.agent()
    source, target = rig.buffer(seed, MIB), rig.buffer(reader, MIB)
    reader.load_remote_agent("peer", seed.get_local_agent_desc())
    path = reader.get_transfer_path(TransferRequest(TransferOp.READ, target.descs, source.descs, "peer"))
    assert path == ("shared_memory" if rig.path == "nixl" else "tcp")
