"""Planners and Redis servers that die, freeze and come back."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from rfork.discovery.base import LeaseHolder
from rfork.errors import ForkError, Reason
from rfork.protocol import planner as wire
from rfork.protocol.messages import Status
from testbed.planner.processes import running_planner, running_redis
from testbed.planner.samples import http_to, metrics_of, new_identity, new_url, status_of
from testbed.processes import eventually

pytestmark = pytest.mark.slow


def found(client, identity):
    with suppress(ForkError):
        return client.find(identity)


def seconds_lost_by_a_load(client):
    """Makes the calls of a load that finds no planner."""
    identity, url = new_identity(), new_url()
    started = time.monotonic()
    client.announce(status_of(identity, url, complete=False))
    for _ in range(10):
        with pytest.raises(ForkError) as failure:
            client.find(identity)
        assert failure.value.reason is Reason.DISCOVERY_FAILED
        assert client.elect(identity, url) is None
    client.announce(status_of(identity, url))
    client.release(identity)
    client.close()
    return time.monotonic() - started


def test_frozen_or_dead_planners_cost_a_load_one_stall_timeout(connect):
    with running_planner() as first, running_planner() as second:
        warm = connect(first, second, stall_timeout=2)
        warm.elect(new_identity(), new_url())
        with first.frozen(), second.frozen():
            assert seconds_lost_by_a_load(warm) < 3
            assert seconds_lost_by_a_load(connect(first, stall_timeout=2)) < 3
        first.kill()
        assert seconds_lost_by_a_load(connect(first, stall_timeout=30)) < 3


def test_a_resolver_that_hangs_costs_one_stall_timeout(connect, monkeypatch):
    ended = threading.Event()

    def hang(*_, **__):
        ended.wait(30)
        raise socket.gaierror("no answer")

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    try:
        assert seconds_lost_by_a_load(connect(planner="planner.invalid", stall_timeout=0.3)) < 3
    finally:
        ended.set()


def test_a_restarted_planner_relearns_seeds_and_claims(connect):
    offered, claimed, settled = new_identity(), new_identity(), new_identity()
    status, reader, peers_choice = status_of(offered), new_url(), new_url()
    with running_planner() as planner:
        replica = connect(planner)
        connect(planner, heartbeat_interval=0.5).announce(status)
        connect(planner).elect(claimed, reader)
        eventually(lambda: replica.find(offered) == [status.url])

        planner.kill()
        assert found(replica, offered) is None
        chosen, passed_over = connect(planner), connect(planner)
        assert passed_over.elect(settled, new_url()) is None
        assert chosen.elect(settled, peers_choice) is None
        chosen.announce(Status(url=peers_choice, intents={settled.key: "reading"}))

        planner.start()
        eventually(lambda: found(replica, offered) == [status.url], seconds=4)
        eventually(lambda: replica.elect(claimed, None) == LeaseHolder(reader), seconds=4)
        eventually(lambda: replica.elect(settled, None) == LeaseHolder(peers_choice), seconds=4)


def test_a_waiter_that_asks_first_after_a_restart_does_not_unseat_the_holder(connect):
    identity, reader, url = new_identity(), new_url(), new_url()
    with running_planner() as planner, http_to(planner.url) as http:
        # A holder that never renews: only the waiter can tell the new planner of it.
        http.post(wire.ELECT_ROUTE, json={"keys": [identity.key], "candidate": reader, "lifetime": 60})
        waiter = connect(planner, stall_timeout=1)
        assert waiter.elect(identity, url) == LeaseHolder(reader)
        planner.restart()
        assert eventually(lambda: waiter.elect(identity, url)) == LeaseHolder(reader)
        eventually(lambda: waiter.elect(identity, url) == LeaseHolder(url), seconds=5)


def test_either_of_two_planners_on_one_redis_can_go(connect):
    identity, reader = new_identity(), new_url()
    status = status_of(identity)
    with (
        running_redis() as redis,
        running_planner("--store", redis.url) as first,
        running_planner("--store", redis.url) as second,
    ):
        seed, replica = connect(first, second, stall_timeout=2), connect(first, second, stall_timeout=2)
        seed.announce(status)
        seed.elect(identity, reader)
        eventually(lambda: connect(second).find(identity) == [status.url])
        with first.frozen():
            assert replica.find(identity) == [status.url]
            time.sleep(1.5)  # With the look-up's wait, longer than the claim's lease.
            assert replica.elect(identity, new_url()) == LeaseHolder(reader)
        second.kill()
        assert eventually(lambda: found(replica, identity)) == [status.url]


def test_redis_frozen_or_down_gives_503_and_the_planner_recovers(connect):
    identity = new_identity()
    status = status_of(identity)
    with (
        running_redis(password="hunter2") as redis,
        running_planner(env={"RFORK_PLANNER_STORE": redis.url}) as planner,
        http_to(planner.url) as http,
    ):

        def check_unavailable():
            response = http.post(wire.LOOKUP_ROUTE, json={"key": identity.key}, timeout=4)
            assert response.status_code == 503
            assert "store is unavailable" in response.text
            assert "hunter2" not in response.text
            assert http.get("/healthz").status_code == 200

        replica = connect(planner)
        connect(planner, heartbeat_interval=0.5).announce(status)
        eventually(lambda: replica.find(identity))
        with redis.frozen():
            check_unavailable()
        eventually(lambda: found(replica, identity) == [status.url])

        redis.kill()
        check_unavailable()
        assert seconds_lost_by_a_load(connect(planner)) < 3
        metrics = metrics_of(http)
        assert metrics["rfork_planner_store_up",] == 0
        assert metrics["rfork_planner_store_errors_total",] >= 2

        redis.start()
        eventually(lambda: found(replica, identity) == [status.url])
        redis.restart()
        assert http.get(wire.SEEDS_ROUTE).status_code == 200
        assert "is back" in planner.output
        assert "hunter2" not in planner.output
        assert "Traceback" not in planner.output
