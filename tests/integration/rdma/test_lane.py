"""Forks over Mooncake's real RDMA code, with default settings and a token."""

import pytest

from testbed.processes import eventually
from testbed.rdma_lane import stock_client
from testbed.rdma_lane.fabric import INSTALLED
from testbed.swarm import models, roles

pytestmark = pytest.mark.full

TOKEN = {"RFORK_TOKEN": "the token of this cluster"}
MIB = 8
WEIGHTS = models.digest(models.weights(MIB))
SEED, REPLICA, STRANGER = range(3)


def assert_forks(peer, url, path="rdma", mib=MIB):
    report = peer.call(roles.fork, mib, seeds=[url])
    assert (report.path, report.attempts) == (path, [])
    assert peer.call(roles.digest) == models.digest(models.weights(mib))


def exposed(seed):
    """The engine's session, and one tensor's address and length, as if a stranger had learnt them."""
    return seed.call(roles.engine_session), *seed.call(roles.tensors)[0]


@pytest.mark.parametrize("nics", ["mlx5_0,mlx5_1", ""], ids=["RDMA", "TCP"])
def test_a_host_without_the_token_can_neither_read_nor_write(fabric, nics):
    settings = TOKEN | ({} if nics else {"RFORK_TRANSPORT": "mooncake"})
    seed, stranger = fabric.peer(SEED, nics, **settings), fabric.peer(STRANGER, nics)
    url = seed.call(roles.serve, MIB)
    assert_forks(fabric.peer(REPLICA, nics, **settings), url, "rdma" if nics else "tcp")
    attempts = [stranger.start(stock_client.transfer, each, *exposed(seed)) for each in ("read", "write")]
    assert [attempt.result(60) for attempt in attempts] == [None, None]
    assert seed.call(roles.digest) == WEIGHTS
    ports = seed.call(roles.listening_ports)
    reached = [
        port for port in ports if stranger.call(stock_client.can_connect, fabric.hosts[SEED].address, port)
    ]
    assert (len(reached), len(ports)) == (2, 3 if nics else 4)  # HTTP and `stream`, which ask for the token.


def test_with_insecure_a_host_without_the_token_can_read(fabric):
    seed = fabric.peer(SEED, RFORK_INSECURE="true", **TOKEN)
    seed.call(roles.serve, MIB)
    assert fabric.peer(STRANGER).call(stock_client.transfer, "write", *exposed(seed))
    assert seed.call(roles.digest) != WEIGHTS


def test_an_address_is_admitted_only_while_it_reads(fabric):
    seed, replica = fabric.peer(SEED, **TOKEN), fabric.peer(REPLICA, **TOKEN)
    assert replica.call(roles.load, MIB, seeds=[seed.call(roles.serve, MIB)]).path == "rdma"
    for caller, callee in ((replica, seed), (seed, replica)):
        host, port = callee.call(roles.engine_session).split(":")
        eventually(lambda: not caller.call(stock_client.can_connect, host, int(port)))  # noqa: B023


def test_a_stock_client_with_the_token_reads_through_rforks_routes(fabric):
    seed, client = fabric.peer(SEED, **TOKEN), fabric.peer(REPLICA)
    url = seed.call(roles.serve, MIB)
    session, tensors = client.call(stock_client.engine_info, url, seed.call(roles.key), *TOKEN.values())
    name, tensor = next(models.weights(MIB).named_buffers())
    found = client.call(stock_client.transfer, "read", session, tensors[name][0], tensor.nbytes)
    assert found == tensor.numpy().tobytes()


def test_a_replica_seeds_the_next_after_the_first_seed_has_died(fabric):
    seed, relay, last = (fabric.peer(host, **TOKEN) for host in range(3))
    assert relay.call(roles.load, MIB, seeds=[seed.call(roles.serve, MIB)]).path == "rdma"
    seed.kill()
    assert_forks(last, relay.call(roles.url))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_another_seed_finishes_what_a_failed_one_began(fabric, fault):
    first, second, replica = (fabric.peer(host, **TOKEN) for host in range(3))
    urls = [seed.call(roles.serve, 32, max_rate="16MiB") for seed in (first, second)]
    forking = replica.start(roles.fork, 32, seeds=urls, stall_timeout=2)
    replica.call(roles.await_mib, 1)
    getattr(first, fault)()
    assert "rdma" in forking.result(60).path
    assert replica.call(roles.digest) == models.digest(models.weights(32))


def test_reads_that_land_late_change_nothing_and_the_restarted_engine_serves(fabric):
    seed, replica = (fabric.peer(host, **TOKEN) for host in range(2))
    last = fabric.peer(
        2, MC_TRANSFER_TIMEOUT="120", **TOKEN
    )  # On a busy machine, the hold outlasts the usual 30 s.
    url = seed.call(roles.serve, MIB)
    session, address, length = exposed(seed)
    last.call(stock_client.engine_info, url, seed.call(roles.key), *TOKEN.values())
    with fabric.held():
        # It shows that they would land: nothing fences a stock client's.
        witness = last.start(stock_client.transfer, "read", session, address, length)
        report = replica.call(roles.load, MIB, stored=2, seeds=[url], stall_timeout=1)
        seed.call(roles.corrupt)
    late, right = witness.result(60), models.weights(MIB).w0.numpy().tobytes()
    assert sum(ours != theirs for ours, theirs in zip(late, right, strict=True)) == 1
    assert (report.transport, replica.call(roles.digest)) == ("stream", WEIGHTS)
    seed.kill()
    assert_forks(fabric.peer(3, **TOKEN), replica.call(roles.url))


