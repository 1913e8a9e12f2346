"""`rfork-planner` as an operator runs it."""

import signal
import socket
import subprocess
import sys

import pytest
import trustme

from rfork.errors import ForkError, Reason
from rfork.protocol import planner as wire
from testbed.planner.processes import PLANNER_COMMAND, running_planner, running_redis
from testbed.planner.samples import http_to, new_identity, status_of
from testbed.processes import clean_environment, eventually


def refusal(*flags, command=PLANNER_COMMAND):
    """The one line that it exits with. Its port is taken, so it cannot listen even if a check is broken."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*command, "--port", str(taken.getsockname()[1]), *flags]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ([], "Address already in use. Choose another --host or --port"),
        (["--port", "99999"], "--port: expected a number"),
        (["--token-file", "/no/such/file"], "cannot read `token_file`"),
        (["--host", "0.0.0.0"], "without a token"),
        (["--store", "postgres://:hunter2@127.0.0.1"], "`--store` must be"),
        (["--store", "redis://:hunter2/x@127.0.0.1"], "percent-encoded"),
        (["--stoer", "redis://:hunter2@127.0.0.1"], "unrecognized arguments: --stoer"),
    ],
)
def test_a_bad_flag_or_busy_port_gets_one_line(flags, told):
    line = refusal(*flags)
    assert told in line
    assert "hunter2" not in line


def test_the_planner_needs_no_torch_and_says_when_it_needs_redis():
    without = (
        "import sys; sys.modules.update(torch=None, redis=None); from seed_server.planner.main import main"
    )
    command = [sys.executable, "-c", f"{without}; main()"]
    assert "pip install 'rfork[redis]'" in refusal("--store", "redis://127.0.0.1:1", command=command)


def test_the_planner_ignores_what_kubernetes_injects_and_stops_cleanly():
    injected = dict.fromkeys(["RFORK_PORT", "RFORK_PLANNER_PORT"], "tcp://127.0.0.1:1")
    with running_planner(env=injected) as planner, http_to(planner.url) as http:
        assert planner.url.startswith("http://127.0.0.1:")
        assert http.get("/healthz").status_code == 200
        planner.signal(signal.SIGTERM)
        assert planner.wait_exit(10) == 0
        assert planner.output.splitlines()[1].endswith("stopped by SIGTERM")


@pytest.mark.slow
def test_token_and_tls_guard_the_planner_and_tls_its_store(tmp_path, connect):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    ca, cert, key, token, wrong = (tmp_path / name for name in ("ca", "cert", "key", "token", "wrong"))
    authority.cert_pem.write_to_path(ca)
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    token.write_text("open sesame\r\n")
    wrong.write_text("open barley")
    flags = ["--token-file", token, "--tls-cert", cert, "--tls-key", key]
    with (
        running_redis(tls=(cert, key)) as redis,
        running_planner(*flags, "--store", f"{redis.url}/2?ssl_ca_certs={ca}") as planner,
        http_to(planner.url) as http,
    ):
        assert planner.url.startswith("https://")
        assert http.get("/healthz").status_code == 200
        for route in ("/metrics", "/get_seed", wire.SEEDS_ROUTE):
            assert http.get(route).status_code == 401

        identity = new_identity()
        status = status_of(identity)
        client = connect(planner, token_file=token, tls_ca=ca)
        client.announce(status)
        eventually(lambda: client.find(identity) == [status.url])

        stranger = connect(planner, token_file=wrong, tls_ca=ca)
        for _ in range(2):
            with pytest.raises(ForkError) as failure:
                stranger.find(identity)
            assert failure.value.reason is Reason.UNAUTHORIZED
        assert "sesame" not in planner.output
