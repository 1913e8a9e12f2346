"""What only NIXL needs: its metadata, its sockets, and the ways in which UCX can crash a process."""

import base64
import json
import os
import socket
import struct
import sys
import time

import numpy as np
import pytest

from rfork.errors import Reason
from rfork.transfer import create_agent
from rfork.transfer.foreign_sockets import listeners
from rfork.transfer.nixl.metadata import Metadata, decode, encode
from rfork.transfer.types import AgentConfig, AgentDesc, MemoryDescs, MemoryType, TransferError, TransferState
from testbed.transfer import roles
from testbed.transfer.buffers import MIB, pattern
from testbed.transfer.harness import finish, rigged, submit


@pytest.fixture(params=["nixl", "nixl-tcp"])
def rig(request):
    with rigged(request.param) as rig:
        yield rig


@pytest.fixture
def tcp():
    with rigged("nixl-tcp") as rig:
        yield rig


@pytest.fixture(scope="module")
def described():
    """A real descriptor, NIXL's part of it, and the one region in that."""
    with rigged("nixl") as rig:
        agent = rig.agent()
        buffer = rig.buffer(agent, 5000)
        descriptor = json.loads(agent.get_local_agent_desc().backend_agent_desc)
    return descriptor, decode(descriptor["engine"])[0].named("a"), buffer.descs.descs[0]


def test_a_missing_library_names_the_extras(monkeypatch):
    for package in ("nixl_cu12", "nixl_cu13"):
        monkeypatch.setitem(sys.modules, f"{package}._bindings", None)
    with pytest.raises(TransferError, match=r"`nixl`.*`nixl-cuda12`") as caught:
        create_agent("nixl", AgentConfig("test"))
    assert caught.value.reason is Reason.TRANSPORT_UNAVAILABLE


def test_metadata_cut_short_or_extended_is_refused(described):
    _, raw, region = described
    assert Metadata.parse(raw).regions == {MemoryType.DRAM: [region]}
    for broken in (raw + b"|", *(raw[:length] for length in range(len(raw)))):
        with pytest.raises(TransferError, match="malformed NIXL metadata"):
            Metadata.parse(broken)


def test_metadata_with_impossible_regions_is_refused(described):
    _, raw, region = described
    row = struct.pack("<QQQ", *region)
    key = raw[raw.index(row) + len(row) :][:8]
    for old, new, problem in (
        (row, struct.pack("<QQQ", region.addr, 2**64 - 1, 0), "wraps around"),
        (row + key, row + b"\xff" * 8, "key is cut short"),
        (b"|n" + struct.pack("<QQ", 8, 1), b"|n" + struct.pack("<QQ", 8, 2**63), "no whole field"),
        (b"UCX|c", b"GDS|c", "expected b'UCX'"),
    ):
        with pytest.raises(TransferError, match=problem):
            Metadata.parse(raw.replace(old, new))


def test_damaged_metadata_never_reaches_the_library(described, tcp):
    descriptor, raw, _ = described
    sealed = base64.b64decode(descriptor["engine"])
    flipped = [sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :] for at in range(len(sealed))]
    agent = tcp.agent()
    for engine in ("", "é", encode(raw, 0), *(base64.b64encode(bad).decode() for bad in flipped)):
        with pytest.raises(TransferError) as caught:
            agent.load_remote_agent("peer", AgentDesc(json.dumps(descriptor | {"engine": engine})))
        assert caught.value.reason is Reason.BAD_RESPONSE


def test_a_loopback_agent_listens_only_there_and_leaves_the_environment_alone(rig):
    before, environment = set(listeners()), dict(os.environ)
    agent = rig.agent()
    opened = set(listeners()) - before
    assert opened
    assert all(address.is_loopback for address, _ in opened)
    assert dict(os.environ) == environment
    agent.close()
    for address, port in opened:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((str(address), port), 5)


def test_a_region_is_on_a_nic_if_its_key_has_a_nics_part(described):
    _, raw, region = described
    row = struct.pack("<QQQ", *region)
    start = raw.index(row)
    end = start + struct.unpack_from("<Q", raw, start - 8)[0]

    def with_parts(*sizes):
        field = (
            row + struct.pack("<QB", (1 << len(sizes)) - 1, 0) + b"".join(bytes([n, *[0] * n]) for n in sizes)
        )
        return Metadata.parse(raw[: start - 8] + struct.pack("<Q", len(field)) + field + raw[end:])

    assert Metadata.parse(raw).on_nics == with_parts(0, 120).on_nics == set()
    assert with_parts(120, 8).on_nics == {MemoryType.DRAM}


