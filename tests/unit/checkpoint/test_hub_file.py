"""A file on the Hub gives the bytes asked for, of one version, through redirects, rate limits and outages."""

import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import httpx
import pytest
from huggingface_hub import hf_hub_url

from rfork import ForkError, Reason
from rfork.checkpoint.hub import file as hub_file
from rfork.checkpoint.hub import requests as hub_requests
from rfork.checkpoint.hub.record import header_path
from rfork.checkpoint.hub.small_files import complete_record
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from testbed.hub import COMMIT, MODEL, hub_for_this_process
from testbed.warm_seed import checkpoints

BODY = random.Random(0).randbytes(300_000)
NAME = "a b+c%20é#.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_file, "_REQUEST_BYTES", 100_000)
    (folder := tmp_path / "repository").mkdir()
    (folder / NAME).write_bytes(BODY)
    (folder / "config.json").write_text("{}")
    with hub_for_this_process(folder, tmp_path / "home", monkeypatch) as hub:
        hub.token = "hf_test"
        yield hub


def listed(revision="main"):
    return HubCommit.ask_hub(MODEL, revision, 1, token="hf_test")


@pytest.fixture
def file(hub):
    file = listed().listing[NAME].open()
    hub.log.clear()
    return file


def refusal(file, reason, offset=0, nbytes=1000):
    with pytest.raises(ForkError) as caught:
        file.read_into(offset, memoryview(bytearray(nbytes)))
    assert caught.value.reason is reason
    assert NAME in caught.value.detail
    return caught.value.detail


def routes(hub):
    return [request.route for request in hub.log]


def test_the_test_hub_signs_a_url_for_the_range_that_it_was_asked_for(hub):
    with httpx.Client(trust_env=False) as client:

        def status(resolved_with):
            headers = {"Authorization": "Bearer hf_test"} | resolved_with
            signed = client.get(hf_hub_url(MODEL, NAME), headers=headers).headers["Location"]
            return client.get(signed, headers={"Range": "bytes=5-9"}).status_code

        assert [status(asked) for asked in ({}, {"Range": "bytes=5-9"}, {"Range": "bytes=0-4"})] == [
            206,
            206,
            403,
        ]
        hub.url_seconds = -1
        assert status({}) == 403


@pytest.mark.parametrize("redirects", [True, False], ids=["the hub", "a mirror"])
def test_threads_read_any_ranges(redirects, hub, file):
    hub.redirects, chance = redirects, random.Random(1)
    spans = [(0, len(BODY)), (5, 5), (len(BODY) - 1, len(BODY))]
    spans += [sorted(chance.sample(range(len(BODY)), 2)) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda span: file.read(span[0], span[1] - span[0]), spans))
    assert parts == [BODY[start:end] for start, end in spans]
    assert "truncated" in refusal(file, Reason.STORAGE_CHANGED, len(BODY) - 999)


def test_the_hub_is_asked_once_for_each_signature_and_alone_sees_the_token(hub, file):
    assert file.read(0, len(BODY)) == BODY
    hub.key_number += 1
    assert file.read(1, 5) == BODY[1:6]
    assert routes(hub) == ["resolve", "cdn", "cdn", "cdn", "cdn", "resolve", "cdn"]
    seen = {(r.route, r.method, bool(r.range), r.authorization) for r in hub.log}
    assert seen == {("resolve", "HEAD", False, "Bearer hf_test"), ("cdn", "GET", True, None)}


def test_a_small_file_is_read_through_its_relative_redirect(hub):
    assert listed().listing["config.json"].open().read(1, 1) == b"}"
    assert hub.log[-1] == ("small", "GET", "bytes=1-1", "Bearer hf_test")


@pytest.mark.parametrize("redirects", [True, False], ids=["the hub", "a mirror"])
@pytest.mark.parametrize(
    "new", [BODY[::-1], BODY[:2000], BODY[:10], None], ids=["other", "short", "tiny", "gone"]
)
def test_another_version_is_never_read(redirects, new, hub, file):
    hub.redirects, path = redirects, hub.folders[COMMIT] / NAME
    assert file.read(0, 10) == BODY[:10]
    path.write_bytes(new) if new else path.unlink()
    refusal(file, Reason.STORAGE_CHANGED, 100)


@pytest.mark.parametrize("route", ["resolve", "cdn"])
@pytest.mark.parametrize("fault", [408, 429, 500, 504, "drop"])
def test_a_request_is_tried_six_times(route, fault, hub, file):
    hub.fail(fault, times=5, on=route)
    assert file.read(7, 1000) == BODY[7:1007]


def test_an_outage_that_lasts_is_named(hub, file):
    hub.outage = 500
    assert "HTTP 500" in refusal(file, Reason.STORAGE_FAILED)
    assert len(hub.log) == 6


