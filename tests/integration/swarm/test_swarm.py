"""Reading from several seeds, and from replicas that are still loading."""

import pytest

from testbed.processes import PATIENCE, eventually
from testbed.swarm import roles
from testbed.swarm.checks import holds, offer_at
from testbed.swarm.models import MIB

pytestmark = pytest.mark.slow


def test_a_read_is_striped_over_all_seeds_and_the_slow_one_gives_least(spawn):
    urls = [spawn().call(roles.serve, 48, max_rate=rate) for rate in ("2MiB", "16MiB", "16MiB")]
    replica = spawn()
    report = replica.call(roles.fork, 48, seeds=urls)
    slow, *fast = (report.seeds[url] for url in urls)
    assert slow < min(fast)
    assert slow + sum(fast) == 48 * MIB
    assert report.wasted_bytes < 0.1 * 48 * MIB  # The slow one's last requests may be recalled.
    assert holds(replica, 48)


@pytest.mark.parametrize("mib", [1, 8])
def test_a_seed_that_trickles_does_not_hold_up_the_last_chunks(spawn, transport, mib):
    slow, healthy, replica = spawn(), spawn(), spawn()
    urls = [slow.call(roles.serve, mib, max_rate=2048), healthy.call(roles.serve, mib)]
    healthy.freeze()  # So that the slow one is sure to be asked.
    loading = replica.start(roles.load, mib, stored=2, seeds=urls, stall_timeout=PATIENCE)
    eventually(lambda: offer_at(urls[0]).readers, PATIENCE)
    healthy.resume()
    report = loading.result(PATIENCE)
    assert (report.seeds, report.attempts) == ({urls[1]: mib * MIB}, [])
    assert holds(replica, mib)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_failover_reads_again_only_what_is_missing(spawn, transport, fault):
    seeds, replica = [spawn(), spawn()], spawn()
    urls = [seed.call(roles.serve, 96, max_rate="24MiB") for seed in seeds]
    forking = replica.start(roles.fork, 96, seeds=urls, stall_timeout=2)
    replica.call(roles.await_mib, 48)
    getattr(seeds[0], fault)()
    report = forking.result(PATIENCE)
    assert holds(replica, 96)
    assert report.seeds[urls[0]] > 0 and sum(report.seeds.values()) == 96 * MIB
    assert report.wasted_bytes < 0.1 * 96 * MIB


def test_a_replica_relays_while_it_loads(spawn, transport):
    seed, first, second = spawn(), spawn(), spawn()
    url = seed.call(roles.serve, 24, max_readers=1, max_rate="6MiB")
    loads = [first.start(roles.load, 24, seeds=url)]
    first.call(roles.await_mib, 2)
    loads.append(second.start(roles.load, 24, seeds=url))
    second.call(roles.await_mib, 1)
    assert not loads[0].done()
    report = loads[1].result(PATIENCE)
    assert report.transport == transport
    assert report.seeds[first.call(roles.url)] > 12 * MIB
    assert holds(second, 24)


def test_a_forked_replica_seeds_after_its_own_seed_has_gone(spawn, transport):
    first, second, third = spawn(), spawn(), spawn()
    first.call(roles.serve, 4)
    second.call(roles.load, 4, stored=2)
    first.kill()
    assert list(third.call(roles.fork, 4).seeds) == [second.call(roles.url)]
    assert holds(third, 4)


def test_the_only_full_seed_killed_halfway_leads_to_one_storage_read_with_no_time_out(spawn):
    seed, replicas = spawn(), [spawn() for _ in range(8)]
    url = seed.call(roles.serve, 32, max_readers=8, max_rate="4MiB")
    loads = [replica.start(roles.load, 32, stall_timeout=2 * PATIENCE) for replica in replicas]
    eventually(lambda: offer_at(url).readers == 8, PATIENCE)
    replicas[0].call(roles.await_mib, 8)
    seed.kill()
    assert sorted(load.result(PATIENCE).source for load in loads) == ["peer"] * 7 + ["storage"]
    assert all(holds(replica, 32) for replica in replicas)


def test_seeds_of_one_name_but_other_bytes_are_never_mixed(spawn):
    urls = [spawn().call(roles.serve, 16, variant, max_rate="32MiB") for variant in (1, 2)]
    replica = spawn()
    (used,) = replica.call(roles.fork, 16, seeds=urls).seeds
    assert holds(replica, 16, variant=1 + urls.index(used))
