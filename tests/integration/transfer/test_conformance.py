"""Every back end against the same cases, on real engines, with the peer in another process."""

import json
import socket

import numpy as np
import pytest
import trustme

from rfork.errors import Reason, SettingsError
from rfork.net.security import Security
from rfork.transfer import create_agent
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferState,
)
from testbed.transfer import cases, roles
from testbed.transfer.buffers import MIB, pattern
from testbed.transfer.harness import PATHS, finish, rigged, submit, within


@pytest.fixture(scope="module", params=PATHS)
def path(request):
    return request.param


@pytest.fixture(scope="module")
def peer(path):
    with rigged(path) as rig:
        yield rig.peer()


@pytest.fixture
def rig(path):
    with rigged(path) as rig:
        yield rig


class TestTransfers(cases.Transfers):
    pass


@pytest.mark.full
class TestFailures(cases.Failures):
    pass


def assert_reads(rig, agent, remote, name="peer"):
    local = rig.buffer(agent, remote.descs[0].len)
    finish(submit(agent, local.descs, remote, name=name))
    assert np.array_equal(local.read(), pattern(local.size, 1))


@pytest.mark.parametrize("kind", [MemoryType.BLK, MemoryType.OBJ, MemoryType.FILE])
def test_other_memory_types_are_refused_by_name(rig, kind):
    agent, descs = rig.agent(), MemoryDescs(kind, [(4096, 1, 0)])
    with pytest.raises(TransferError, match=f"{rig.backend} back end refuses {kind.name}"):
        agent.register_memory(descs)
    with pytest.raises(TransferError, match=f"refuses {kind.name}"):
        submit(agent, descs, descs)


def test_stream_refuses_write_by_name():
    with rigged("stream") as rig, pytest.raises(TransferError, match="stream back end refuses WRITE"):
        submit(rig.agent(), rig.descs(), rig.descs(), TransferOp.WRITE)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(TransferError, match="unknown back end 'ucx'"):
        create_agent("ucx", AgentConfig("test"))


def test_loading_by_descriptor_text_connection_and_registrar(rig, peer):
    remote = peer.call(roles.allocate, rig.kind, [1000], seed=1)
    agent = rig.agent({"registered": peer.call(roles.describe)})
    agent.load_remote_agent("bytes", AgentDesc(peer.call(roles.describe).backend_agent_desc))
    agent.load_remote_agent("text", AgentDesc(peer.call(roles.describe_as_text)))
    agent.load_remote_agent_by_connection("connection", peer.call(roles.connection))
    agent.load_remote_agent("registered")
    for name in ("bytes", "text", "connection", "registered"):
        assert_reads(rig, agent, remote, name)
    with pytest.raises(TransferError, match="no registrar has one"):
        agent.load_remote_agent("stranger")


def test_loading_again_brings_memory_registered_since(rig, peer):
    first = peer.call(roles.allocate, rig.kind, [1000], seed=1)
    agent = rig.agent()
    agent.load_remote_agent("peer", peer.call(roles.describe))
    assert_reads(rig, agent, first)
    later = peer.call(roles.allocate, rig.kind, [1000], seed=1)
    assert not agent.check_remote_descs("peer", later)
    agent.load_remote_agent("peer", peer.call(roles.describe))
    assert_reads(rig, agent, later)


def test_invalidation_forgets_one_name(rig, peer):
    remote = peer.call(roles.allocate, rig.kind, [1000], seed=1)
    agent = rig.agent()
    for name in ("peer", "alias"):
        agent.load_remote_agent(name, peer.call(roles.describe))
    assert_reads(rig, agent, remote)
    agent.invalidate_remote_agent("peer")
    agent.invalidate_remote_agent("peer")
    assert not agent.check_remote_descs("peer", remote)
    with pytest.raises(TransferError, match="'peer' is not loaded"):
        assert_reads(rig, agent, remote)
    assert_reads(rig, agent, remote, "alias")
    agent.load_remote_agent("peer", peer.call(roles.describe))
    assert_reads(rig, agent, remote)


def test_sync_messages_arrive_alone_and_with_a_transfer(rig, peer):
    remote = peer.call(roles.allocate, rig.kind, [1000], seed=1)
    agent = rig.agent()
    agent.load_remote_agent("peer", peer.call(roles.describe))
    agent.notify_sync_message("peer", "text")
    agent.notify_sync_message("peer", b"\x00\xff")
    status = submit(agent, rig.buffer(agent, 1000).descs, remote, message=b"read")
    finish(status)
    finish(status)
    assert peer.call(roles.messages) == {"test": ["text", "\x00\xff", "read"]}
    assert peer.call(roles.messages) == {}
    with pytest.raises(TransferError, match="limited to"):
        agent.notify_sync_message("peer", bytes(MIB))


