"""Connections, headers and manifests are bounded in number, size and time, and a real burst fits."""

import json
import resource
import socket
import uuid
from contextlib import suppress

import psutil
import pytest

import rfork
from rfork.net import connections, server
from rfork.net.addresses import split_url
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.payload.manifest import fingerprint_of
from rfork.protocol.messages import MANIFEST_ROUTE, WATCH_ROUTE
from rfork.protocol.planner import HELLO_ROUTE
from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import host_program, models, roles
from testbed.swarm.checks import offer_at
from testbed.swarm.crowds import HALF_A_REQUEST, hung_up_on, idlers
from testbed.swarm.impostor import Tampering, http_server
from testbed.warm_seed.processes import memory_of

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _descriptors_for_a_crowd():
    connections.raise_descriptor_limit()


def forks(**settings):
    module = models.weights(variant=0)
    rfork.fork(module, "m", stall_timeout=PATIENCE, **settings)
    return models.digest(module) == models.digest(models.weights())


def limit_descriptors(pid, count):
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (count, count))


def request(route):
    return f"GET {route} HTTP/1.1\r\nHost: seed\r\n\r\n".encode()


@pytest.mark.slow
@pytest.mark.parametrize("listener", ["http", "stream"])
def test_a_crowd_with_no_token_leaves_a_seed_its_descriptors_and_its_readers(spawn, monkeypatch, listener):
    monkeypatch.setenv("RFORK_TOKEN", "s3cret")
    seed, port = spawn(), free_port()
    limit_descriptors(seed.pid, 1024)
    url, before = seed.call(roles.serve, 2, listen_port=port), seed.descriptors
    with idlers(port + (listener == "stream"), 1050, (b"", b"GET /")) as crowd:
        eventually(lambda: hung_up_on(crowd), PATIENCE)
        assert seed.call(host_program.open_files, 400) == 400
        assert forks(seeds=url)
    eventually(lambda: seed.descriptors <= before, PATIENCE)
    assert seed.output.count("WARNING") == 1 and "ERROR" not in seed.output


@pytest.mark.slow
def test_a_crowd_with_no_token_leaves_a_planner_its_descriptors_and_its_clients():
    with running_planner(env={"RFORK_TOKEN": "s3cret"}) as planner:
        limit_descriptors(planner.pid, 1024)
        with idlers(split_url(planner.url)[1], 1050):
            assert Client(Security("s3cret"), PATIENCE).request("GET", planner.url, HELLO_ROUTE).status == 200
            assert psutil.Process(planner.pid).num_fds() < 600
        assert len(planner.output.splitlines()) == 2


def test_a_connection_that_never_finishes_its_request_times_out(serve, monkeypatch, caplog):
    monkeypatch.setattr(connections, "WAITING_SECONDS", 0.2)
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.05)
    monkeypatch.setenv("RFORK_TOKEN", "s3cret")
    port = free_port()
    serve(listen_port=port, stall_timeout=3600)
    chunked = b"POST /healthz HTTP/1.1\r\nHost: seed\r\nTransfer-Encoding: chunked\r\n\r\n"
    trickles = (HALF_A_REQUEST, request("/healthz") + HALF_A_REQUEST, chunked + b"ffffffff\r\n")
    with (
        idlers(port, 3, trickles) as slow,
        idlers(port, 3, (b"", b"\x16\x03\x01", chunked + b"no length\r\n")) as silent,
        idlers(port + 1, 2, (b"", b"rfork-1\n")) as on_stream,
    ):

        def all_ended():
            for connection in slow:
                with suppress(OSError):
                    connection.send(b"x")
            return hung_up_on(slow + silent + on_stream) == 8

        eventually(all_ended, PATIENCE)
    assert not caplog.text


def test_an_authenticated_reader_outlasts_the_timeout_for_unauthenticated_connections(serve, monkeypatch):
    monkeypatch.setattr(connections, "WAITING_SECONDS", 1)
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.05)
    url = serve(stall_timeout=3600).url
    watch = request(f"{WATCH_ROUTE}?fingerprint={offer_at(url).fingerprint}&reader={'0' * 32}")
    with idlers(split_url(url)[1], 2, (watch, b"")) as (reader, stranger):
        eventually(lambda: hung_up_on([stranger]), PATIENCE)
        assert not hung_up_on([reader]) and offer_at(url).readers == 1


@pytest.mark.slow
def test_a_burst_of_1024_replicas_is_queued_and_later_ones_are_refused(spawn):
    seed = spawn()
    seed.call(connections.raise_descriptor_limit)
    url = seed.call(roles.serve, 2, stall_timeout=3600)
    route = f"{WATCH_ROUTE}?fingerprint={offer_at(url).fingerprint}&heartbeat=600&reader="
    with idlers(split_url(url)[1], 1024, [request(route + uuid.uuid4().hex) for _ in range(1024)]) as burst:
        assert {connection.recv(12) for connection in burst} == {b"HTTP/1.1 200"}
        eventually(lambda: (offer := offer_at(url)).readers + offer.queued == 1024, PATIENCE)
        assert Client(Security(), PATIENCE).request("GET", url, route + "0" * 32).status == 503
    assert forks(seeds=url)


