"""The planner's own routes, on both stores."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rfork.net.addresses import split_url
from rfork.protocol import planner as wire
from rfork.protocol.identity import Identity
from testbed.planner.samples import metrics_of, new_identity, new_url, status_of


def announce(http, identity, **fields):
    status = status_of(identity, **fields)
    http.post(
        wire.HEARTBEAT_ROUTE, content=wire.Heartbeat.of(status, 60).model_dump_json()
    ).raise_for_status()
    return status.url


def look_up(http, identity):
    lookup = {"key": wire.keys_of(identity)[0], "marks": wire.marks_of(identity)}
    return wire.Found(**http.post(wire.LOOKUP_ROUTE, json=lookup).json())


def test_complete_seeds_come_least_loaded_first(http):
    identity = new_identity()
    queueing = announce(http, identity, readers=2, queued=5)
    idle = announce(http, identity)
    busy = announce(http, identity, readers=3)
    assert look_up(http, identity) == wire.Found(complete=[idle, busy, queueing], partial=[], nearest=[])


def test_idle_partial_seeds_never_crowd_out_the_complete_one(http):
    identity = new_identity()
    partial = {announce(http, identity, complete=False) for _ in range(20)}
    complete = announce(http, identity, readers=4, queued=100)
    found = look_up(http, identity)
    assert found.complete == [complete]
    assert set(found.partial) < partial
    assert len(found.partial) == 4


@pytest.mark.parametrize("seeds", [4, 24])
def test_a_burst_of_look_ups_spreads_out(http, seeds):
    identity = new_identity()
    urls = {announce(http, identity) for _ in range(seeds)}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: look_up(http, identity).complete, range(48)))
    assert {url for answer in answers for url in answer} == urls
    assert max(Counter(answer[0] for answer in answers).values()) <= 48 / seeds + 2


def test_with_no_match_the_nearest_seed_comes_first(http):
    traits = {f"trait {number}": "same" for number in range(10)}
    wanted = new_identity(**traits, dtype="bf16", rank="1")
    for number in range(20):
        announce(http, new_identity(**traits, dtype="fp16", rank=str(number)))
    nearest = announce(http, Identity(content=wanted.content, traits=wanted.traits | {"dtype": "fp16"}))
    found = look_up(http, wanted)
    assert (found.complete, found.nearest[0], len(found.nearest)) == ([], nearest, 3)


def test_the_listing_is_paged(http):
    urls = {announce(http, new_identity()) for _ in range(12)}
    listed, after = [], ""
    while after is not None:
        page = wire.Page(**http.get(wire.SEEDS_ROUTE, params={"after": after, "limit": 5}).json())
        assert len(page.seeds) <= 5
        listed, after = listed + page.seeds, page.after
    assert sorted(url for url in listed if url in urls) == sorted(urls)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (wire.LOOKUP_ROUTE, b"", "Invalid JSON"),
        (wire.LOOKUP_ROUTE, b"\xff\xfe", "Invalid JSON"),
        (wire.LOOKUP_ROUTE, b"[" * 100_000, "Invalid JSON"),
        (wire.LOOKUP_ROUTE, b"{}", "key: Field required"),
        (wire.LOOKUP_ROUTE, b'{"key": "%s"}' % (b"z" * 100_000), "key: String should match"),
        (wire.WITHDRAW_ROUTE, b'{"url": "ftp://a:1"}', "url: the scheme must be"),
        (wire.HEARTBEAT_ROUTE, b'{"url": "a:1", "offers": [], "lifetime": NaN}', "lifetime"),
        (wire.HEARTBEAT_ROUTE, b'{"url": "a:1", "offers": [%s{}]}' % (b"{}," * 500_000), "offers"),
        (wire.ELECT_ROUTE, b'{"keys": [], "lifetime": 1}', "keys"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_malformed_request_is_told_the_cause(http, route, body, cause):
    response = http.post(route, content=body)
    assert response.status_code == 400
    assert cause in response.json()["detail"]
    assert len(response.content) < 500


def test_a_bad_page_size_is_named(http):
    response = http.get(wire.SEEDS_ROUTE, params={"limit": 10**6})
    assert (response.status_code, response.json()["detail"][:6]) == (400, "limit:")


def test_an_oversized_body_is_refused_before_it_is_sent(planner):
    with socket.create_connection(split_url(planner.url), timeout=3) as connection:
        head = f"POST {wire.HEARTBEAT_ROUTE} HTTP/1.1\r\nHost: x\r\nContent-Length: {1 << 40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unstated_length_is_refused(http):
    response = http.post(wire.HEARTBEAT_ROUTE, content=(b" " * (1 << 20) for _ in range(3)))
    assert response.status_code == 413
    assert str(wire.MAX_REQUEST_BYTES) in response.text


def test_the_largest_status_fits_into_a_heartbeat(http):
    traits = {str(number): "x" for number in range(128)}
    identity = Identity(content="c", weights_version=new_url(), traits=traits)
    status = status_of(identity)
    heartbeat = wire.Heartbeat.of(status, 60)
    largest = heartbeat.model_copy(update={"offers": heartbeat.offers * 1024})
    http.post(wire.HEARTBEAT_ROUTE, content=largest.model_dump_json()).raise_for_status()
    assert look_up(http, identity).complete == [status.url]
    http.post(wire.WITHDRAW_ROUTE, json={"url": status.url})
    assert look_up(http, identity).complete == []


def test_metrics_follow_what_happens(http):
    before = metrics_of(http)
    identity = new_identity()
    look_up(http, identity)
    announce(http, identity, readers=3, queued=2, retained_bytes=1000)
    announce(http, identity, complete=False)
    look_up(http, identity)
    for _ in range(2):
        http.post(wire.ELECT_ROUTE, json={"keys": [identity.key], "candidate": new_url(), "lifetime": 5})
    http.get("/made-up-path")
    after = metrics_of(http)
    expected = {
        ("seeds",): 2,
        ("offers", "complete"): 1,
        ("offers", "partial"): 1,
        ("readers",): 3,
        ("queued_readers",): 2,
        ("retained_bytes",): 1000,
        ("lookups_total", "none"): 1,
        ("lookups_total", "complete"): 1,
        ("elections_total", "won"): 1,
        ("elections_total", "waiting"): 1,
        ("store_errors_total",): 0,
        ("request_seconds_count", wire.LOOKUP_ROUTE, "200"): 2,
        ("request_seconds_count", "other", "404"): 1,
    }
    samples = {key: (f"rfork_planner_{key[0]}", *key[1:]) for key in expected}
    assert {key: after[sample] - before.get(sample, 0) for key, sample in samples.items()} == expected
    assert all(name.startswith("rfork_planner_") for name, *_ in after)
