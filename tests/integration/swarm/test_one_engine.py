"""A replica's one engine: what it registers, what restarts it, and which path the report names."""

import pytest

from rfork.swarm.exposure import LEAST_BYTES
from rfork.transfer.backends import ENGINES
from rfork.transfer.base import TransferAgent
from rfork.transfer.types import TransferError
from testbed.peer import TRANSPORTS
from testbed.processes import PATIENCE, eventually
from testbed.swarm import models, roles
from testbed.swarm.checks import holds, needs_mooncake, offer_at
from testbed.transfer import recording

pytestmark = pytest.mark.slow


@pytest.fixture(params=[engine for engine in ENGINES if engine in TRANSPORTS])
def engine(request):
    return request.param


@pytest.fixture
def on_rdma(spawn, engine, tmp_path):
    """`on_rdma()`: a peer whose `auto` picks the engine, and which records what it asks of it."""

    def start():
        peer = spawn()
        peer.call(recording.pretend_rdma_between_hosts, engine, tmp_path)
        peer.call(recording.record, engine)
        return peer

    return start


def test_a_replica_of_323_regions_starts_one_engine_and_registers_each_byte_once(spawn, engine):
    seed, replica, last = (spawn(RFORK_TRANSPORT=engine) for _ in range(3))
    for peer, variant in ((seed, 1), (replica, 0), (last, 0)):
        peer.call(roles.build, models.crumbs, 323, variant, LEAST_BYTES)
    replica.call(recording.record, engine)
    report = replica.call(roles.load, seeds=seed.call(roles.serve))
    seed.kill()
    assert last.call(roles.fork, seeds=replica.call(roles.url)).transport == engine
    recorded = replica.call(recording.so_far)
    assert (recorded.starts, recorded.nbytes) == (1, report.bytes)
    assert last.call(roles.digest) == models.digest(models.crumbs(323, 1, LEAST_BYTES))


def test_an_engine_is_given_the_large_tensors_alone_and_stream_moves_the_rest(spawn, engine):
    seed, replica = (spawn(RFORK_TRANSPORT=engine) for _ in range(2))
    for peer, variant in ((seed, 1), (replica, 0)):
        peer.call(roles.build, models.mixed, variant)
        peer.call(recording.record, engine)
    report = replica.call(roles.load, seeds=seed.call(roles.serve))
    assert replica.call(roles.digest) == models.digest(models.mixed(1))
    moved = {transport: sum(paths.values()) for transport, paths in report.paths.items()}
    assert moved == {engine: 3 * models.MIB, "stream": 4 + 2000 * 256 + 16}
    for peer in (seed, replica):
        assert sorted(peer.call(recording.so_far).regions) == sorted(peer.call(roles.tensors)[-2:])


def test_a_model_of_small_tensors_alone_goes_over_stream(spawn, engine):
    seed, replica = (spawn(RFORK_TRANSPORT=engine) for _ in range(2))
    for peer, variant in ((seed, 1), (replica, 0)):
        peer.call(roles.build, models.crumbs, 5, variant)
    assert replica.call(roles.load, seeds=seed.call(roles.serve)).transport == "stream"
    assert replica.call(roles.digest) == models.digest(models.crumbs(5, 1))


def fail_one_read():
    """As when a seed dies with a read in flight, a moment that cannot be hit from outside."""
    submit = TransferAgent.submit_transfer_requests

    def failing(agent, request):
        TransferAgent.submit_transfer_requests = submit
        status = submit(agent, request)
        status.wait()
        status.error, status.wait = TransferError("the seed died"), lambda: None
        return status

    TransferAgent.submit_transfer_requests = failing


def test_a_failed_read_restarts_one_engine_and_its_readers_go_on_with_theirs(on_rdma, engine):
    seed, replica, reader = (on_rdma() for _ in range(3))
    url = seed.call(roles.serve, 24, host="127.0.0.2", max_rate="6MiB", max_readers=1)
    loading = replica.start(roles.load, 24, stored=2, seeds=url, host="127.0.0.3")
    replica.call(roles.await_mib, 1)
    forking = reader.start(roles.fork, 24, seeds=url)
    reader.call(roles.await_mib, 2)
    replica.call(fail_one_read)
    assert loading.result(PATIENCE).paths.keys() == {engine, "stream"}
    assert forking.result(PATIENCE).paths.keys() == {engine}
    assert replica.call(recording.so_far).starts == 2
    assert offer_at(replica.call(roles.url)).transports == [engine, "stream"]
    assert holds(replica, 24) and holds(reader, 24)


def test_a_dead_seed_does_not_disable_the_transfer_engine(on_rdma, engine):
    dying, later, replica = (on_rdma() for _ in range(3))
    urls = [
        dying.call(roles.serve, 16, host="127.0.0.2", max_rate="1MiB"),
        later.call(roles.serve, 16, host="127.0.0.3", max_rate="8MiB"),
    ]
    later.freeze()
    forking = replica.start(roles.fork, 16, seeds=urls, stall_timeout=PATIENCE)
    replica.call(roles.await_mib, 1)
    replica.call(fail_one_read)
    eventually(lambda: "over stream" in replica.output, PATIENCE)
    later.resume()
    eventually(lambda: offer_at(urls[1]).readers or forking.done(), PATIENCE)
    dying.kill()
    report = forking.result(PATIENCE)
    assert sum(report.paths[engine].values()) >= report.seeds[urls[1]]
    assert sum(sum(paths.values()) for paths in report.paths.values()) == report.bytes
    assert holds(replica, 16)


def reach_no_engine():
    load = TransferAgent.load_remote_agent

    def refuse(agent, *arguments):
        if agent.backend != "stream":
            print("an engine was tried", flush=True)
            raise TransferError("no route")
        load(agent, *arguments)

    TransferAgent.load_remote_agent = refuse


@pytest.mark.parametrize("engine", ENGINES[:1])
@needs_mooncake
def test_an_engine_that_reads_none_of_the_seeds_that_stream_reads_is_given_up(on_rdma):
    *seeds, replica = (on_rdma() for _ in range(4))
    urls = [
        seed.call(roles.serve, 16, host=f"127.0.0.{2 + n}", max_rate="2MiB") for n, seed in enumerate(seeds)
    ]
    replica.call(reach_no_engine)
    seeds[2].freeze()
    forking = replica.start(roles.fork, 16, seeds=urls, stall_timeout=PATIENCE)
    replica.call(roles.await_mib, 6)
    tries = replica.output.count("an engine was tried")
    seeds[2].resume()
    report = forking.result(PATIENCE)
    assert (report.transport, report.path, len(report.seeds)) == ("stream", "tcp", 3)
    assert (replica.output.count("an engine was tried"), replica.call(recording.so_far).starts) == (tries, 1)


@needs_mooncake
def test_auto_does_not_serve_over_an_engine_that_settles_for_tcp(spawn, tmp_path):
    seed = spawn()
    seed.call(recording.pretend_rdma_between_hosts, "mooncake", tmp_path, engine_too=False)
    assert offer_at(seed.call(roles.serve, 2)).transports == ["stream"]
    assert "would use TCP: install ibverbs-providers" in seed.output


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_report_names_the_path(spawn, transport, host, request):
    url = spawn().call(roles.serve, 2, host=host)
    report = (replica := spawn()).call(roles.load, 2, stored=2, seeds=url, host=host)
    path = "shared_memory" if request.node.callspec.params["transport"] == "nixl" else "tcp"
    assert (report.path, report.paths) == (path, {transport: {path: report.bytes}})
    assert f" path={path} " in replica.output and holds(replica, 2)
