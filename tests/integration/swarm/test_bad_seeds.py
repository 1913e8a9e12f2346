"""Seeds that are absent, silent, of another model, or talk nonsense."""

import time

import pytest

import rfork
from testbed.processes import free_port
from testbed.swarm import models
from testbed.swarm.checks import refusal
from testbed.swarm.impostor import Tampering, flood, http_server, silent_listener, trickle

WEIGHTS = models.digest(models.weights())


@pytest.fixture
def liar(serve):
    tampering = Tampering(serve().url)
    with http_server(tampering) as tampering.url:
        yield tampering


def timed_refusal(**settings):
    started = time.monotonic()
    return refusal(**settings), time.monotonic() - started


def test_a_dead_seed_leads_to_storage_with_the_reason_in_the_log(caplog):
    url, module = f"http://127.0.0.1:{free_port()}", models.weights(variant=0)
    with rfork.load(module, "m", lambda m: models.fill(m, 1), seeds=url) as seed:
        assert (seed.report.source, seed.report.reason) == ("storage", "unreachable")
    assert models.digest(module) == WEIGHTS
    assert "reason=unreachable" in caplog.text and url in caplog.text


def test_a_listener_that_never_answers_costs_one_stall_timeout_however_many_there_are():
    with silent_listener() as first, silent_listener() as second, silent_listener() as third:
        error, seconds = timed_refusal(seeds=[first, second, third], stall_timeout=0.5)
    assert error.reason == "stalled"
    assert seconds < 0.5 + 5


def test_a_listener_that_never_answers_does_not_delay_the_next_seed(serve):
    with silent_listener() as silent:
        module, seed = models.weights(variant=0), serve()
        report = rfork.fork(module, "m", seeds=[silent, seed.url], stall_timeout=60)
    assert report.seconds < 30
    assert models.digest(module) == WEIGHTS


def test_a_seed_of_another_model_is_refused_naming_the_field(serve):
    error = refusal(seeds=serve(name="other").url)
    assert (error.reason, error.differences) == ("no_seed", {"name": ("m", "other")})


def test_a_seed_of_another_weights_version_is_refused_naming_the_field(serve):
    error = refusal(seeds=serve(weights_version="1").url, weights_version="2")
    assert error.differences == {"weights_version": ("2", "1")}


def test_the_test_proxy_forwards_a_fork_when_it_changes_nothing(liar):
    module = models.weights(variant=0)
    rfork.fork(module, "m", seeds=liar.url)
    assert models.digest(module) == WEIGHTS


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (200, b"", "bad_response"),
        (200, b"<html>\x1b[2J\xff", "bad_response"),
        (200, b"[" * 100_000, "bad_response"),
        (200, b'{"version": 2, "url": "http://127.0.0.1:1"}', "bad_response"),
        (200, b'{"url": "http://127.0.0.1:1", "offers": [{}]}', "bad_response"),
        (200, flood, "bad_response"),
        (200, trickle, "stalled"),
        (302, b"", "bad_response"),
        (500, b"\x1b[2J\n" * 1000, "bad_response"),
        (404, b"", "unverified_seed"),
    ],
    ids=lambda value: repr(value)[:20] if isinstance(value, bytes) else None,
)
def test_a_bad_status_is_refused_in_one_clean_line(status, body, reason):
    with http_server(lambda *_: (status, body() if callable(body) else body)) as url:
        error = refusal(seeds=url, stall_timeout=0.5 if reason == "stalled" else 30)
    assert error.reason == reason
    assert str(error).isprintable() and len(str(error)) < 1500


@pytest.mark.parametrize("body", [b"", b"{}", b"null", b"[" * 100_000], ids=len)
def test_a_malformed_manifest_is_refused(liar, body):
    liar.vouch_for(body)
    assert refusal(seeds=liar.url).reason == "bad_manifest"


@pytest.mark.parametrize("body", [lambda: bytes((64 << 20) + 1), flood], ids=["announced", "endless"])
def test_an_oversized_manifest_is_refused_stating_the_limit(liar, body):
    liar.manifest = body()
    error = refusal(seeds=liar.url)
    assert error.reason == "bad_manifest"
    assert "64 MiB" in error.detail


def test_a_trickling_manifest_is_a_stall(liar):
    liar.manifest = trickle()
    assert refusal(seeds=liar.url, stall_timeout=0.5).reason == "stalled"


def placed(**fields):
    return lambda event: event | {"placement": event["placement"] | fields} if "placement" in event else event


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        pytest.param(lambda _: b"not json", "bad_response", id="not json"),
        pytest.param(lambda _: flood(), "bad_response", id="endless line"),
        pytest.param(lambda event: event | {"have": [2]}, "bad_response", id="unknown chunk"),
        pytest.param(lambda event: event | {"have": [-1]}, "bad_response", id="negative chunk"),
        pytest.param(lambda event: event | {"peers": ["file:///x"]}, "bad_response", id="bad peer"),
        pytest.param(lambda event: event | {"rate": 1e-300}, "bad_response", id="absurd rate"),
        pytest.param(lambda event: event | {"withdrawn": True}, "withdrawn", id="withdrawn"),
        pytest.param(placed(addresses=[1]), "bad_response", id="too few addresses"),
        pytest.param(placed(addresses=[8, 1 << 61]), "transfer_failed", id="wild addresses"),
        pytest.param(placed(devices=[3, 3]), "transfer_failed", id="absent devices"),
        pytest.param(placed(agents={}), "bad_response", id="no agent"),
        pytest.param(placed(agents={"stream": "{}"}), "bad_response", id="malformed agent"),
    ],
)
def test_a_bad_event_ends_the_read(liar, lie, reason):
    liar.event = lie
    assert refusal(seeds=liar.url, wait_timeout=20).reason == reason


@pytest.mark.parametrize("lie", [lambda _: trickle(), lambda _: {}], ids=["bytes", "heartbeats"])
def test_a_seed_that_talks_but_never_admits_is_left_after_wait_timeout(liar, lie):
    liar.event = lie
    assert refusal(seeds=liar.url, wait_timeout=0.3).reason == "wait_timeout"


@pytest.mark.timeout(60)
def test_a_seed_that_trickles_its_weights_is_left_after_wait_timeout(serve):
    """A byte now and then is progress to the socket, and would go on for half an hour."""
    assert refusal(seeds=serve(max_rate=1024).url, wait_timeout=0.5, stall_timeout=1).reason == "wait_timeout"
