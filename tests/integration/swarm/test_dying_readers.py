"""Readers that die, freeze or crowd a seed."""

import pytest

from testbed.peer import PeerDied
from testbed.processes import PATIENCE, eventually
from testbed.swarm import roles
from testbed.swarm.checks import holds, offer_at

pytestmark = pytest.mark.slow


def test_20_readers_killed_mid_read_leave_no_descriptor_and_no_place_taken(spawn, transport):
    seed = spawn()
    url = seed.call(roles.serve, 24, max_rate="24MiB")
    # An engine opens some descriptors at its first reader, and keeps them.
    spawn().call(roles.fork, 24, seeds=url)
    eventually(lambda: offer_at(url).readers == 0, PATIENCE)
    before = seed.descriptors

    for _ in range(5):
        readers = [spawn() for _ in range(4)]
        reads = [reader.start(roles.fork_and_die, 24, seeds=url) for reader in readers]
        assert all(isinstance(read.exception(PATIENCE), PeerDied) for read in reads)
        assert not any(reader.log.count("source=peer") for reader in readers)
    eventually(lambda: offer_at(url).readers == 0 and seed.descriptors <= before, PATIENCE)

    last = spawn()
    last.call(roles.fork, 24, seeds=url)
    assert holds(last, 24)


def test_readers_beyond_max_readers_queue_and_do_not_read_storage(spawn):
    seed, replicas = spawn(), [spawn() for _ in range(3)]
    url = seed.call(roles.serve, 24, max_readers=1, max_rate="16MiB")
    # The last one queues for longer than its stall_timeout.
    loads = [r.start(roles.load, 24, stored=2, seeds=url, serve=False, stall_timeout=2) for r in replicas]
    assert eventually(lambda: (offer := offer_at(url)).queued and offer, PATIENCE).readers == 1
    assert [load.result(PATIENCE).source for load in loads] == ["peer"] * 3
    assert all(holds(replica, 24) for replica in replicas)


def test_a_frozen_reader_loses_its_place(spawn):
    seed, frozen, waiting = spawn(), spawn(), spawn()
    url = seed.call(roles.serve, 24, max_readers=1, max_rate="16MiB", stall_timeout=2)
    interrupted = frozen.start(roles.load, 24, seeds=url, serve=False)
    frozen.call(roles.await_mib, 1)
    frozen.freeze()
    waiting.call(roles.fork, 24, seeds=url)
    assert holds(waiting, 24)

    frozen.resume()
    interrupted.result(PATIENCE)
    assert holds(frozen, 24)


def test_max_rate_holds_for_all_readers_together(spawn, transport):
    seed, replicas = spawn(), [spawn(), spawn()]
    url = seed.call(roles.serve, 12, max_rate="12MiB")
    reports = [fork.result(PATIENCE) for fork in [r.start(roles.fork, 12, seeds=url) for r in replicas]]
    began, ended = min(r.started_at for r in reports), max(r.started_at + r.seconds for r in reports)
    # Two seconds' worth, less the requests that were booked before a reader heard of the other.
    assert ended - began > 1.6
