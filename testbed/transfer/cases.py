"""Cases that hold for host and device memory alike. A subclass supplies the fixtures.

`rig` is new for each test. `peer` is shared by the tests of one path, which leave it running.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from rfork.errors import Reason
from rfork.transfer.types import MemoryDescs, TransferError, TransferOp, TransferState
from testbed.transfer import roles
from testbed.transfer.buffers import MIB, digest, pattern
from testbed.transfer.harness import finish, submit, within

SIZES = [1, 4097, 5 * MIB + 3, pytest.param(256 * MIB, marks=pytest.mark.slow)]


def _needs_write(rig):
    if rig.backend == "stream":
        pytest.skip("stream is read-only")


def _connected(rig, peer, size, **config):
    """An agent with an empty buffer, and as many bytes of pattern 1 at the peer."""
    remote = peer.call(roles.allocate, rig.kind, [size], seed=1)
    agent = rig.agent(**config)
    local = rig.buffer(agent, size)
    agent.load_remote_agent("peer", peer.call(roles.describe))
    return agent, local, remote


class Transfers:
    @pytest.mark.parametrize("size", SIZES)
    def test_read(self, rig, peer, size):
        agent, local, remote = _connected(rig, peer, size)
        status = submit(agent, local.descs, remote)
        finish(status)
        assert status.is_completed()
        assert np.array_equal(local.read(), pattern(size, 1))

    @pytest.mark.parametrize("size", SIZES)
    def test_write(self, rig, peer, size):
        _needs_write(rig)
        agent, _, remote = _connected(rig, peer, size)
        finish(submit(agent, rig.buffer(agent, size, seed=2).descs, remote, TransferOp.WRITE))
        assert peer.call(roles.digest, remote.descs[0].addr) == digest(pattern(size, 2))

    def test_several_buffers_in_one_request(self, rig, peer):
        sizes = [3 * MIB, 1, 70_001, 4096, 6 * MIB + 1]
        remote = peer.call(roles.allocate, rig.kind, sizes, seed=10)
        agent = rig.agent()
        buffers = [rig.buffer(None, size) for size in sizes]
        local = rig.descs(*((buffer.address, buffer.size) for buffer in buffers))
        agent.register_memory(local)
        agent.load_remote_agent("peer", peer.call(roles.describe))
        finish(submit(agent, local, remote))
        for index, buffer in enumerate(buffers):
            assert np.array_equal(buffer.read(), pattern(buffer.size, 10 + index))

    def test_thousands_of_descriptors_fill_their_ranges_and_no_more(self, rig, peer):
        count, stride, length = 5000, 128, 100
        agent, local, remote = _connected(rig, peer, count * stride)
        order = np.random.default_rng(0).permutation(count).tolist()
        here = rig.descs(*((local.address + slot * stride, length) for slot in range(count)))
        there = rig.descs(*((remote.descs[0].addr + slot * stride, length) for slot in order))
        finish(submit(agent, here, there))
        expected = pattern(count * stride, 1).reshape(count, stride)[order]
        expected[:, length:] = 0
        assert np.array_equal(local.read(), expected.ravel())

    def test_empty_lists_and_empty_ranges(self, rig, peer):
        agent, local, remote = _connected(rig, peer, 16)
        with agent.registered(rig.descs()):
            finish(submit(agent, rig.descs(), rig.descs()))
        far = remote.descs[0].addr
        finish(submit(agent, rig.descs((0, 0), (local.address, 4)), rig.descs((0, 0), (far, 4))))
        assert local.read().tolist() == [*pattern(4, 1), *[0] * 12]

    def test_threads_share_an_agent_while_destinations_come_and_go(self, rig, peer):
        size = 3 * MIB
        agent, _, remote = _connected(rig, peer, size, num_workers=2)
        # With a gap around each, or neighbours would be one range.
        buffers = [rig.buffer(None, size + 4096) for _ in range(16)]

        def read(buffer):
            with agent.registered(local := rig.descs((buffer.address, size))):
                finish(submit(agent, local, remote))
            return np.array_equal(buffer.read()[:size], pattern(size, 1))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(read, buffers))

    def test_a_transfer_that_nobody_waits_for_blocks_no_other(self, rig, peer):
        agent, local, remote = _connected(rig, peer, 12 * MIB)
        other = rig.buffer(agent, 12 * MIB)
        ignored = submit(agent, other.descs, remote)
        finish(submit(agent, local.descs, remote))
        finish(ignored)
        assert np.array_equal(local.read(), pattern(12 * MIB, 1))
        assert np.array_equal(other.read(), local.read())

    def test_unregistered_ranges_are_refused(self, rig, peer):
        agent, local, remote = _connected(rig, peer, 100)
        with pytest.raises(TransferError, match="not registered at agent 'peer'"):
            submit(agent, local.descs, rig.descs((remote.descs[0].addr + 1, 100)))
        with pytest.raises(TransferError, match="local range is not registered"):
            submit(agent, rig.buffer(None, 100).descs, remote)
        with pytest.raises(TransferError, match="equal lengths"):
            submit(agent, rig.descs((local.address, 99)), remote)
        assert not local.read().any()

    def test_deregistered_ranges_are_refused(self, rig, peer):
        agent, local, remote = _connected(rig, peer, 100)
        peer.call(roles.deregister, remote.descs[0].addr)
        if rig.backend != "nixl":  # NIXL serves whoever still holds the old descriptor.
            assert submit(agent, local.descs, remote).wait() is TransferState.FAILURE
        agent.load_remote_agent("peer", peer.call(roles.describe))
        with pytest.raises(TransferError, match="not registered at agent"):
            submit(agent, local.descs, remote)
        agent.deregister_memory(local.descs)
        with pytest.raises(TransferError, match="local range is not registered"):
            submit(agent, local.descs, remote)
        with pytest.raises(TransferError, match="not registered together"):
            agent.deregister_memory(local.descs)
        assert not local.read().any()

    def test_check_remote_descs(self, rig, peer):
        agent, _, remote = _connected(rig, peer, 100)
        far = remote.descs[0].addr
        assert agent.check_remote_descs("peer", rig.descs((far, 100), (far + 99, 1)))
        assert not agent.check_remote_descs("peer", rig.descs((far, 100), (far + 99, 2)))
        assert not agent.check_remote_descs("stranger", remote)
        other_kind = next(kind for kind in type(rig.kind) if kind is not rig.kind)
        assert not agent.check_remote_descs("peer", MemoryDescs(other_kind, remote.descs))


def _read_or_failure(agent, local, remote):
    """The error, wherever it arose: an engine may contact the peer when it is loaded, or at the first read."""
    try:
        status = submit(agent, local.descs, remote)
    except TransferError as error:
        return error
    status.wait()
    return status.error


@pytest.mark.slow
class Failures:
    def test_a_dead_peer_fails_a_read_before_the_timeout(self, rig):
        peer = rig.peer()
        agent, local, remote = _connected(rig, peer, MIB, timeout=30)
        finish(submit(agent, local.descs, remote))
        descriptor = peer.call(roles.describe)
        peer.kill()
        with within(15):
            status = submit(agent, local.descs, remote)
            assert status.wait() is TransferState.FAILURE
            assert isinstance(status.error, TransferError)
            assert not status.is_completed()
            with suppress(TransferError):
                agent.load_remote_agent("peer", descriptor)
            assert _read_or_failure(agent, local, remote)

    def test_a_peer_frozen_before_first_contact(self, rig):
        peer = rig.peer()
        remote, descriptor = peer.call(roles.allocate, rig.kind, [8 * MIB], seed=1), peer.call(roles.describe)
        agent = rig.agent(timeout=0.5)
        local = rig.buffer(agent, 8 * MIB)
        peer.freeze()
        with within(4):
            try:
                agent.load_remote_agent("peer", descriptor)
                error = _read_or_failure(agent, local, remote)
            except TransferError as refusal:
                error = refusal
        assert error.reason is Reason.STALLED
        self._nothing_lands_and_the_peer_survives(rig, agent, local, peer)

    def test_a_peer_frozen_during_a_read(self, rig):
        if rig.path == "nixl":
            pytest.skip("on one host NIXL needs nothing from a peer that it has met")
        peer = rig.peer()
        agent, local, remote = _connected(rig, peer, 32 * MIB, timeout=1)
        finish(submit(agent, local.descs, remote))
        local.clear()
        # Long enough to outlast the signal, however fast the machine.
        status = submit(agent, *(MemoryDescs(rig.kind, side.descs * 200) for side in (local.descs, remote)))
        while not local.read()[0]:
            assert status.wait(1) is TransferState.IN_PROGRESS
        peer.freeze()
        with within(5):
            assert status.wait(50) is TransferState.IN_PROGRESS
            assert not status.is_completed()
            assert status.wait() is TransferState.FAILURE
        assert status.error.reason is Reason.STALLED
        self._nothing_lands_and_the_peer_survives(rig, agent, local, peer)

    @pytest.mark.parametrize("met", [False, True], ids=["first contact", "later"])
    def test_close_frees_threads_that_wait_for_a_frozen_peer(self, rig, met):
        peer = rig.peer()
        remote, descriptor = peer.call(roles.allocate, rig.kind, [8 * MIB], seed=1), peer.call(roles.describe)
        agent = rig.agent(timeout=30, num_workers=2)
        local = rig.buffer(agent, 8 * MIB)
        if met:
            agent.load_remote_agent("peer", descriptor)
            finish(submit(agent, local.descs, remote))

        def read_until_failure(name):
            with suppress(TransferError):
                if not met:
                    agent.load_remote_agent(name, descriptor)
                while submit(agent, local.descs, remote, name=name).wait() is TransferState.SUCCESS:
                    pass

        peer.freeze()
        with ThreadPoolExecutor(3) as pool:
            names = ["peer"] * 3 if met else ["a", "b", "c"]
            readers = [pool.submit(read_until_failure, name) for name in names]
            time.sleep(0.3)
            assert not any(reader.done() for reader in readers)
            with within(4):
                agent.close()
                for reader in readers:
                    reader.result(4)
        self._nothing_lands_and_the_peer_survives(rig, agent, local, peer)

    def _nothing_lands_and_the_peer_survives(self, rig, agent, local, peer):
        with within(4):
            agent.close()
        local.clear()
        peer.resume()
        time.sleep(0.3)
        agent, fresh, remote = _connected(rig, peer, MIB)
        finish(submit(agent, fresh.descs, remote))
        assert np.array_equal(fresh.read(), pattern(MIB, 1))
        assert not local.read().any()

    def test_a_seed_outlives_its_readers_and_frees_its_memory_under_them(self, rig):
        seed = rig.peer(use_listen_thread=rig.backend == "stream")
        killed, frozen, active = readers = [rig.peer(num_workers=2, timeout=1) for _ in range(3)]
        remote = seed.call(roles.allocate, rig.kind, [32 * MIB], seed=1)
        for reader in readers:
            reader.call(roles.keep_reading, seed.call(roles.describe), remote)
        killed.kill()
        frozen.freeze()
        assert seed.call(roles.close_and_free) < 4
        frozen.resume()
        for reader in (frozen, active):
            assert reader.call(roles.reads_end_within, 10)
            assert reader.call(roles.close_and_free) < 4
        seed.call(roles.reopen)
        agent, local, remote = _connected(rig, seed, MIB)
        finish(submit(agent, local.descs, remote))
        assert np.array_equal(local.read(), pattern(MIB, 1))
