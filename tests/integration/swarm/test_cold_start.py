"""Replicas that start together when nobody has the weights."""

import socket
import time
from contextlib import ExitStack

import pytest
import torch

from testbed.cli import scrape
from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import models, origins, roles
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
    eventually(lambda: all("waiting up to" in replica.output for replica in replicas), PATIENCE)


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


def test_one_reader_at_a_time_succeeds_those_that_show_no_progress(cluster):
    loads = cluster(5, origin=origins.polls, wait_timeout=2)
    readers = eventually(lambda: len(found := storage_readers(loads)) > 1 and found, PATIENCE)
    assert len(readers) == 2
    for replica in loads.keys() - readers:  # So that the third finishes, and no fourth is due.
        replica.call(roles.finish_storage)
    reports = [loads[replica].result(PATIENCE) for replica in loads.keys() - readers]
    assert sorted((report.source, report.reason) for report in reports) == [
        ("peer", None),
        ("peer", None),
        ("storage", "wait_timeout"),
    ]


@pytest.mark.full
def test_a_successor_gets_a_clock_of_its_own(cluster):
    loads = cluster(4, origin=origins.sleeps, wait_timeout=6)
    (elected,) = eventually(lambda: storage_readers(loads), PATIENCE)
    del loads[elected]
    time.sleep(4)
    elected.kill()
    eventually(lambda: storage_readers(loads), 4)  # Sooner than the planner's lease runs out.
    time.sleep(3)
    for replica in loads:
        replica.call(roles.finish_storage)
    assert sources(loads) == ["peer", "peer", "storage"]


@pytest.mark.full
def test_a_reader_whose_storage_raises_has_one_successor(cluster):
    loads = cluster(6, origin=origins.raises)
    for _ in range(3):
        (elected,) = eventually(lambda: storage_readers(loads), PATIENCE)
        time.sleep(1)
        assert storage_readers(loads) == [elected]
        elected.call(roles.finish_storage)
        assert isinstance(loads.pop(elected).exception(PATIENCE), OSError)


def reader_and_waiter(spawn, origin, **settings):
    reader, waiter = spawn(), spawn()
    reader.start(roles.load, 2, origin=origin, name=origin.__name__)
    eventually(lambda: reader.call(roles.reads_storage), PATIENCE)
    return reader, waiter.start(roles.load, 2, name=origin.__name__, **settings)


def test_a_reader_that_shows_progress_is_awaited_beyond_wait_timeout(spawn):
    ways = origins.reads_a_file, origins.reads_on_another_thread, origins.writes_a_tensor, origins.compiles
    pairs = {origin: reader_and_waiter(spawn, origin, wait_timeout=1.5) for origin in ways}
    time.sleep(4)
    for origin, (reader, waiting) in pairs.items():
        reader.call(roles.finish_storage)
        assert waiting.result(PATIENCE).source == "peer", origin


@pytest.mark.parametrize(
    ("origin", "why"),
    [(origins.sleeps, "no progress"), pytest.param(origins.spins, "is busy", marks=pytest.mark.full)],
)
def test_waiting_for_a_reader_that_never_finishes_ends(spawn, origin, why):
    report = reader_and_waiter(spawn, origin, wait_timeout=0.5)[1].result(PATIENCE)
    assert (report.source, report.reason) == ("storage", "wait_timeout")
    assert why in report.detail


@pytest.mark.parametrize("packets", ["refused", pytest.param("dropped", marks=pytest.mark.full)])
def test_replicas_that_reach_the_planner_but_not_each_other_read_side_by_side(spawn, planner, packets):
    replicas = [spawn() for _ in range(4)]
    with ExitStack() as stack:
        loads = []
        for replica in replicas:
            port = free_port()
            if packets == "dropped":
                stack.enter_context(socket.create_server(("127.0.0.2", port)))
            astray = {"host": "127.0.0.2", "bind_host": "127.0.0.1", "listen_port": port}
            settings = astray | {"planner": planner.url, "stall_timeout": 2, "name": packets}
            loads.append(replica.start(roles.load, 2, origin=origins.sleeps, **settings))
        eventually(lambda: storage_readers(replicas) == replicas, PATIENCE)
    for replica in replicas:
        replica.call(roles.finish_storage)
    assert sources(dict(enumerate(loads))) == ["storage"] * 4


@pytest.mark.full
@pytest.mark.parametrize("packets", ["refused", "dropped"])
def test_replicas_that_cannot_reach_each_other_do_not_take_turns_at_storage(spawn, planner, packets):
    """With a time-out that never passes, they must tell from the first holder that no other will be of use."""
    replicas = [spawn() for _ in range(4)]
    with ExitStack() as stack:
        for replica in replicas:
            port = free_port()
            if packets == "dropped":
                stack.enter_context(socket.create_server(("127.0.0.2", port)))
            astray = {"host": "127.0.0.2", "bind_host": "127.0.0.1", "listen_port": port}
            settings = astray | {"planner": planner.url, "stall_timeout": 600, "name": f"turns {packets}"}
            replica.start(roles.load, 2, origin=origins.sleeps, **settings)
        eventually(lambda: storage_readers(replicas), PATIENCE)
        if packets == "dropped":
            [first] = storage_readers(replicas)
            await_waiting([replica for replica in replicas if replica is not first])
            first.call(roles.finish_storage)
        eventually(lambda: storage_readers(replicas) == replicas, PATIENCE)


@pytest.mark.full
@pytest.mark.parametrize("holder", ["answers", "is silent"])
def test_a_waiting_rank_asks_the_planner_little_and_still_finds_a_new_seed(spawn, holder):
    def requests():
        samples = (s for s in scrape(planner.url) if s.name == "rfork_planner_request_seconds_count")
        return sum(s.value for s in samples if "metrics" not in s.labels["route"])

    reader, waiter, seed, port = spawn(), spawn(), spawn(), free_port()
    with running_planner() as planner, socket.create_server(("127.0.0.2", port)):
        settings = {"planner": planner.url, "stall_timeout": 600, "heartbeat_interval": 600}
        astray = {"host": "127.0.0.2", "bind_host": "127.0.0.1", "listen_port": port}
        reader.start(
            roles.load, 2, origin=origins.sleeps, **settings, **({} if holder == "answers" else astray)
        )
        eventually(lambda: reader.call(roles.reads_storage), PATIENCE)
        loading = waiter.start(roles.load, 2, stored=2, **settings)
        await_waiting([waiter])
        started, before = time.monotonic(), requests()
        time.sleep(6)
        asked, seconds = requests() - before, time.monotonic() - started
        # The reader renews its claim each second. Each of the three series may have one at either end.
        assert asked <= (1.5 + 1) * seconds + 3
        url = seed.call(roles.serve, 2, **settings)
        assert list(loading.result(PATIENCE).seeds) == [url]


@pytest.mark.full
def test_a_waiter_that_was_paused_goes_on_waiting(spawn):
    reader, waiter = spawn(), spawn()
    reader.start(roles.load, 2, origin=origins.sleeps)
    eventually(lambda: reader.call(roles.reads_storage), PATIENCE)
    waiting = waiter.start(roles.load, 2, stall_timeout=3)
    await_waiting([waiter])
    reader.freeze()  # So that the pause begins with a question open.
    time.sleep(0.6)
    waiter.freeze()
    time.sleep(4.5)
    waiter.resume()
    time.sleep(0.6)
    reader.resume()
    reader.call(roles.finish_storage)
    assert waiting.result(PATIENCE).source == "peer"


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
