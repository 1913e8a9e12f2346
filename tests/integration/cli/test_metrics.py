"""The seed's metrics after real loads, and the dashboard and the manual against what is really exposed."""

import json
import re

import pytest
import torch

import rfork
from rfork.errors import printable
from rfork.protocol.messages import ReplicaState
from rfork.report import CacheOutcome, Report
from rfork.report.journal import Journal
from rfork.report.timeline import Saving, Timeline
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from testbed import ROOT
from testbed.cli import HOSTILE_NAME, MODEL_BYTES, TOKEN, get, load, model, run, scrape, value
from testbed.planner.processes import running_planner


def started_worker(keep):
    """A seed with a report as a vLLM worker makes it. Gives its URL and that report."""
    savings = [Saving(name="compilation", seconds=60, advice="")]
    timeline = Timeline(started_at=0, ready=False, seconds=4, stages={"weights": 4}, savings=savings)
    caches = {"compiled": CacheOutcome(source="origin", reason="no_seed")}
    seeder = keep(SwarmNode(Settings.resolve({}), listen=True)).seeder
    report = Report(source="peer", model="m", model_version="v1", timeline=timeline, caches=caches)
    for load_of_a_model in (report, report.model_copy(deep=True)):
        seeder.record(load_of_a_model)
    seeder.begin_load(Journal("another"))
    return seeder.url, report


def test_a_start_counts_once_and_follows_the_report_until_ready(keep):
    url, report = started_worker(keep)
    assert value(scrape(url), "rfork_start_ready") == 0
    report.timeline = report.timeline.model_copy(
        update={"ready": True, "stages": {"weights": 4, "warm_up": 2}}
    )
    samples = scrape(url)
    stages = {s.labels["stage"]: s.value for s in samples if s.name == "rfork_start_seconds"}
    assert (value(samples, "rfork_start_ready"), stages) == (1, {"weights": 4, "warm_up": 2})
    assert value(samples, "rfork_time_to_ready_seconds", model="m", version="v1", source="peer") == 4
    assert value(samples, "rfork_loading_seconds", model="another") > 0
    assert value(samples, "rfork_start_avoidable_seconds", saving="compilation") == 60
    assert value(samples, "rfork_start_caches", cache="compiled", source="origin", reason="no_seed") == 1


def test_metrics_count_real_loads(keep):
    first, second = keep(load("m")), keep(load("m"))
    seed, replica = scrape(first.url), scrape(second.url)
    assert value(seed, "rfork_loads_total", source="storage", reason="no_seed") == 1
    assert value(seed, "rfork_load_phase_seconds_total", phase="storage") == first.report.phases["storage"]
    assert value(seed, "rfork_stream_sent_bytes_total") == MODEL_BYTES
    assert value(replica, "rfork_loads_total", source="peer", reason="") == 1
    assert value(replica, "rfork_received_bytes_total", transport="stream", path="tcp") == MODEL_BYTES
    labels = {"model": "m", "rank": "0", "layout": "module", "key": first.key[:12]}
    assert value(replica, "rfork_offered_bytes", **labels) == MODEL_BYTES
    assert value(replica, "rfork_offer_complete", **labels) == 1
    for name in ("digest_failures_total", "wasted_bytes_total", "retained_bytes", "draining"):
        assert value(replica, f"rfork_{name}") == 0

    run("drain")
    drained = scrape(first.url)
    assert value(drained, "rfork_draining") == 1 and "rfork_offered_bytes" not in {s.name for s in drained}


def test_versions_of_one_model_are_told_apart(keep):
    for version in ("v1", HOSTILE_NAME):
        samples = scrape(keep(load("m", weights_version=version)).url)
        assert value(samples, "rfork_offer_complete", model="m", version=printable(version)) == 1


def test_a_seed_whose_memory_changed_counts_as_a_digest_failure(keep):
    module = model()
    keep(rfork.serve(module, "m"))
    with torch.no_grad():
        module.weight.add_(1)
    samples = scrape(keep(load("m")).url)
    assert value(samples, "rfork_loads_total", source="storage", reason="digest_mismatch") == 1
    assert value(samples, "rfork_sources_passed_over_total", reason="digest_mismatch") == 1
    assert value(samples, "rfork_digest_failures_total") == 1
    assert value(samples, "rfork_wasted_bytes_total") >= MODEL_BYTES


def test_only_the_health_probes_answer_without_the_token(keep, token_file):
    url = keep(load("m", token_file=token_file)).url
    assert [get(url + route).status_code for route in ("/healthz", "/readyz", "/metrics")] == [200, 200, 401]
    assert scrape(url, TOKEN)


@pytest.mark.slow
def test_the_dashboard_and_the_manual_name_what_is_exposed(keep):
    planner = keep(running_planner())
    urls = [keep(load(name, planner=planner.url)).url for name in ("m", "m", "other")]
    (worker, report), exposed = started_worker(keep), {}
    report.timeline.ready = True
    updatable = keep(load("updatable"))
    updatable._node.seeder.show_replica(lambda: ReplicaState(version="v1", architecture="0" * 32))
    updatable._node.seeder.begin_load(Journal("next"))
    for sample in (sample for url in (*urls, updatable.url, worker, planner.url) for sample in scrape(url)):
        exposed.setdefault(sample.name, {"instance"}).update(sample.labels)

    dashboard = json.loads((ROOT / "examples/grafana-dashboard.json").read_text())
    queries = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert queries
    for query in queries:
        names = re.findall(r"rfork_\w+", query["expr"])
        assert names and set(names) <= exposed.keys(), query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query["expr"])))
        matched = re.findall(r'(\w+)[=!~]+"', query["expr"])
        in_legend = re.findall(r"{{(\w+)}}", query["legendFormat"])
        assert {*grouped, *matched, *in_legend} <= set().union(*map(exposed.get, names)), query

    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"\brfork_[a-z_]*[a-z]\b", manual)) <= exposed.keys()
    tabled = set(re.findall(r"^\| `(rfork_\w+)`", manual, re.MULTILINE))
    assert tabled == {name for name in exposed if not name.startswith("rfork_planner_")}
