"""Whole loads while planners and their store come and go."""

import time

import pytest

import rfork
from testbed.planner.processes import running_planner, running_redis
from testbed.planner.rfork_only import rfork_only_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import models, roles
from testbed.swarm.checks import holds


@pytest.mark.slow
def test_a_planner_killed_mid_transfer_interrupts_nothing_and_relearns_its_seeds(spawn):
    seed, replica, late = spawn(), spawn(), spawn()
    with running_planner() as planner:
        settings = {"planner": planner.url, "heartbeat_interval": 0.5}
        url = seed.call(roles.serve, 16, max_rate="8MiB", **settings)
        late.call(roles.fork, 16, **settings)
        loading = replica.start(roles.load, 16, stored=2, **settings)
        replica.call(roles.await_mib, 2)
        planner.kill()
        assert not loading.done()
        report = loading.result(PATIENCE)
        assert (list(report.seeds), report.wasted_bytes) == ([url], 0)

        seed.kill()
        planner.start()
        assert list(late.call(roles.fork, 16, **settings).seeds) == [replica.call(roles.url)]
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
        spawn().call(roles.fork, 2, planner=second.url)
        first.kill()
        assert spawn().call(roles.load, 2, stored=2, planner=both).source == "peer"
        first.start()
        second.kill()
        assert spawn().call(roles.load, 2, stored=2, planner=both[::-1]).source == "peer"

        redis.kill()
        replica = spawn()
        assert (
            replica.call(roles.load, 2, stored=2, planner=both, stall_timeout=3).reason == "discovery_failed"
        )
        assert holds(replica, 2, variant=2)


@pytest.mark.slow
def test_a_planner_that_starts_late_or_restarts_costs_no_storage_read(spawn):
    with running_planner() as planner:
        planner.kill()
        settings = {"planner": planner.url, "stall_timeout": 30, "heartbeat_interval": 600}
        replicas = [spawn() for _ in range(4)]
        loads = [replica.start(roles.load, 2, storage_seconds=0.5, **settings) for replica in replicas]
        eventually(lambda: all("waiting a moment for the planner" in r.output for r in replicas), PATIENCE)
        planner.start()
        assert sorted(load.result(PATIENCE).source for load in loads) == ["peer"] * 3 + ["storage"]

        late = spawn()
        planner.restart()
        assert late.call(roles.fork, 2, **settings).source == "peer"


@pytest.mark.full
def test_a_store_that_restarts_empty_hides_no_seed(spawn):
    with running_redis() as redis, running_planner("--store", redis.url) as planner:
        spawn().call(roles.serve, 2, planner=planner.url, heartbeat_interval=600)
        late = spawn()
        time.sleep(2)  # Until the planner's own start no longer counts.
        redis.restart()
        assert late.call(roles.fork, 2, planner=planner.url).source == "peer"


@pytest.mark.slow
def test_a_seed_is_found_as_soon_as_serve_returns():
    with rfork_only_planner(False) as planner:  # Unlike ours, it never asks a client to wait.
        for number in range(10):
            with rfork.serve(models.crumbs(1, 1), f"m{number}", planner=planner.url) as seed:
                assert seed.key in str(planner.seeds)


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
    with rfork.load(module, "m", lambda _: None, planner=planners, stall_timeout=1) as seed:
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
        assert second.call(roles.load, 2, stored=2).source == "peer"
        assert holds(second, 2)
        assert spawn().call(roles.load, 2, **config | {"model_url": "s3://b"}).source == "storage"
        assert not planner.leases
