"""rfork-planner as an RFork client sees it, on both stores."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rfork.net.addresses import listen, split_url
from rfork.net.security import Security
from rfork.net.server import HttpServer
from seed_server.planner.app import create_app
from seed_server.planner.memory_store import MemoryStore
from seed_server.planner.store import Capacity
from testbed.planner.samples import http_to, new_identity, status_of
from testbed.processes import eventually


def add(http, **headers):
    usual = {"SEED_IP": "127.0.0.1", "SEED_PORT": "900", "SEED_RANK": "3", "SEED_REFCNT": "0"}
    seed = usual | {"SEED_KEY": f"/models/{uuid.uuid4()}$tp 2$3"} | headers
    assert http.post("/add_seed", headers=seed).status_code == 200
    return seed


def lease(http, key):
    response = http.get("/get_seed", headers={"SEED_KEY": key})
    if response.status_code == 404:
        return None
    return {name: response.headers[name] for name in ("SEED_IP", "SEED_PORT", "SEED_RANK", "USER_ID")}


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
def test_a_seed_is_lent_renewed_and_returned(http, ip):
    key = add(http, SEED_IP=ip)["SEED_KEY"]
    assert lease(http, key + "x") is None
    held = lease(http, key)
    assert (held["SEED_IP"], held["SEED_PORT"], held["SEED_RANK"]) == (ip, "900", "3")
    add(http, SEED_IP=ip, SEED_KEY=key)
    assert lease(http, key) is None
    assert http.post("/renew_seed_lease", headers=held).status_code == 200
    for wrong in ({"USER_ID": "nobody"}, {"SEED_PORT": "901"}):
        assert http.post("/renew_seed_lease", headers=held | wrong).status_code == 404
        assert http.post("/put_seed", headers=held | wrong).status_code == 404
    assert [http.post("/put_seed", headers=held).status_code for _ in range(2)] == [200, 404]
    assert http.post("/renew_seed_lease", headers=held).status_code == 404
    assert lease(http, key)


def test_simultaneous_readers_each_get_their_own_seed(http):
    key = add(http, SEED_PORT="1")["SEED_KEY"]
    for port in "234":
        add(http, SEED_KEY=key, SEED_PORT=port)
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda _: lease(http, key), range(8)))
    assert sorted(held["SEED_PORT"] for held in leases if held) == list("1234")


def test_one_address_can_offer_two_keys(http):
    target, draft = add(http), add(http)
    assert lease(http, target["SEED_KEY"])
    assert lease(http, draft["SEED_KEY"])


def test_a_leased_seed_drains_before_it_is_removed(http):
    seed = add(http)
    held = lease(http, seed["SEED_KEY"])
    assert http.post("/remove_seed", headers=seed).status_code == 409
    assert http.post("/put_seed", headers=held).status_code == 200
    assert lease(http, seed["SEED_KEY"]) is None
    assert [http.post("/remove_seed", headers=seed).status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize(
    ("route", "header", "value"),
    [
        ("/add_seed", "SEED_REFCNT", None),
        ("/add_seed", "SEED_PORT", "http"),
        ("/add_seed", "SEED_PORT", "65536"),
        ("/add_seed", "SEED_RANK", "-1"),
        ("/add_seed", "SEED_IP", "a b"),
        ("/add_seed", "SEED_KEY", "k" * 5000),
        ("/get_seed", "SEED_KEY", None),
        ("/get_seed", "SEED_KEY", ""),
        ("/put_seed", "USER_ID", None),
        ("/renew_seed_lease", "SEED_RANK", "x"),
        ("/remove_seed", "SEED_IP", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_missing_or_malformed_header_is_named(http, route, header, value):
    headers = add(http) | {"USER_ID": "u", header: value}
    sent = {name: value for name, value in headers.items() if value is not None}
    response = http.request("GET" if route == "/get_seed" else "POST", route, headers=sent)
    assert response.status_code == 400
    assert response.json()["detail"].startswith(header)


def test_each_family_of_routes_sees_the_others_seeds(planner, http, connect):
    ours, loading, theirs = new_identity(), new_identity(), new_identity()
    status = status_of(ours, rank=5)
    status.offers.extend(status_of(loading, complete=False).offers)
    client = connect(planner)
    client.announce(status)
    held = eventually(lambda: lease(http, ours.key))
    assert (int(held["SEED_PORT"]), held["SEED_RANK"]) == (split_url(status.url)[1], "5")
    assert lease(http, loading.key) is None

    add(http, SEED_KEY=theirs.key, SEED_PORT="901")
    assert client.find(theirs) == ["http://127.0.0.1:901"]
    assert "http://127.0.0.1:901" in client.everyone()


def test_an_abandoned_lease_expires():
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    app = create_app(MemoryStore(Capacity()), Security(), lease_seconds=1)
    with closing(HttpServer(app, listener, Security())), http_to(url) as http:
        key = add(http)["SEED_KEY"]
        assert http.get("/get_seed", headers={"SEED_KEY": key}).headers["LEASE_TTL_SEC"] == "1"
        assert eventually(lambda: lease(http, key))
