"""Seeds that freeze, die, go bad or are replaced, on every transport."""

import time

import pytest

from rfork import ForkError
from rfork.swarm.fetching import agents
from testbed.processes import PATIENCE, free_port, freeze
from testbed.swarm import models, roles, stock_mooncake
from testbed.swarm.checks import holds, needs_mooncake, reasons

pytestmark = pytest.mark.slow

LATE_BYTES_SECONDS = 1.5


def freeze_at_engine_contact(pid):
    """No outside observer can hit the moment between the last HTTP answer and the first transfer."""
    load = agents.ReaderAgents._load

    def freeze_first(*args):
        freeze(pid)
        load(*args)

    agents.ReaderAgents._load = freeze_first


def test_a_timed_out_read_writes_nothing_after_the_fallback(spawn, transport):
    seed, replica = spawn(), spawn()
    url = seed.call(roles.serve, 64, max_rate="8MiB")
    loading = replica.start(roles.load, 64, stored=2, seeds=url, stall_timeout=2)
    replica.call(roles.await_mib, 3)
    seed.freeze()
    report = loading.result(PATIENCE)
    assert (report.source, report.reason) == ("storage", "stalled")

    seed.resume()
    time.sleep(LATE_BYTES_SECONDS)
    assert holds(replica, 64, variant=2)
    assert seed.alive and holds(seed, 64)


@needs_mooncake
def test_stock_mooncake_still_writes_to_a_buffer_after_its_read_timed_out(spawn):
    """What the test above guards against is real."""
    seed, replica = spawn(), spawn(MC_TRANSFER_TIMEOUT="5")
    session, entries = seed.call(stock_mooncake.offer, 8)
    replica.call(stock_mooncake.offer, 8, variant=0)
    assert replica.call(stock_mooncake.read, session, {"w0": entries["w0"]}) == 0
    seed.freeze()
    assert replica.call(stock_mooncake.read, session, entries) < 0
    replica.call(stock_mooncake.fall_back, 2)
    assert holds(replica, 8, variant=2)

    seed.resume()
    time.sleep(LATE_BYTES_SECONDS)
    assert not holds(replica, 8, variant=2)


def test_a_frozen_seed_costs_one_stall_timeout_whenever_it_froze(spawn, transport):
    stall = 6  # Over the 5 s allowed on top, so that waiting twice fails.
    moments = ("before contact", "at engine contact", "mid-read")
    seeds, replicas = ({moment: spawn() for moment in moments} for _ in range(2))
    loads, frozen_at, ended_at = {}, {}, {}
    for moment in moments:
        seed, replica = seeds[moment], replicas[moment]
        url = seed.call(roles.serve, 32, max_rate="2MiB")
        replica.call(roles.build, models.weights, 32, 0)
        if moment == "before contact":
            seed.freeze()
        elif moment == "at engine contact":
            replica.call(freeze_at_engine_contact, seed.pid)
        loads[moment] = replica.start(roles.load, stored=2, seeds=url, stall_timeout=stall, serve=False)
        loads[moment].add_done_callback(lambda _, moment=moment: ended_at.update({moment: time.monotonic()}))
        if moment == "mid-read":
            replica.call(roles.await_mib, 2)
            seed.freeze()
        frozen_at[moment] = time.monotonic()
    for moment in moments:
        assert loads[moment].result(PATIENCE).reason == "stalled", moment
        assert holds(replicas[moment], 32, variant=2)
        assert ended_at[moment] - frozen_at[moment] < stall + 5, moment


def test_memory_that_changed_after_publishing_is_caught(spawn, transport):
    bad, good, first, second = (spawn() for _ in range(4))
    bad_url = bad.call(roles.serve, 8)
    bad.call(roles.corrupt, "w5")
    report = first.call(roles.load, 8, seeds=bad_url, serve=False)
    assert (report.source, report.reason) == ("storage", "digest_mismatch")
    assert "w5" in report.detail
    assert holds(first, 8)

    bad.call(roles.corrupt, *(f"w{index}" for index in range(8) if index != 5))
    good_url = good.call(roles.serve, 8, max_rate="8MiB")
    report = second.call(roles.fork, 8, seeds=[bad_url, good_url])
    assert (list(report.seeds), reasons(report)) == ([good_url], {"digest_mismatch"})
    assert holds(second, 8)


def test_a_killed_seed_leads_to_storage_without_a_time_out(spawn, transport):
    seed, replica = spawn(), spawn()
    url = seed.call(roles.serve, 32, max_rate="4MiB")
    loading = replica.start(roles.load, 32, stored=2, seeds=url, stall_timeout=2 * PATIENCE)
    replica.call(roles.await_mib, 2)
    seed.kill()
    assert loading.result(PATIENCE).source == "storage"
    assert holds(replica, 32, variant=2)


@pytest.mark.parametrize("name", ["other", "m"])
def test_a_seed_restarted_on_its_port_with_other_weights_is_never_mixed_in(spawn, transport, name):
    port = free_port()
    old, new, replica = spawn(), spawn(), spawn()
    url = old.call(roles.serve, 32, max_rate="4MiB", listen_port=port)
    forking = replica.start(roles.fork, 32, seeds=url)
    replica.call(roles.await_mib, 2)
    # So that all it knows of the old process is still there when the new one answers.
    replica.freeze()
    old.kill()
    assert new.call(roles.serve, 32, variant=2, name=name, listen_port=port) == url
    replica.resume()
    if name == "m":
        forking.result(PATIENCE)
        assert holds(replica, 32, variant=2)
    else:
        assert isinstance(forking.exception(PATIENCE), ForkError)
        assert "it offers another model, other" in replica.output


def test_a_seed_that_closes_cuts_its_readers_off_and_lives(spawn, transport):
    seed, replica = spawn(), spawn()
    url = seed.call(roles.serve, 32, max_rate="4MiB")
    loading = replica.start(roles.load, 32, stored=2, seeds=url)
    replica.call(roles.await_mib, 2)
    seed.call(roles.close)
    seed.call(roles.build, models.weights, 2, 3)
    assert loading.result(PATIENCE).reason == "withdrawn"
    assert holds(replica, 32, variant=2) and holds(seed, 2, variant=3)


def test_a_draining_seed_lets_its_reader_finish(spawn, transport):
    seed, replica = spawn(), spawn()
    url = seed.call(roles.serve, 16, max_rate="16MiB")
    forking = replica.start(roles.fork, 16, seeds=url)
    replica.call(roles.await_mib, 1)
    seed.call(roles.close, PATIENCE)
    assert forking.result(PATIENCE).wasted_bytes == 0
    assert holds(replica, 16)
