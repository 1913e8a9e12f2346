"""Replicas that start together when nobody has the weights."""

import time

import pytest
import torch

from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import models, roles
from testbed.swarm.checks import holds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def planner():
    with running_planner() as running:
        yield running


@pytest.fixture(params=["same host", "planner", "fixed seeds"])
def cluster(request, spawn):
    """`cluster(count, **settings)`: replicas that can find each other, and their loads."""

    def start(count, mib=4, prepare=lambda replica: None, **settings):
        replicas = [spawn() for _ in range(count)]
        for replica in replicas:
            prepare(replica)
        # A name of its own, since the planner remembers the killed seeds of earlier tests.
        settings["name"] = request.node.name
        hosts = [f"127.0.0.{2 + index}" for index in range(count)]
        if request.param == "planner":
            settings["planner"] = request.getfixturevalue("planner").url
        elif request.param == "fixed seeds":
            settings["listen_port"] = port = free_port()
            settings["seeds"] = [f"{host}:{port}" for host in hosts]
        return {r: r.start(roles.load, mib, host=h, **settings) for r, h in zip(replicas, hosts, strict=True)}

    return start


def storage_readers(replicas):
    return [replica for replica in replicas if replica.call(roles.reads_storage)]


def sources(loads):
    return sorted(load.result(PATIENCE).source for load in loads.values())


def await_waiting(replicas):
    eventually(lambda: all("waiting up to" in replica.log for replica in replicas), PATIENCE)


def test_8_replicas_read_storage_once(cluster):
    loads = cluster(8, storage_seconds=1)
    assert sources(loads) == ["peer"] * 7 + ["storage"]
    assert all(holds(replica, 4) for replica in loads)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_one_replica_takes_over_from_the_elected_one(cluster, fault):
    loads = cluster(4, storage_seconds=PATIENCE, stall_timeout=2)
    (elected,) = eventually(lambda: storage_readers(loads), PATIENCE)
    del loads[elected]
    await_waiting(loads)
    getattr(elected, fault)()
    for replica in loads:
        replica.call(roles.finish_storage)
    assert sources(loads) == ["peer", "peer", "storage"]
    assert all(holds(replica, 4) for replica in loads)


def make_storage_leave_an_unmovable_tensor():
    models.fill = lambda module, _: module.register_buffer("odd", torch.eye(2).to_sparse())


def test_an_elected_reader_that_cannot_seed_does_not_serialise_the_others(cluster):
    loads = cluster(
        4,
        storage_seconds=PATIENCE,
        prepare=lambda replica: replica.call(make_storage_leave_an_unmovable_tensor),
    )
    (elected,) = eventually(lambda: storage_readers(loads), PATIENCE)
    others = [replica for replica in loads if replica is not elected]
    await_waiting(others)
    time.sleep(2)  # They may have seen only its claim so far. Real storage takes longer than one look.
    elected.call(roles.finish_storage)
    assert loads[elected].result(PATIENCE).not_seeding.reason == "unsupported_model"
    eventually(lambda: storage_readers(others) == others, 20)


def test_waiting_for_a_slow_storage_reader_ends_at_wait_timeout(spawn):
    slow, impatient = spawn(), spawn()
    slow.start(roles.load, 2, storage_seconds=PATIENCE)
    eventually(lambda: slow.call(roles.reads_storage), PATIENCE)
    report = impatient.call(roles.load, 2, wait_timeout=0.5)
    assert (report.source, report.reason) == ("storage", "wait_timeout")


def test_a_replica_that_may_not_read_storage_waits_for_one_that_does(spawn):
    reader, dependent = spawn(), spawn()
    reader.start(roles.load, 2, storage_seconds=PATIENCE)
    eventually(lambda: reader.call(roles.reads_storage), PATIENCE)
    loading = dependent.start(roles.load, 2, stored=2, fallback=False)
    await_waiting([dependent])
    reader.call(roles.finish_storage)
    assert loading.result(PATIENCE).source == "peer"


def test_replicas_behind_a_dns_name_wait_for_the_one_that_it_names(spawn):
    port = free_port()
    seeds = f"dns://localhost:{port}"
    first, others = spawn(), [spawn() for _ in range(7)]
    loads = {first: first.start(roles.load, 4, seeds=seeds, listen_port=port, storage_seconds=PATIENCE)}
    eventually(lambda: first.call(roles.reads_storage), PATIENCE)
    loads |= {replica: replica.start(roles.load, 4, seeds=seeds) for replica in others}
    await_waiting(others)
    first.call(roles.finish_storage)
    assert sources(loads) == ["peer"] * 7 + ["storage"]
