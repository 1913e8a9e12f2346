"""With no token, another Unix user can neither read from a process nor be believed by one."""

import os
import socket
import subprocess
from contextlib import closing

import pytest

import rfork
from rfork.net import local_users
from rfork.net.addresses import Endpoint
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol import messages as wire
from testbed.peer import Peer
from testbed.planner.processes import running_planner
from testbed.swarm import models, roles

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

OTHER = 12345


def curl(url, user=None):
    """The HTTP status."""
    command = ["curl", "-sS", "--noproxy", "*", "-m", "5", "-o", os.devnull, "-w", "%{http_code}", url]
    return int(subprocess.run(command, user=user, capture_output=True, check=True, timeout=30).stdout)


@pytest.fixture
def stranger():
    """It may read any file, since Python may lie in root's home."""
    may_read = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    peer = Peer(prefix=["setpriv", f"--reuid={OTHER}", *may_read])
    yield peer
    peer.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_only_the_same_user_is_answered(serve, host):
    url = serve(host=host).url
    for route in (wire.STATUS_ROUTE, wire.REPORTS_ROUTE, "/metrics"):
        assert (curl(url + route), curl(url + route, OTHER)) == (200, 401)
    assert curl(f"{url}{wire.WATCH_ROUTE}?relay=http://127.0.0.1:1", OTHER) == 401
    assert curl(f"{url}/healthz", OTHER) == 200


def test_a_planner_answers_only_its_own_user():
    with running_planner() as planner:
        assert (curl(f"{planner.url}/metrics"), curl(f"{planner.url}/metrics", OTHER)) == (200, 401)


def test_another_user_cannot_copy_a_model_even_without_the_check_on_its_side(spawn, stranger):
    seed = spawn()
    url = seed.call(roles.serve, 2)
    with pytest.raises(rfork.ForkError, match="unauthorized"):
        stranger.call(roles.fork, 2, seeds=[url], insecure=True)
    with pytest.raises(rfork.ForkError, match="unauthorized"):
        stranger.call(roles.describe_stream, seed.call(roles.stream_address), Security(insecure=True))


def test_another_users_seed_is_not_believed(stranger):
    url, module = stranger.call(roles.serve, 2, insecure=True), models.weights(2, 0)
    with pytest.raises(rfork.ForkError, match=rf"another user \(uid {OTHER}\)"):
        Client(Security(), 5).request("GET", url, wire.STATUS_ROUTE)
    with pytest.raises(rfork.ForkError, match="another user"):
        roles.describe_stream(stranger.call(roles.stream_address), Security())
    with pytest.raises(rfork.ForkError, match="another user"):
        rfork.fork(module, "m", seeds=[url])
    assert rfork.fork(module, "m", seeds=[url], insecure=True).source == "peer"


def test_a_token_lets_users_share(serve, stranger, tmp_path):
    (token := tmp_path / "token").write_text("a token that both users have")
    stranger.call(roles.fork, 4, seeds=[serve(models.weights(4), token_file=token).url], token_file=token)
    assert stranger.call(roles.digest) == models.digest(models.weights(4))


def test_mooncake_on_loopback_is_closed_while_nobody_reads(spawn):
    seed = spawn(RFORK_TRANSPORT="mooncake")
    seed.call(roles.serve, 2)
    host, port = seed.call(roles.engine_session).split(":")
    with pytest.raises(TimeoutError):
        socket.create_connection((host, int(port)), 0.5)


@pytest.mark.parametrize("table", ["netlink", "proc"])
@pytest.mark.parametrize(("bound", "called"), [("127.0.0.1",) * 2, ("::", "127.0.0.1"), ("::", "::1")])
def test_netlink_and_proc_name_the_same_user_for_a_connection(table, bound, called, monkeypatch):
    monkeypatch.setattr(local_users, "_read_proc" if table == "netlink" else "_ask_netlink", lambda *_: None)
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET

    def as_user(user, action):
        os.seteuid(user)
        try:
            return action()
        finally:
            os.seteuid(0)

    for user in (0, OTHER):
        listen = lambda: socket.create_server((bound, 0), family=family, dualstack_ipv6=bound == "::")  # noqa: E731
        with as_user(user, listen) as listener:
            address = called, listener.getsockname()[1]
            with as_user(user, lambda: socket.create_connection(address)) as client:  # noqa: B023
                believed = [is_believed(client)]
                accepted, peer = as_user(user, listener.accept)
                with closing(accepted):
                    ends = Endpoint.of(accepted.getsockname()), Endpoint.of(peer)
                    believed += [is_believed(client), local_users.is_own_client(*ends)]
                    client.close()
                    assert not local_users.is_own_client(*ends)  # The kernel may then say root.
        assert believed == [user == 0] * 3


def is_believed(connection):
    try:
        local_users.check_own_server(connection)
    except local_users.OtherUser:
        return False
    return True