def test_one_sided_reads_go_in_large_batches():
    with rigged("nixl") as rig:
        peer, agent, batches = rig.peer(), rig.agent(), []
        remote, local = peer.call(roles.allocate, rig.kind, [130 * MIB]), rig.buffer(agent, 130 * MIB)
        agent.load_remote_agent("peer", peer.call(roles.describe))
        start = agent._engine.start
        agent._engine.start = lambda batch, name: batches.append(batch) or start(batch, name)
        finish(
            submit(agent, *(MemoryDescs(rig.kind, side.slices(MIB // 16)) for side in (local.descs, remote)))
        )
    assert [sum(length for _, length, _ in batch.local) for batch in batches] == [128 * MIB, 2 * MIB]


@pytest.mark.parametrize("variables", [{}, {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"}])
def test_a_direct_agent_for_this_host_opens_no_port(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with rigged("nixl") as rig:
        peer, before = rig.peer(direct_only=True), set(listeners())
        agent = rig.agent(direct_only=True)
        remote, local = peer.call(roles.allocate, rig.kind, [1000], seed=1), rig.buffer(agent, 1000)
        agent.load_remote_agent("peer", peer.call(roles.describe))
        finish(submit(agent, local.descs, remote))
        assert set(listeners()) == before
        assert np.array_equal(local.read(), pattern(1000, 1))


def test_a_direct_agent_refuses_a_peer_that_only_tcp_reaches(tcp, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    peer, agent = tcp.peer(), tcp.agent(direct_only=True, bind_host="0.0.0.0")
    remote, local = peer.call(roles.allocate, tcp.kind, [MIB], seed=1), tcp.buffer(agent, MIB)
    descriptor = json.loads(peer.call(roles.describe_as_text))
    agent.load_remote_agent("peer", AgentDesc(json.dumps(descriptor | {"machine": "0" * 32})))
    with pytest.raises(TransferError, match="would use TCP"):
        submit(agent, local.descs, remote)
    agent.load_remote_agent("peer", AgentDesc(json.dumps(descriptor)))  # Then UCX itself refuses to emulate.
    assert submit(agent, local.descs, remote).wait() is TransferState.FAILURE
    assert not local.read().any()


@pytest.mark.full
def test_one_host_is_read_without_the_peers_help():
    with rigged("nixl") as rig:
        peer, agent = rig.peer(), rig.agent(timeout=2)
        remote, local = peer.call(roles.allocate, rig.kind, [8 * MIB], seed=1), rig.buffer(agent, 8 * MIB)
        agent.load_remote_agent("peer", peer.call(roles.describe))
        finish(submit(agent, rig.descs((local.address, 1)), rig.descs((remote.descs[0].addr, 1))))
        peer.freeze()
        finish(submit(agent, local.descs, remote))
        assert np.array_equal(local.read(), pattern(8 * MIB, 1))


@pytest.mark.full
def test_peers_may_differ_in_tcp_segment_size(tcp, monkeypatch):
    seed = tcp.peer()
    remote = seed.call(roles.allocate, tcp.kind, [4 * MIB], seed=1)
    monkeypatch.setenv("UCX_TCP_TX_SEG_SIZE", "8k")
    monkeypatch.setenv("UCX_TCP_RX_SEG_SIZE", "64K")
    reader = tcp.peer()
    reader.call(roles.keep_reading, seed.call(roles.describe), remote)
    assert not reader.call(roles.reads_end_within, 0.1)
    monkeypatch.setenv("UCX_TCP_RX_SEG_SIZE", "big")
    with pytest.raises(TransferError, match="UCX_TCP_RX_SEG_SIZE must be a size"):
        tcp.agent()


@pytest.mark.full
def test_a_seed_survives_readers_that_leave_mid_read_while_it_is_frozen(tcp):
    """Read without pacing, it aborts within a few rounds."""
    seed = tcp.peer()
    remote = seed.call(roles.allocate, tcp.kind, [64 * MIB], seed=1)
    local = tcp.buffer(None, 64 * MIB)
    for _ in range(10):
        with tcp.agent(num_workers=2) as agent:
            agent.register_memory(local.descs)
            agent.load_remote_agent("peer", seed.call(roles.describe))
            finish(submit(agent, local.descs, remote))
            submit(agent, local.descs, remote)
            seed.freeze()
            time.sleep(0.02)
        seed.resume()
    seed.call(roles.share_of_a_core, 0.2)


@pytest.mark.full
def test_letting_go_of_a_stalled_read_frees_nothing_that_it_uses(rig):
    peer, agent = rig.peer(), rig.agent()
    remote, descriptor = peer.call(roles.allocate, rig.kind, [8 * MIB], seed=1), peer.call(roles.describe)
    abandoned = rig.buffer(agent, 8 * MIB)
    peer.freeze()
    agent.load_remote_agent("peer", descriptor)
    status = submit(agent, abandoned.descs, remote)
    agent.invalidate_remote_agent("peer")
    agent.deregister_memory(abandoned.descs)
    assert status.wait() is TransferState.FAILURE
    assert "cancelled" in status.error.detail
    peer.resume()
    agent.load_remote_agent("peer", descriptor)
    local = rig.buffer(agent, 8 * MIB)
    finish(submit(agent, local.descs, remote))
    assert np.array_equal(local.read(), pattern(8 * MIB, 1))