def test_a_queue_leaves_room_for_the_readers_that_are_admitted(spawn):
    seed = spawn()
    limit_descriptors(seed.pid, 128)
    url = seed.call(roles.serve, 2, stall_timeout=3600)
    route = f"{WATCH_ROUTE}?fingerprint={offer_at(url).fingerprint}&reader="
    with idlers(split_url(url)[1], 100, [request(route + uuid.uuid4().hex) for _ in range(100)]) as burst:
        assert {connection.recv(12) for connection in burst} == {b"HTTP/1.1 200", b"HTTP/1.1 503"}
        assert offer_at(url).readers == 4


@pytest.fixture(params=["seed", "planner"])
def listening(request, spawn):
    """A process's id and its HTTP port."""
    if request.param == "seed":
        seed = spawn()
        yield seed.pid, split_url(seed.call(roles.serve, 2))[1]
    else:
        with running_planner() as planner:
            yield planner.pid, split_url(planner.url)[1]


def test_a_huge_head_is_refused_in_bounded_memory(listening):
    pid, port = listening
    before = memory_of(pid, "VmHWM")
    for opening, filler in ((HALF_A_REQUEST, b"x"), (b"GET /", b"x"), (HALF_A_REQUEST, b"\r\na:b")):
        with idlers(port, 1, [opening]) as (connection,), pytest.raises(ConnectionError):
            connection.sendall(filler * (64 * MIB // len(filler)))
    assert memory_of(pid, "VmHWM") - before < 16 * MIB
    health = b"GET /healthz HTTP/1.1\r\nHost: seed\r\nX-Long: %b\r\n\r\n"
    with idlers(port, 2, [health % (b"x" * size) for size in (60_000, 70_000)]) as (within, over):
        assert within.recv(12).endswith(b"200") and over.recv(12).endswith((b"400", b"431"))


def test_a_manifest_that_nobody_reads_costs_no_copy_and_is_given_up(serve, monkeypatch):
    monkeypatch.setattr(server, "UNREAD_SECONDS", 1)
    module = models.weights()
    module.notes = {f"{number}{'x' * 4000}": 0.5 for number in range(2000)}
    url, process = serve(module).url, psutil.Process()
    route = f"{MANIFEST_ROUTE}?fingerprint={offer_at(url).fingerprint}"
    size = len(Client(Security(), PATIENCE).request("GET", url, route, limit=64 * MIB).checked())
    assert size > 7 * MIB
    before, descriptors = process.memory_info().rss, process.num_fds()
    with idlers(split_url(url)[1], 20, [request(route)]) as crowd:
        assert all(connection.recv(1, socket.MSG_PEEK) for connection in crowd)
        assert process.memory_info().rss - before < 5 * size
        eventually(lambda: process.num_fds() <= descriptors + len(crowd), PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "damage", "most_mib"),
    [
        ("views", lambda: b'{"names":[%b]}' % b",".join([b'{"name":123}'] * 2_000_000), 100),
        ("views", lambda: b'{"forms":[%b]}' % b",".join([b'{"name":123}'] * 1_000_000), 300),
        ("views", lambda: b'{"names":[%b]}' % b",".join([b"0"] * 13_000_000), 100),
        ("views", lambda: b'{"offsets":[%b]}' % b",".join([b'""'] * 6_000_000), 300),
        ("storages", lambda: b'{"nbytes":[%b]}' % b",".join([b"[]"] * 2_000_000), 300),
        ("attributes", lambda: b"{%b}" % b",".join(b'"%d":0' % n for n in range(1_000_000)), 300),
        ("views", lambda: b"[" * 1_000_000, 100),
    ],
)
def test_a_huge_malformed_manifest_is_refused_in_bounded_memory(serve, spawn, field, damage, most_mib):
    tampering = Tampering(serve().url)
    real = json.dumps(json.loads(tampering.manifest) | {field: "DAMAGE"}).encode()
    tampering.manifest = real.replace(b'"DAMAGE"', damage())
    tampering.status["offers"][0]["fingerprint"] = fingerprint_of(tampering.manifest)
    replica = spawn()
    replica.call(roles.build, models.weights, 2, 0)
    before = memory_of(replica.pid)
    with http_server(tampering) as url, pytest.raises(rfork.ForkError, match=r"bad_manifest: .*malformed"):
        replica.call(roles.fork, seeds=url, stall_timeout=PATIENCE)
    print("PEAK", (memory_of(replica.pid, "VmHWM") - before) / MIB)
    assert memory_of(replica.pid, "VmHWM") - before < most_mib * MIB