def test_quick_failures_are_retried_for_longer_than_the_library_and_vllm_do(monkeypatch):
    now = [0.0]

    def request(timeout):
        timeouts.append(timeout)
        raise hub_requests.HubDown("HTTP 503")

    timeouts = []
    monkeypatch.setattr(hub_requests, "_down_until", 0)
    monkeypatch.setattr(hub_requests, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(hub_requests._exiting, "wait", lambda seconds: now.append(now.pop() + seconds))
    with pytest.raises(hub_requests.HubDown):
        hub_requests.patiently(request, 1)
    assert 2 * 23 + 2 <= now[0] < 60
    assert timeouts[0] >= 10 and min(timeouts[1:6]) >= 60


def test_a_download_that_is_cut_again_and_again_goes_on_where_it_stopped(hub, file):
    hub.fail("cut", on="cdn")
    assert file.read(7, 100_000) == BODY[7:100_007]


@pytest.mark.parametrize("route", ["resolve", "cdn"])
def test_a_silent_server_is_asked_again(route, hub, file):
    hub.fail("silent", times=1, on=route)
    assert file.read(7, 1000) == BODY[7:1007]


def test_a_server_that_is_slower_than_the_timeout_is_waited_for(hub, file):
    file.read(0, 1)
    hub.delay = 1.3
    assert file.read(7, 1000) == BODY[7:1007]


@pytest.mark.parametrize(("route", "header"), [("resolve", "RateLimit"), ("cdn", "Retry-After")])
def test_a_rate_limit_is_waited_out_without_asking_again(route, header, hub, file):
    hub.fail(429, seconds=1, on=route, header=header)
    assert file.read(7, 1000) == BODY[7:1007]
    assert routes(hub).count(route) == 2


def test_retry_after_and_rate_limit_headers_are_parsed():
    def asked(**headers):
        return hub_requests.HubDown("", {k.replace("_", "-"): v for k, v in headers.items()}).asked_seconds

    assert asked(RateLimit='"api";r=0;t=55', Retry_After="3") == 55
    assert asked(RateLimit='"api";r=7;t=55', Retry_After="3") == 3
    assert 90 < asked(Retry_After=formatdate(time.time() + 100, usegmt=True)) <= 100
    assert asked(Retry_After="soon") == asked(Retry_After="-5") == asked() == 0


def test_a_wait_past_the_deadline_is_refused_at_once(hub, file):
    hub.fail(429, seconds=86_400, header="Retry-After")
    assert "asks for 86400 s" in refusal(file, Reason.STORAGE_FAILED)


@pytest.mark.parametrize("redirects", [True, False], ids=["the hub", "a mirror"])
def test_a_refusal_is_final(redirects, hub, file):
    hub.redirects = redirects
    hub.fail(403, on="resolve", after=not redirects)
    assert "HF_TOKEN" in refusal(file, Reason.STORAGE_FAILED)
    assert len(hub.log) == 1 + (not redirects)


def test_a_mirror_without_ranges_is_downloaded_from(hub, file):
    hub.serves_ranges = False
    assert [file.read(start, 9) for start in (3, 4)] == [BODY[3:12], BODY[4:13]]
    assert sum(bool(request.range) for request in hub.log) == 1


def test_signed_urls_stay_out_of_logs_and_errors(hub, file, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    hub.fail(403, on="cdn")
    with pytest.raises(CheckpointError) as caught:
        listed().locate(NAME)
    errors = f"{caught.value} {refusal(file, Reason.STORAGE_FAILED)}"
    # The HTTP library's own debug log shows every header, whoever calls it.
    said = " ".join([errors, *(r.getMessage() for r in caplog.records if not r.name.startswith("httpcore"))])
    assert hub.cdn.url in said
    assert "Signature" not in said


def test_a_mirror_that_gives_sizes_only_in_its_paged_tree(hub):
    hub.gives_sizes, hub.page_size = False, 1
    assert {name: file.size for name, file in listed().listing.items()} == {NAME: len(BODY), "config.json": 2}
    assert routes(hub) == ["info", "tree", "tree"]


def test_locate_retries_the_cdn_but_not_once_it_has_given_up_on_the_hub(hub, file, monkeypatch):
    commit = listed()
    with monkeypatch.context() as patch:
        patch.setattr(hub_requests, "_LEAST_SECONDS", 30)
        hub.fail(503, times=2, on="cdn")
        assert commit.locate(NAME).read_bytes() == BODY
    hub.outage = 503
    refusal(file, Reason.STORAGE_FAILED)
    hub.log.clear()
    with pytest.raises(CheckpointError, match="the hub is down"):
        commit.locate("config.json")
    assert (hub.log, commit.locate(NAME).name) == ([], NAME)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_record_is_made_through_a_rate_limit(serves_ranges, hub, tmp_path):
    folder, hub.serves_ranges = checkpoints.sharded(tmp_path / "model"), serves_ranges
    hub.push(folder, "b" * 40)
    for route in ("info", "cdn"):
        hub.fail(429, times=2, on=route)
    record = complete_record(commit := HubCommit(MODEL, "b" * 40), "hf_test", 1)
    assert record.files.keys() == {path.name for path in folder.iterdir()}
    for path in folder.glob("*.safetensors"):
        stored = path.read_bytes()
        assert (
            header_path(commit, path.name).read_bytes()
            == stored[8 : 8 + int.from_bytes(stored[:8], "little")]
        )
    assert not list(commit.snapshot.glob("*.safetensors"))
