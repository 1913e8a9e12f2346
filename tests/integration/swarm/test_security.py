"""Who can reach a seed: addresses, the token and TLS."""

import ipaddress
import logging
import socket

import httpx
import psutil
import pytest
import trustme

import rfork
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol import messages as wire
from rfork.transfer.types import AgentConfig, TransferError
from testbed.processes import free_port
from testbed.swarm import models, roles
from testbed.swarm.checks import refusal
from testbed.swarm.impostor import http_server

TOKEN = "s3cret-t0ken"
WEIGHTS = models.digest(models.weights())


def forks(**settings):
    module = models.weights(variant=0)
    rfork.fork(module, "m", **settings)
    return models.digest(module) == WEIGHTS


def ask(url, route, method="GET", token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(method, url + route, headers=headers, trust_env=False, verify=False)


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(TOKEN + "\n")
    return tmp_path / "token"


def test_by_default_nothing_listens_beyond_loopback(spawn):
    replica = spawn()
    replica.call(roles.load, 2)
    listeners = [c.laddr.ip for c in psutil.Process(replica.pid).net_connections() if c.status == "LISTEN"]
    assert len(listeners) == 2
    assert all(ipaddress.ip_address(address).is_loopback for address in listeners)


@pytest.mark.parametrize("given", [{"host": "0.0.0.0"}, {"host": "::"}, {"host": "::1", "bind_host": "::"}])
def test_listening_beyond_loopback_needs_a_token_or_insecure(token_file, given):
    with pytest.raises(rfork.SettingsError, match="without a token"):
        rfork.serve(models.weights(), "m", **given)
    with pytest.raises(rfork.SettingsError, match="without a token"):
        rfork.load(models.weights(), "m", pytest.fail, **given)
    for permission in ({"insecure": True}, {"token_file": token_file}):
        assert rfork.Settings.resolve(given | permission).checked_bind_host() in ("0.0.0.0", "::")


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "x"])
def test_a_wrong_token_gets_nothing(serve, monkeypatch, token_file, token):
    port = free_port()
    seed = serve(token_file=token_file, listen_port=port)
    routes = [route for name, route in vars(wire).items() if name.endswith("_ROUTE")]
    for route in [*routes, "/metrics", "/health_check_with_key", "/absent"]:
        for method in ("GET", "POST"):
            assert ask(seed.url, f"{route}?seed_key={seed.key}", method, token).status_code == 401, route
    with pytest.raises(TransferError, match="token was refused"):
        roles.describe_stream(f"127.0.0.1:{port + 1}", Security(token))
    monkeypatch.setenv("RFORK_TOKEN", token or "")
    assert refusal(seeds=seed.url).reason == "unauthorized"

    monkeypatch.setenv("RFORK_TOKEN", TOKEN)
    assert forks(seeds=seed.url)


def test_probes_need_no_token_and_draining_needs_more_than_the_token(serve, token_file):
    url = serve(token_file=token_file).url
    assert ask(url, f"{wire.DRAIN_ROUTE}?timeout=0", "POST", TOKEN).status_code == 403
    assert [ask(url, route).status_code for route in ("/healthz", "/readyz")] == [200, 200]


def test_the_token_shows_in_no_log_report_metric_or_repr(serve, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("RFORK_TOKEN", TOKEN)
    seeds = [serve().url, f"127.0.0.1:{free_port()}"]
    with rfork.load(models.weights(variant=0), "m", pytest.fail, seeds=seeds, report_dir=tmp_path) as seed:
        routes = ("/metrics", wire.STATUS_ROUTE, wire.REPORTS_ROUTE)
        shown = [ask(seed.url, route, token=TOKEN).raise_for_status().text for route in routes]
    settings = rfork.Settings.resolve()
    shown += [caplog.text, next(tmp_path.glob("*.json")).read_text(), settings.model_dump_json()]
    shown += map(repr, (settings, vars(settings), vars(seed), AgentConfig("a", security=settings.security)))
    assert not [text for text in shown if TOKEN in text]


def test_a_proxy_in_the_environment_diverts_nothing(serve, monkeypatch):
    diverted = []
    with http_server(lambda *request: diverted.append(request) or (502, b"")) as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "")
        assert forks(seeds=serve().url)
    assert not diverted


def test_ipv6_end_to_end(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    address = serve(host="::1").url.removeprefix("http://")
    with rfork.load(models.weights(variant=0), "m", pytest.fail, seeds=address) as second:
        assert second.url.startswith("http://[::1]:")
        assert forks(seeds=second.url)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("seeds.test").private_key_and_cert_chain_pem.write_to_path(folder / "cert")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    return {"tls_cert": folder / "cert", "tls_ca": folder / "ca"}


def test_tls_end_to_end_on_http_and_stream(serve, tls):
    port = free_port()
    assert serve(listen_port=port, **tls).url.startswith("https://")
    with rfork.load(models.weights(variant=0), "m", pytest.fail, seeds=f"127.0.0.1:{port}", **tls) as second:
        assert forks(seeds=second.url, tls_ca=tls["tls_ca"])
    roles.describe_stream(f"https://127.0.0.1:{port + 1}", Security(tls_ca=tls["tls_ca"]))
    with pytest.raises(TransferError):
        roles.describe_stream(f"127.0.0.1:{port + 1}", Security())


def test_a_certificate_of_another_authority_is_refused_on_http_and_stream(serve, tls):
    port, other = free_port(), tls["tls_ca"].with_name("other-ca")
    error = refusal(seeds=serve(listen_port=port, **tls).url, tls_ca=other)
    assert error.reason == "bad_response" and "tls_ca" in error.detail
    with pytest.raises(TransferError, match="certificate"):
        roles.describe_stream(f"https://127.0.0.1:{port + 1}", Security(tls_ca=other))


def test_a_request_adds_no_public_authority_to_a_private_one(serve, tls):
    security = Security(tls_ca=tls["tls_ca"])
    Client(security, 20).request("GET", serve(**tls).url, wire.STATUS_ROUTE).checked()
    assert security.client_tls.cert_store_stats()["x509"] == 1


def test_tls_on_one_side_only_is_named_as_the_likely_cause(serve, tls):
    plain, encrypted = serve().url, serve(**tls).url
    assert "TLS" in refusal(seeds=encrypted.replace("https", "http")).detail
    assert "TLS" in refusal(seeds=plain.replace("http", "https"), tls_ca=tls["tls_ca"]).detail
