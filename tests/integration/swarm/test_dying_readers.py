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
        assert not any(reader.output.count("source=peer") for reader in readers)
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


def test_a_frozen_reader_loses_its_place_and_queues_again(spawn, transport):
    seed, waiting = spawn(), spawn()
    url = seed.call(roles.serve, 24, max_readers=2, max_rate="32MiB", stall_timeout=2)
    # The pause outlasts one reader's own time-outs, and only the seed's lease for the other.
    frozen = {spawn(): 2, spawn(): 10 * PATIENCE}
    loads = [r.start(roles.load, 24, seeds=url, serve=False, stall_timeout=s) for r, s in frozen.items()]
    for reader in frozen:
        reader.call(roles.await_mib, 1)
        reader.freeze()
    waiting.call(roles.fork, 24, seeds=url)
    assert holds(waiting, 24)

    for reader, load in zip(frozen, loads, strict=True):
        reader.resume()
        assert (load.result(PATIENCE).source, load.result().attempts) == ("peer", [])
        assert holds(reader, 24)


@pytest.mark.full
def test_a_queue_that_moves_is_waited_in_beyond_wait_timeout(spawn):
    url = spawn().call(roles.serve, 8, max_readers=1, max_rate="8MiB")
    replicas = [spawn() for _ in range(6)]
    loads = [replica.start(roles.load, 8, seeds=url, serve=False, wait_timeout=3) for replica in replicas]
    assert [load.result(PATIENCE).source for load in loads] == ["peer"] * 6


@pytest.mark.full
def test_one_queued_reader_reads_storage_when_the_seed_admits_nobody(spawn):
    seed, hog = spawn(), spawn()
    url = seed.call(roles.serve, 4, max_readers=1, max_rate=4096)
    hog.start(roles.fork, 4, seeds=url)
    eventually(lambda: offer_at(url).readers, PATIENCE)
    loads = [spawn().start(roles.load, 4, storage_seconds=1, wait_timeout=3) for _ in range(4)]
    assert sorted(load.result(PATIENCE).source for load in loads) == ["peer"] * 3 + ["storage"]


def test_max_rate_holds_for_all_readers_together(spawn, transport):
    seed, replicas = spawn(), [spawn(), spawn()]
    url = seed.call(roles.serve, 12, max_rate="12MiB")
    reports = [fork.result(PATIENCE) for fork in [r.start(roles.fork, 12, seeds=url) for r in replicas]]
    began, ended = min(r.started_at for r in reports), max(r.started_at + r.seconds for r in reports)
    # Two seconds' worth, less the requests that were booked before a reader heard of the other.
    assert ended - began > 1.6
