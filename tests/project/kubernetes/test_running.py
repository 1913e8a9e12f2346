"""The rendered commands, run together on loopback, and the alerts against what they then export."""

import random
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from testbed.kubernetes.alerts import check_queries, firing, rules_of, series
from testbed.kubernetes.chart import EXAMPLES, merged, render
from testbed.kubernetes.containers import Container
from testbed.kubernetes.pods import Pod, secrets_of
from testbed.kubernetes.selection import scraped
from testbed.kubernetes.tools import MARKS
from testbed.real_vllm import checkpoints

pytestmark = [*MARKS, pytest.mark.vllm]

SMALL = (
    "--enforce-eager --skip-tokenizer-init --dtype=float32 --max-model-len=128 --kv-cache-memory-bytes=32M"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Redis stands in for Valkey."""
    root, network = tmp_path_factory.mktemp("pods"), f"127.{random.SystemRandom().randrange(1, 255)}.0"
    ips = {name: f"{network}.{n}" for n, name in enumerate(("valkey", "planner", "warm-seed", "replica"), 1)}
    hosts = {"qwen-valkey": ips["valkey"], "qwen-planner": ips["planner"], "qwen-seeds": ips["warm-seed"]}
    values = {
        "model": str(checkpoints.llama(tmp_path_factory.mktemp("llama"))),
        "replicas": {"args": [f"--host={ips['replica']}", *SMALL.split()]},
        "warmSeed": {"rdma": True},
        "settings": {"updates": True},
    }
    manifests = render(merged(EXAMPLES["from-zero"], EXAMPLES["rdma"], values))
    secrets = secrets_of(manifests)
    pods = {
        name: Pod(manifests.pods[name], secrets, root / name, ip, hosts=hosts) for name, ip in ips.items()
    }
    with ExitStack() as stack:
        valkey = pods.pop("valkey")
        store = stack.enter_context(
            Container(valkey, ["redis-server", *valkey.command[1:], "--bind", valkey.ip])
        )
        store.wait_output("Ready to accept connections")
        containers, samples = {}, {}
        for name, pod in pods.items():
            containers[name] = stack.enter_context(Container(pod))
            containers[name].wait_for_probes()
        for name, pod in pods.items():
            for endpoint in scraped(manifests, pod):
                credentials = endpoint.get("authorization", {}).get("credentials")
                token = credentials and secrets[credentials["name"], credentials["key"]]
                target = {"job": "ml/qwen", "app": pod.labels["app"], "pod": name}
                target["instance"] = f"{pod.ip}:{pod.ports[endpoint['port']]}"
                for sample in containers[name].scrape(endpoint["port"], token):
                    samples[series(sample.name, sample.labels | target)] = sample.value
        yield SimpleNamespace(manifests=manifests, containers=containers, samples=samples)


def steady(release, *changes):
    """An hour of the scraped values. A change is a pattern for series, and their values or None to drop them."""
    samples = {name: f"{value:f}+0x60" for name, value in release.samples.items() if "_bucket{" not in name}
    for pattern, values in changes:
        matches = [name for name in samples if re.search(pattern, name)]
        assert matches, pattern
        samples |= dict.fromkeys(matches, values)
    return {name: values for name, values in samples.items() if values}


def test_the_replica_forks_from_the_warm_seed_and_the_planner_knows_both(release):
    replica = release.containers["replica"]
    assert "rank 0 source=peer" in replica.output
    known = replica.exec("env", "RFORK_SEEDS=", "rfork", "status", "--json")
    assert all(f"{release.containers[name].pod.ip}:7700" in known for name in ("replica", "warm-seed"))


def test_every_metric_and_label_in_a_query_is_exported(release):
    queries = [rule["expr"] for rule in rules_of(release.manifests)]
    queries.append(release.manifests.one("ScaledObject")["spec"]["triggers"][0]["metadata"]["query"])
    for query in queries:
        selectors = re.findall(r"([\w:]+)\{(.*?)\}", query)
        assert len(selectors) == len(re.findall("rfork_|vllm:", query)) > 0
        for metric, matchers in selectors:
            exported = " ".join(name for name in release.samples if name.startswith(metric + "{"))
            for label in re.findall(r'(\w+)[=!][=~]?"', matchers):
                assert re.search(f'[{{,]{label}="', exported), (metric, label)


def test_kedas_query_counts_running_and_waiting_requests(release, tmp_path):
    query = release.manifests.one("ScaledObject")["spec"]["triggers"][0]["metadata"]["query"]
    samples = steady(release, ("^vllm:num_requests_running{", "3"), ("^vllm:num_requests_waiting{", "4"))
    check_queries(release.manifests, tmp_path, samples, [(0, query, {"{}": 7})])


def test_a_healthy_release_is_only_told_that_this_host_has_no_rdma(release, tmp_path):
    check_queries(release.manifests, tmp_path, steady(release), [firing(10, "RforkNotOverRdma"), firing(50)])


def test_small_tensors_over_tcp_beside_rdma_are_no_fault(release, tmp_path):
    samples = steady(release)
    [streamed] = (name for name in samples if re.match('rfork_received_bytes_total.*pod="replica"', name))
    over_rdma = streamed.replace('"tcp"', '"rdma"').replace('"stream"', '"mooncake"')
    check_queries(release.manifests, tmp_path, samples | {streamed: "5x60", over_rdma: "95x60"}, [firing(10)])


FAULTS = {
    "RforkDigestFailure": ('^rfork_digest_failures_total.*pod="replica"', "0x40 1x20"),
    "RforkReplicaNotSeeding": ('^rfork_offer_complete(?!.*"files").*pod="replica"', None),
    "RforkReadersQueued": ('^rfork_queued_readers.*pod="replica"', "2x60"),
    "RforkWarmSeedEmpty": ('^rfork_offer_complete(?!.*"files").*pod="warm-seed"', "0x60"),
    "RforkPlannerDown": ("^rfork_planner_store_up", "0x60"),
}


@pytest.mark.parametrize("alert", FAULTS)
def test_each_alert_fires_on_its_fault_alone(alert, release, tmp_path):
    check_queries(release.manifests, tmp_path, steady(release, FAULTS[alert]), [firing(50, alert)])


def test_a_fallback_is_told_for_half_an_hour_and_a_first_load_is_not(release, tmp_path):
    def load(reason):
        return series("rfork_loads_total", {"job": "ml/qwen", "source": "storage", "reason": reason})

    samples = steady(release) | {load("no_seed"): "_x35 1x25", load("unreachable"): "1x60"}
    expected = [firing(10, "RforkFellBackToStorage", "RforkNotOverRdma"), firing(50)]
    check_queries(release.manifests, tmp_path, samples, expected)


def start(pod, source, version="v1", rank="0"):
    labels = {"job": "ml/qwen", "pod": pod, "model": "m", "version": version, "rank": rank, "source": source}
    return series("rfork_time_to_ready_seconds", labels)


def cache(source, reason):
    labels = {"job": "ml/qwen", "pod": "a", "cache": "compiled", "source": source, "reason": reason}
    return series("rfork_start_caches", labels)


HEALTHY_STARTS = {
    start("a", "storage"): "900x90",
    start("a", "storage", rank="1"): "900x90",
    start("b", "storage", "v2"): "_x5 900x85",
    start("c", "peer"): "_x5 100x85",
    cache("origin", "no_seed"): "1x90",
    cache("origin", "identity_mismatch"): "1x90",
    cache("off", ""): "1x90",
}
BAD_STARTS = {
    "RforkStorageReadAgain": {start("d", "storage"): "_x35 900x55"},
    "RforkSlowStart": {start("d", "peer"): "_x35 601x55"},
    "RforkCacheMiss": {cache("origin", "no_cache_key"): "_x35 1x55"},
}


@pytest.mark.parametrize("alert", BAD_STARTS)
def test_a_bad_start_is_told_for_half_an_hour_and_a_versions_first_is_not(alert, tmp_path):
    manifests = render({"monitoring": {"enabled": True}, "planner": {"enabled": False}})
    expected = [firing(10), firing(50, alert), firing(80)]
    check_queries(manifests, tmp_path, HEALTHY_STARTS | BAD_STARTS[alert], expected)


def version(pod, served_name, name, digest):
    labels = {"job": "ml/qwen", "pod": pod, "served_name": served_name, "version": name, "digest": digest}
    return series("rfork_version", labels | {"app": "qwen-replica"})


@pytest.mark.parametrize("odd", [("tuned", "2"), ("base", "2")], ids=["another name", "other bytes"])
def test_a_mix_of_versions_is_told_unless_it_is_a_rollout_or_two_models(odd, tmp_path):
    manifests = render({"monitoring": {"enabled": True}, "planner": {"enabled": False}})
    samples = {
        version("a", "chat", "base", "1"): "1x90",
        version("b", "chat", "base", ""): "1x90",
        version("c", "legal", "other", "3"): "1x90",
        version("d", "chat", *odd): "_x20 1x70",
    }
    check_queries(manifests, tmp_path, samples, [firing(19), firing(30), firing(50, "RforkMixedVersions")])


def test_every_alert_is_tested(release):
    tested = {*FAULTS, *BAD_STARTS, "RforkFellBackToStorage", "RforkNotOverRdma", "RforkMixedVersions"}
    assert {rule["alert"] for rule in rules_of(release.manifests)} == tested


def test_the_pre_stop_hook_drains_and_sigterm_ends_each_program(release):
    replica = release.containers["replica"]
    assert f"{replica.pod.ip}:7700: drained" in replica.exec(*replica.pod.pre_stop)
    for name in ("replica", "warm-seed", "planner"):
        assert release.containers[name].stop(timeout=90) == 0, name