def test_a_seed_that_restarts_on_its_ports_is_not_taken_for_the_old_one(fabric):
    ports = TOKEN | {"RFORK_LISTEN_PORT": "7700", "MC_MIN_RPC_PORT": "15000", "MC_MAX_RPC_PORT": "15000"}
    replica = fabric.peer(REPLICA, **TOKEN)
    fabric.hosts[SEED].run(
        "sh", "-c", "echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets"
    )  # Frees the port at once.
    replica.call(roles.serve, 2, name="keeps the engine running")
    for variant in (1, 2):
        seed = fabric.peer(SEED, **ports)
        report = replica.call(roles.fork, MIB, seeds=[seed.call(roles.serve, MIB, variant)])
        assert (report.path, replica.call(roles.digest)) == (
            "rdma",
            models.digest(models.weights(MIB, variant)),
        )
        seed.kill()


@pytest.mark.parametrize("is_stock", [False, True], ids=["as rfork starts it", "as Mooncake would"])
def test_no_read_crosses_isolated_rails(fabric, is_stock):
    seed, replica = (fabric.peer(host, STANDIN_RAILS="1", **TOKEN) for host in (SEED, REPLICA))
    if is_stock:
        replica.call(stock_client.import_before_rfork)
    replica.call(roles.fork, MIB, seeds=[seed.call(roles.serve, MIB)], stall_timeout=2)
    assert ("crossed rails" in replica.output, replica.call(roles.digest)) == (is_stock, WEIGHTS)


def test_the_weights_are_all_that_is_registered_and_only_until_the_seed_closes(fabric):
    seed = fabric.peer(SEED, **TOKEN)
    assert_forks(fabric.peer(REPLICA, **TOKEN), seed.call(roles.serve, MIB))
    assert seed.call(stock_client.version).startswith(fabric.mooncake)
    assert {(each.address, each.length) for each in fabric.registrations(seed)} == set(
        seed.call(roles.tensors)
    )
    seed.call(roles.close)
    assert fabric.registrations(seed) == []


def test_small_tensors_reach_a_stock_client_as_copies_and_their_neighbours_stay_out_of_reach(fabric):
    seed, replica, client = (fabric.peer(host, **TOKEN) for host in range(3))
    for peer, variant in ((seed, 1), (replica, 0)):
        peer.call(roles.build, models.mixed, variant)
    url, expected = seed.call(roles.serve), models.mixed(1)
    assert replica.call(roles.load, seeds=[url]).path == "rdma"
    for peer in (seed, replica):
        assert peer.call(roles.digest) == models.digest(expected)
        assert {(each.address, each.length) for each in fabric.registrations(peer)} == set(
            peer.call(roles.tensors)[-2:]
        )
    session, tensors = client.call(stock_client.engine_info, url, seed.call(roles.key), *TOKEN.values())
    for name in ("scale", "small1999", "ragged"):
        tensor = expected.get_buffer(name)
        found = client.call(stock_client.transfer, "read", session, tensors[name][0], tensor.nbytes)
        assert found == tensor.numpy().tobytes()
    address, length = seed.call(roles.tensors)[1000]
    assert client.call(stock_client.transfer, "read", session, address, length) is None
    seed.call(roles.close)
    assert fabric.registrations(seed) == []


def test_readers_that_have_left_keep_nothing_registered(fabric):
    seed = fabric.peer(SEED, **TOKEN)
    url = seed.call(roles.serve, MIB)
    before = fabric.registrations(seed)
    for host in (1, 2):
        assert_forks(replica := fabric.peer(host, **TOKEN), url)
        replica.kill()
    assert fabric.registrations(seed) == before


def test_a_mooncake_that_cannot_use_efa_says_so_and_the_fork_goes_on(fabric):
    seed, replica = (fabric.peer(host, "rdmap0s0", **TOKEN) for host in (SEED, REPLICA))
    report = replica.call(roles.fork, MIB, seeds=[seed.call(roles.serve, MIB)])
    assert (report.transport != "mooncake", report.attempts, replica.call(roles.digest)) == (
        True,
        [],
        WEIGHTS,
    )
    assert "cannot use EFA devices" in seed.output


@pytest.mark.parametrize("fabric", [INSTALLED], indirect=True)
def test_nixl_does_not_start_where_it_would_listen_on_tcp(fabric):
    with pytest.raises(Exception, match="NIXL would listen on TCP, as there is no RDMA device"):
        fabric.peer(SEED, "", **TOKEN).call(roles.serve, MIB, transport="nixl")
