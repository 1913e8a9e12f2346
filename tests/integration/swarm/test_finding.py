"""Finding a seed among many, and with a name server that is silent."""

import ipaddress
import socket
import threading
import time
from contextlib import suppress

import pytest

import rfork
from testbed.swarm import models, roles
from testbed.swarm.checks import holds

pytestmark = pytest.mark.slow


def serve_many(count):
    roles.here.seed = [rfork.serve(models.crumbs(1, 1), f"model {number}") for number in range(count)]


@pytest.mark.full
def test_each_of_100_seeds_on_one_host_is_found(spawn):
    spawn().call(serve_many, 100)
    for number in range(0, 100, 5):
        assert rfork.fork(models.crumbs(1, 0), f"model {number}").source == "peer"


def silence_the_name_server():
    look_up = socket.getaddrinfo

    def literals_only(host, *args, **keywords):
        with suppress(ValueError):
            return look_up(str(ipaddress.ip_address(host)), *args, **keywords)
        threading.Event().wait()

    socket.getaddrinfo = literals_only


def timed_load(**settings):
    """The report's own clock starts after the host has been detected."""
    started = time.monotonic()
    return roles.load(2, **settings).source, time.monotonic() - started


def test_a_silent_name_server_costs_one_stall_timeout_wherever_a_name_is_given(spawn, serve):
    stall = 3
    cases = [
        ({"seeds": "dns://seeds.invalid:7000"}, "storage"),
        ({"seeds": "one.invalid:7000,two.invalid:7000", "planner": "planner.invalid"}, "storage"),
        ({"host": "me.invalid", "insecure": True}, "peer"),
        ({"seeds": ["one.invalid:7000", serve().url]}, "peer"),
    ]
    replicas = [spawn() for _ in cases]
    for replica in replicas:
        replica.call(silence_the_name_server)
    loads = [r.start(timed_load, stall_timeout=stall, **c) for r, (c, _) in zip(replicas, cases, strict=True)]
    for replica, load, (settings, expected) in zip(replicas, loads, cases, strict=True):
        source, seconds = load.result(60)
        assert source == expected and seconds < 2 * stall, settings
        assert holds(replica, 2)
