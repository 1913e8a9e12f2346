"""What the release left in files and in Redis."""

import json
from contextlib import closing

import pytest

from rfork.discovery.planner import Planner
from rfork.discovery.planner.routes import Declined
from rfork.report import CacheOutcome, Report
from rfork.settings import Settings
from rfork.timeline import Timeline
from testbed.planner.processes import running_planner, running_redis
from tests.integration.released.trees import assert_forked, wait_until_listed


def holds(whole, part):
    """Whether `whole` is `part`, but for new fields."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_releases_reports_open_whole(old, new, tmp_path):
    settings = {"report_dir": str(tmp_path)}
    old.call("replica:load", weights_version="first-version", **settings)
    old.call("replica:fork", weights_version="first-version", **settings)
    old.call("replica:load", weights_version="second-version", **settings)
    old.call("replica:fork", weights_version="third-version", **settings)
    texts = {file: file.read_text() for file in tmp_path.glob("*.json")}
    reports = [json.loads(text) for text in texts.values()]
    assert len({(report["source"], report["reason"], report["failed"]) for report in reports}) == 4

    story = new.run("rfork", "explain", tmp_path)
    for (file, text), report in zip(texts.items(), reports, strict=True):
        opened = new.call("replica:open_report", text)
        assert holds(opened, report), (opened, report)
        facts = [str(file), report["reason"], report["detail"], *report["seeds"], *report["phases"]]
        for attempt in report["attempts"]:
            facts += [attempt["source"], attempt["reason"]]
            facts += [fact for name, values in attempt["differences"].items() for fact in (name, *values)]
        assert [fact for fact in facts if fact and fact not in story] == []


def test_the_release_opens_a_report_with_a_timeline(old, tmp_path):
    timeline = Timeline(started_at=0, ready=True, seconds=9, stages={"imports": 9})
    caches = {"compiled": CacheOutcome(source="peer")}
    report = Report(source="peer", model="today", phases={"other": 1}, timeline=timeline, caches=caches)
    (tmp_path / "report.json").write_bytes(report.to_json())
    assert "today rank 0" in old.run("rfork", "explain", tmp_path)


def test_todays_planner_serves_the_seeds_leases_and_claims_that_the_release_stored(old, new, http):
    def ask(planner, method, route, **request):
        answer = http.request(method, planner.url + route, timeout=30, **request)
        assert answer.ok, answer.text
        return answer

    def elect(planner, **claim):
        claim |= {"keys": ["a" * 32], "lifetime": 600}
        return ask(planner, "POST", "/rfork/v1/planner/elect", json=claim).json()

    with running_redis() as redis:
        store = {"RFORK_PLANNER_STORE": redis.url}
        with running_planner(env=old.env | store) as planner:
            # The seed never hears of the second planner, which can know it only from the store.
            seed = old.call("replica:load", planner=planner.url, host="127.0.0.1", heartbeat_interval=600)
            wait_until_listed(http, planner, seed)
            ruling = elect(planner, candidate=seed["url"])
            leased = ask(planner, "GET", "/get_seed", headers={"SEED_KEY": seed["key"]}).headers
        with running_planner(env=new.env | store) as planner:
            for tree in (old, new):
                assert_forked(tree.call("replica:fork", planner=planner.url, host="127.0.0.1"), seed)
            assert ruling["holder"] == seed["url"] and holds(elect(planner), ruling)
            lease = {name: leased[name] for name in ("SEED_IP", "SEED_PORT", "SEED_RANK", "USER_ID")}
            ask(planner, "POST", "/put_seed", headers=lease)


def test_the_releases_planner_keeps_no_reports_and_that_is_no_outage(old, caplog):
    with (
        running_planner(env=old.env) as planner,
        closing(Planner(Settings.resolve({"planner": planner.url}))) as client,
    ):
        client.keep_report("a" * 32, None, Report(source="peer"))
        client.flush()
        with pytest.raises(Declined, match="keeps no reports"):
            list(client.reports("*"))
        assert (client.everyone(), caplog.messages) == ([], [])