def test_a_closed_agent_refuses_calls(rig, peer):
    remote = peer.call(roles.allocate, rig.kind, [10], seed=1)
    agent = rig.agent()
    local = rig.buffer(agent, 10)
    agent.load_remote_agent("peer", peer.call(roles.describe))
    agent.close()
    for call in (
        lambda: submit(agent, local.descs, remote),
        lambda: agent.load_remote_agent("peer", peer.call(roles.describe)),
        lambda: rig.buffer(agent, 10),
        agent.get_local_agent_desc,
    ):
        with pytest.raises(TransferError, match="closed"):
            call()
    agent.deregister_memory(local.descs)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"agent_id": "not hex"},
        {"host": "http://x/"},
        {"port": 70_000},
        {"spans": {"DRAM": [[-1, 5]]}},
        {"spans": {"TAPE": []}},
        {"engine": None},
    ],
    ids=str,
)
def test_malformed_descriptors_are_refused(rig, peer, change):
    agent = rig.agent()
    with pytest.raises(TransferError) as caught:
        agent.load_remote_agent(
            "peer", AgentDesc(json.dumps(json.loads(peer.call(roles.describe_as_text)) | change))
        )
    assert caught.value.reason is Reason.BAD_RESPONSE


def test_what_is_no_descriptor_of_this_back_end_is_refused(rig, peer):
    agent, good = rig.agent(), peer.call(roles.describe_as_text)
    for raw in (b"", b"\x80\x04N.", b"[]", good[:-1]):
        with pytest.raises(TransferError, match="malformed agent descriptor"):
            agent.load_remote_agent("peer", AgentDesc(raw))
    with pytest.raises(TransferError, match="cannot reach a other agent"):
        agent.load_remote_agent("peer", AgentDesc(json.dumps(json.loads(good) | {"backend": "other"})))


def test_a_listener_that_never_answers_is_given_up(rig):
    agent = rig.agent(timeout=0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute, within(4), pytest.raises(TransferError) as caught:
        agent.load_remote_agent_by_connection("peer", f"127.0.0.1:{mute.getsockname()[1]}")
    assert caught.value.reason is Reason.STALLED


@pytest.mark.slow
def test_an_idle_agent_uses_under_two_percent_of_a_core(rig):
    peer = rig.peer()
    remote = peer.call(roles.allocate, rig.kind, [MIB], seed=1)
    agent = rig.agent()
    agent.load_remote_agent("peer", peer.call(roles.describe))
    assert_reads(rig, agent, remote)
    assert peer.call(roles.share_of_a_core, 1) < 0.02


@pytest.mark.slow
def test_the_listen_thread_wants_the_token_and_a_trusted_certificate(rig, tmp_path):
    authority, ca, other_ca, cert = trustme.CA(), *(tmp_path / name for name in ("ca", "other", "cert"))
    authority.cert_pem.write_to_path(ca)
    trustme.CA().cert_pem.write_to_path(other_ca)
    authority.issue_cert("seed").private_key_and_cert_chain_pem.write_to_path(cert)
    peer = rig.peer(security={"token": "right", "tls_cert": str(cert)})
    remote, address = peer.call(roles.allocate, rig.kind, [2 * MIB], seed=1), peer.call(roles.connection)

    for security, problem in (
        (Security(tls_ca=ca), "token was refused"),
        (Security("wrong", tls_ca=ca), "token was refused"),
        (Security("right", tls_ca=other_ca), "CERTIFICATE_VERIFY_FAILED"),
    ):
        agent = rig.agent(security=security)
        with pytest.raises(TransferError, match=problem):
            agent.load_remote_agent_by_connection("peer", address)
        agent.load_remote_agent("peer", peer.call(roles.describe))
        with pytest.raises(TransferError, match=problem):
            agent.notify_sync_message("peer", "refused")
        if rig.backend == "stream":
            local = rig.buffer(agent, 2 * MIB)
            assert submit(agent, local.descs, remote).wait() is TransferState.FAILURE
            assert not local.read().any()

    agent = rig.agent(security=Security("right", tls_ca=ca))
    with pytest.raises(TransferError):
        agent.load_remote_agent_by_connection("peer", address.removeprefix("https://"))
    agent.load_remote_agent_by_connection("peer", address)
    agent.notify_sync_message("peer", "accepted")
    assert peer.call(roles.messages) == {"test": ["accepted"]}
    assert_reads(rig, agent, remote)


def test_listening_beyond_loopback_needs_a_token():
    with pytest.raises(SettingsError, match="without a token"):
        create_agent("stream", AgentConfig("test", use_listen_thread=True, bind_host="0.0.0.0"))
