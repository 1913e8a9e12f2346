"""What only Mooncake needs: its variables, its locations, its cache of peers, and its stop."""

import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rfork.transfer import create_agent
from rfork.transfer.mooncake import engine
from rfork.transfer.types import AgentConfig, MemoryDescs, MemoryType, TransferError
from testbed.peer import Peer
from testbed.processes import PATIENCE
from testbed.swarm.checks import needs_mooncake
from testbed.transfer import recording, roles, stand_in_cuda
from testbed.transfer.buffers import MIB
from testbed.transfer.harness import rigged, within

pytestmark = needs_mooncake


@pytest.fixture
def rig():
    with rigged("mooncake") as rig:
        yield rig


@pytest.fixture
def fresh():
    """`fresh(function, ...)` calls it in a new interpreter: Mooncake reads its variables once."""

    def call(function, *arguments, **env):
        peer = Peer(env, prefix=())
        try:
            return peer.call(function, *arguments)
        finally:
            peer.close()

    with pytest.MonkeyPatch.context() as patch:
        for name in ("WITH_NVIDIA_PEERMEM", "MC_HANDSHAKE_MAX_LENGTH"):
            patch.delenv(name, raising=False)
        yield call


@pytest.mark.parametrize(
    ("loaded", "given", "expected"), [(False, None, "0"), (True, None, None), (False, "1", "1")]
)
def test_without_a_peer_memory_module_it_is_told_to_use_dma_buf(
    monkeypatch, tmp_path, loaded, given, expected
):
    monkeypatch.setattr(engine.hardware, "ROOT", recording.write_host(tmp_path, peer_memory=loaded))
    monkeypatch.setattr(os, "environ", {"WITH_NVIDIA_PEERMEM": given} if given else {})
    monkeypatch.setattr(engine, "import_module", lambda _: os.environ.get("WITH_NVIDIA_PEERMEM"))
    assert engine.import_engine() == expected


def register_as_the_cuda_wheel(root):
    """Over TCP the engine touches no memory that it registers, so this wheel can pass for that one."""
    recording.pretend_host(root, ["mlx5_0", "mlx5_1", "mlx5_2"])
    recording.record("mooncake")
    engine.import_engine().SUPPORT_CUDA = True
    driver, backing = stand_in_cuda.load(), np.zeros((3, 20 * MIB), np.uint8)
    segments = [driver.allocate(row.ctypes.data, row.size) for row in backing]
    tensors = [(segment + 4096 * index, 1000, 0) for segment in segments for index in range(100)]
    with create_agent("mooncake", AgentConfig("test", nics=("^mlx5_1",))) as agent:
        agent.register_memory(first := MemoryDescs(MemoryType.VRAM, tensors[::2]))
        agent.register_memory(MemoryDescs(MemoryType.VRAM, tensors[1::2]))
        agent.deregister_memory(first)
        agent.register_memory(MemoryDescs(MemoryType.VRAM, tensors))
        agent.register_memory(MemoryDescs(MemoryType.DRAM, [(backing.ctypes.data, 10, 0)]))
    return tensors, recording.so_far()


@pytest.mark.skipif(not shutil.which("gcc"), reason="the stand-in CUDA driver needs gcc")
def test_device_memory_is_registered_once_with_its_location_and_nics(fresh, tmp_path):
    tensors, recorded = fresh(register_as_the_cuda_wheel, tmp_path, **stand_in_cuda.build(tmp_path))
    assert set(recorded.regions[:150]) | set(recorded.regions[150:300]) == {each[:2] for each in tensors}
    assert recorded.regions[300:-1] == recorded.regions[:150]  # Those that had been deregistered.
    assert (recorded.locations, recorded.devices) == ({"cuda:0", "cpu:0"}, "mlx5_0,mlx5_2")


def protocol_asked_for(root, nic, driver):
    recording.pretend_host(root, [nic], driver=driver)
    asked = []
    engine.import_engine().TransferEngine.initialize = lambda _, *arguments: asked.append(arguments[2]) or -1
    with pytest.raises(TransferError) as refusal:
        create_agent("mooncake", AgentConfig("test"))
    return asked, "mooncake-efa" in str(refusal.value)


@pytest.mark.parametrize(("driver", "protocol"), [("efa", "efa"), ("mlx5_core", "rdma")])
def test_efa_devices_get_their_own_protocol(fresh, tmp_path, driver, protocol):
    assert fresh(protocol_asked_for, tmp_path, "rdmap0s0", driver) == ([protocol], protocol == "efa")


def test_regions_beyond_the_handshake_are_refused_with_the_remedy(rig, monkeypatch):
    agent, buffer = rig.agent(), rig.buffer(None, MIB)
    monkeypatch.setenv("MC_HANDSHAKE_MAX_LENGTH", "1048576")
    monkeypatch.setattr(engine, "_HANDSHAKE_BYTES_A_REGION", 2048)
    with pytest.raises(TransferError, match=r"600 regions do not fit .* MC_HANDSHAKE_MAX_LENGTH=2457600"):
        agent.register_memory(rig.descs(*((buffer.address + 8 * index, 4) for index in range(600))))


def start_for_ipv4_and_then_ipv6():
    create_agent("mooncake", AgentConfig("first")).close()
    create_agent("mooncake", AgentConfig("second", host="::1"))


def test_an_engine_that_was_loaded_for_ipv4_says_so(fresh):
    with pytest.raises(TransferError, match="MC_USE_IPV6=1"):
        fresh(start_for_ipv4_and_then_ipv6)


def test_loading_a_peer_again_brings_its_new_keys(rig):
    """Over TCP a read needs none, so this looks into the engine's cache."""
    seed, reader = rig.agent(), rig.agent()
    for _ in range(2):
        buffer = rig.buffer(seed, 1000)
        reader.load_remote_agent("peer", seed.get_local_agent_desc())
        assert reader.engine.native.get_first_buffer_address(seed.engine.session) == buffer.address
        seed.deregister_memory(buffer.descs)


def test_first_contact_with_a_frozen_peer_keeps_no_other_waiting(rig):
    frozen, sound, reader = rig.peer(), rig.peer(), rig.agent(timeout=20)
    descriptor = frozen.call(roles.describe)
    frozen.freeze()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.load_remote_agent, "frozen", descriptor)
        time.sleep(0.3)
        reader.load_remote_agent("sound", sound.call(roles.describe))
        frozen.resume()
        assert waiting.exception() is None  # Or the other has waited for this one's deadline.


def test_an_idle_connection_does_not_delay_stopping_mooncake(rig):
    agent = rig.agent()
    with socket.create_connection(("127.0.0.1", agent.engine.native.get_rpc_port()), PATIENCE):
        time.sleep(0.1)
        with within(4):  # The engine would wait 5 s for it.
            agent.close()


def test_other_threads_run_while_the_engine_stops(rig, monkeypatch):
    """The stop is made to wait for a caller, whom only another Python thread can send away."""
    monkeypatch.setattr(engine.MooncakeEngine, "_sever_handshakes", lambda _: None)
    agent = rig.agent()
    agent.engine._handshake_listener = None
    with socket.create_connection(("127.0.0.1", agent.engine.native.get_rpc_port()), PATIENCE) as caller:
        time.sleep(0.1)
        threading.Timer(0.3, caller.close).start()
        with within(4):
            agent.close()
