"""`read_checkpoint`, `rfork-seed` and updates outlast an outage of the Hub, or skip it beside a peer."""

import pytest

import rfork
from rfork.protocol.updates import Order
from rfork.settings import Settings
from rfork.updates.source import VersionSource
from testbed.hub import COMMIT, MODEL, hub_for_this_process, running_hub
from testbed.warm_seed.readers import digests, stored_digests


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with hub_for_this_process(folder, tmp_path / "home", monkeypatch) as hub:
        yield hub


def read(model=MODEL, **settings):
    with rfork.read_checkpoint(model, serve=False, **settings) as tensors:
        return digests(tensors), tensors.report.source


def test_ranges_are_read_through_signed_redirects(hub, folder):
    assert read() == (stored_digests(folder), "storage")
    assert {request.route for request in hub.log if request.range} == {"cdn"}


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}@{COMMIT}"], ids=["main", "a commit"])
def test_read_checkpoint_waits_out_a_hub_outage_when_no_peer_has_the_model(model, hub, folder):
    hub.fail(504, times=4)
    assert read(model) == (stored_digests(folder), "storage")


@pytest.mark.parametrize("after", [0, 4], ids=["at the headers", "at the tensors"])
def test_waiting_for_a_rate_limit_is_no_stall(after, hub, folder):
    hub.fail(429, seconds=2, on="cdn", after=after, header="Retry-After")
    assert read(wait_timeout=1) == (stored_digests(folder), "storage")


def test_a_hub_that_stays_down_is_named(hub):
    hub.outage = 503
    with pytest.raises(rfork.RforkError, match=r"hub did not supply it \(HTTP 503"):
        read()


@pytest.mark.slow
def test_a_peer_supplies_the_model_during_a_hub_outage(hub, folder, seed, tmp_path, monkeypatch):
    monkeypatch.setenv("RFORK_CACHE_KEY", key := "the key that both sides have")
    daemon = seed(MODEL, env=hub.env(tmp_path / "seed") | {"RFORK_CACHE_KEY": key})
    hub.fail(429, seconds=600, header="RateLimit")
    for model in (f"{MODEL}@{COMMIT}", MODEL):
        assert read(model, seeds=[daemon.url]) == (stored_digests(folder), "peer")


def test_an_update_waits_out_a_hub_outage(hub):
    hub.fail(504, times=4)
    assert VersionSource.ordered(
        Order(ticket=(1, "a" * 32), model=f"{MODEL}@{COMMIT}"), Settings.resolve({}), from_storage=True
    ).content.has_files


@pytest.mark.slow
def test_rfork_seed_waits_out_a_hub_outage(folder, seed, tmp_path):
    with running_hub(folder) as hub:
        hub.fail(504, seconds=2)
        hub.fail(429, seconds=1, on="cdn", after=3, header="Retry-After")
        assert seed(MODEL, env=hub.env(tmp_path / "seed")).offers()[0].complete
