"""Whole loads while planners and their store come and go."""

import pytest

import rfork
from testbed.planner.processes import running_planner, running_redis
from testbed.planner.rfork_only import rfork_only_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import models, roles
from testbed.swarm.checks import holds


def forks_soon(replica, mib, **settings):
    """An announcement reaches the planner a moment after the seed is up."""

    def attempt():
        forking = replica.start(roles.fork, mib, **settings)
        return None if isinstance(forking.exception(PATIENCE), rfork.ForkError) else forking.result()

    return eventually(attempt, PATIENCE)


@pytest.mark.slow
def test_a_planner_killed_mid_transfer_interrupts_nothing_and_relearns_its_seeds(spawn):
    seed, replica, late = spawn(), spawn(), spawn()
    with running_planner() as planner:
        settings = {"planner": planner.url, "heartbeat_interval": 0.5}
        url = seed.call(roles.serve, 16, max_rate="8MiB", **settings)
        forks_soon(late, 16, **settings)
        loading = replica.start(roles.load, 16, stored=2, **settings)
        replica.call(roles.await_mib, 2)
        planner.kill()
        assert not loading.done()
        report = loading.result(PATIENCE)
        assert (list(report.seeds), report.wasted_bytes) == ([url], 0)

        seed.kill()
        planner.start()
        assert list(forks_soon(late, 16, **settings).seeds) == [replica.call(roles.url)]
        assert holds(late, 16)


@pytest.mark.slow
def test_two_planners_on_one_redis_then_one_then_no_redis(spawn):
    with (
        running_redis() as redis,
        running_planner("--store", redis.url) as first,
        running_planner("--store", redis.url) as second,
    ):
        both = [first.url, second.url]
        spawn().call(roles.serve, 2, planner=both)
        forks_soon(spawn(), 2, planner=second.url)
        first.kill()
        assert spawn().call(roles.load, 2, stored=2, planner=both).source == "peer"
        first.start()
        second.kill()
        assert spawn().call(roles.load, 2, stored=2, planner=both[::-1]).source == "peer"

        redis.kill()
        replica = spawn()
        assert replica.call(roles.load, 2, stored=2, planner=both).reason == "discovery_failed"
        assert holds(replica, 2, variant=2)


@pytest.mark.slow
def test_a_frozen_planner_costs_one_stall_timeout(spawn):
    with running_planner() as planner, planner.frozen():
        report = spawn().call(roles.load, 2, planner=planner.url, stall_timeout=6)
    assert report.reason == "discovery_failed"
    assert report.seconds < 6 + 5


def test_with_every_planner_down_a_fixed_seed_or_else_storage_is_read(serve):
    planners = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    module = models.weights(variant=0)
    assert rfork.fork(module, "m", planner=planners, seeds=serve().url).source == "peer"
    with rfork.load(module, "m", lambda _: None, planner=planners) as seed:
        assert seed.report.reason == "discovery_failed" and seed.url


@pytest.mark.slow
@pytest.mark.parametrize("older", [False, True])
def test_a_whole_fork_through_an_rfork_planner_with_rforks_keys(spawn, older):
    with rfork_only_planner(older) as planner:
        config = {
            "rfork_scheduler_url": planner.url,
            "model_url": "s3://a",
            "model_deploy_strategy_name": "tp1",
        }
        first, second = spawn(), spawn(**{key.upper(): value for key, value in config.items()})
        assert first.call(roles.load, 2, **config).source == "storage"
        eventually(lambda: planner.seeds, PATIENCE)
        assert second.call(roles.load, 2, stored=2).source == "peer"
        assert holds(second, 2)
        assert spawn().call(roles.load, 2, **config | {"model_url": "s3://b"}).source == "storage"
        assert not planner.leases
