"""Each variant's commands, variables, ports and policies, against the programs that they are for."""

import argparse
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from rfork import Settings
from rfork.cli import drain
from rfork.settings.flags import resolve_settings
from rfork.swarm.node import PORTS_A_RANK
from seed_server.planner import main as planner_main
from seed_server.seed import main as seed_main
from testbed import ROOT
from testbed.kubernetes.chart import REQUIRED, VARIANTS, render, variant
from testbed.kubernetes.pods import Pod, in_group, secrets_of
from testbed.kubernetes.selection import open_ports, scraped, selects
from testbed.kubernetes.tools import MARKS
from testbed.real_vllm.official_wheel import NEWEST, wheel_environment
from testbed.real_vllm.processes import environment

pytestmark = MARKS

USERS_SECRETS = {
    ("rfork-secrets", "token"): "a-token",
    ("rfork-secrets", "cache-key"): "a-key",
    ("rfork-secrets", "valkey-password"): "a-password",
    ("hugging-face", "HF_TOKEN"): "hf_theirs",
    ("redis", "url"): "rediss://redis:6379/2",
    ("api", "key"): "an-api-key",
}
SEEDS = ("replica", "worker", "warm-seed")
MOONCAKE_PORTS = set(range(15000, 17001))


@pytest.fixture
def pods(tmp_path):
    def of(name):
        manifests = variant(name)
        secrets = USERS_SECRETS | secrets_of(manifests)
        groups = {"replica": in_group(0), "worker": in_group(1)} if "worker" in manifests.pods else {}
        return {
            component: Pod(template, secrets, tmp_path / name / component, given=groups.get(component))
            for component, template in manifests.pods.items()
        }

    return of


def shape(name):
    """The ranks in a replica, and its pods."""
    replicas = VARIANTS[name].get("replicas", {})
    tensor, pipeline, data = (replicas.get(f"{way}Parallel", 1) for way in ("tensor", "pipeline", "data"))
    return tensor * pipeline * data, replicas.get("nodes", 1)


def settings_of(pod):
    """From the parser of each of rfork's programs that the pod runs."""
    with mock.patch.dict(os.environ, pod.env):
        match pod.command:
            case ["rfork-seed", *flags]:
                return resolve_settings(seed_main._parser().parse_intermixed_args(flags))
            case ["rfork-planner", *flags]:
                arguments = planner_main._parser().parse_args(flags)
                planner_main._open_store(arguments.store)
                assert (arguments.host, arguments.port) == (pod.ip, pod.ports["rfork-planner"])
                return resolve_settings(arguments)
        assert pod.pre_stop[:2] == ["rfork", "drain"]
        drain.add_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
        return resolve_settings(parser.parse_args(pod.pre_stop[2:]))


@pytest.mark.parametrize("name", VARIANTS)
def test_rfork_takes_its_flags_and_variables_and_they_lead_to_the_services(name, pods):
    manifests, running = variant(name), pods(name)
    services = {service["metadata"]["name"]: service["spec"] for service in manifests.of_kind("Service")}
    known = {f"RFORK_{key.upper()}" for key in [*Settings.model_fields, "planner_store"]}
    assert {key for pod in running.values() for key in pod.env if key.startswith("RFORK_")} <= known
    settings = {component: settings_of(pod) for component, pod in running.items() if component != "valkey"}
    assert len({each.security.token for each in settings.values()} - {None}) == 1
    seeds = [settings[component] for component in SEEDS if component in settings]
    assert len({each.cache_key for each in seeds} - {None}) == 1
    for each in seeds:
        assert each.security.token and each.cache_key and each.checked_bind_host() == running["replica"].ip
        assert each.seeds == (f"dns://qwen-seeds:{each.listen_port}",)
        assert each.planner == ("http://qwen-planner:1223" if "planner" in running else None)

    def behind(service):
        selector = {"matchLabels": services[service]["selector"]} if service in services else None
        return {component for component, pod in running.items() if selector and selects(selector, pod.labels)}

    assert behind("qwen-seeds") == {"replica", "warm-seed"} & set(running)
    assert behind("qwen-inference") == {"replica"}
    assert behind("qwen-planner") | behind("qwen-valkey") == {"planner", "valkey"} & set(running)
    assert (services["qwen-seeds"]["clusterIP"], services["qwen-seeds"]["publishNotReadyAddresses"]) == (
        "None",
        True,
    )


def test_settings_keep_their_types(pods):
    settings = settings_of(pods("everything")["warm-seed"])
    given = VARIANTS["everything"]["settings"] | {"caches": "off", "nics": ("^mlx5_bond*",)}
    assert settings.model_dump(include=set(given)) == given
    assert pods("everything")["warm-seed"].command[1] == f"{REQUIRED['model']}@v1.10"


def test_the_official_vllm_takes_every_command(pods, tmp_path):
    replicas = [(name, pod) for name in VARIANTS for pod in pods(name).values() if pod.command[0] == "vllm"]
    subprocess.run(
        [sys.executable, "-m", "testbed.kubernetes.vllm_flags", tmp_path / "parsed"],
        input=json.dumps([pod.command for _, pod in replicas]).encode(),
        env=environment(wheel_environment(NEWEST) | {"VLLM_TARGET_DEVICE": "cpu"}),
        cwd=ROOT,
        check=True,
        timeout=240,
    )
    parsed = json.loads((tmp_path / "parsed").read_text())
    for (name, pod), flags in zip(replicas, parsed["arguments"], strict=True):
        worker = pod.labels["app"] == "qwen-worker"
        ranks = flags["tensor_parallel_size"] * flags["pipeline_parallel_size"] * flags["data_parallel_size"]
        assert (flags["model_tag"], flags["load_format"]) == (REQUIRED["model"], "rfork")
        assert (ranks, flags["nnodes"]) == shape(name)
        assert (flags["headless"], flags["node_rank"]) == (worker, int(worker))
        if flags["nnodes"] > 1:
            assert flags["master_addr"] == (pod.env["LWS_LEADER_ADDRESS"] if worker else pod.ip)
        assert worker or flags["port"] == pod.ports["api"]
        gpus = pod.container["resources"]["limits"].get("nvidia.com/gpu")
        assert gpus == (None if name == "replicas-alone" else ranks // flags["nnodes"])
        assert {key for key in pod.env if key.startswith("VLLM_")} <= set(parsed["variables"])


@pytest.mark.parametrize("name", sorted(set(VARIANTS) - {"replicas-alone"}))
def test_the_policies_open_what_is_needed_and_the_engines_to_seeds_alone(name, pods):
    manifests, running = variant(name), pods(name)
    seeds = {component: running[component] for component in SEEDS if component in running}
    low, high = map(int, running["replica"].env["UCX_TCP_PORT_RANGE"].split("-"))
    first = settings_of(running["replica"]).listen_port
    engines = MOONCAKE_PORTS | set(range(low, high + 1))
    ranks = set(range(first, first + PORTS_A_RANK * 150))
    for target in seeds.values():
        for source in seeds.values():
            reached = open_ports(manifests, target.labels, source.labels)
            in_a_group = "worker" in seeds and "warm-seed" not in target.labels["app"] + source.labels["app"]
            assert reached >= engines | ranks and (len(reached) == 65535) == in_a_group
        assert open_ports(manifests, target.labels, {"app": "other", "llama-seed": "true"}) <= {8000}
        assert open_ports(manifests, target.labels, target.labels, "elsewhere") <= {8000}
        watched = open_ports(manifests, target.labels, {}, "monitoring")
        assert watched >= set(target.ports.values()) and not watched & engines
        assert open_ports(manifests, running["planner"].labels, target.labels) == {1223}
    assert 8000 not in ranks and 8000 in open_ports(manifests, seeds["replica"].labels, {"app": "gateway"})
    assert bool(open_ports(manifests, seeds["replica"].labels, {"app": "other"})) == (name != "everything")
    if "valkey" in running:
        reach = {
            c for c, pod in running.items() if open_ports(manifests, running["valkey"].labels, pod.labels)
        }
        assert reach == {"planner"}


@pytest.mark.parametrize("name", ["default", "rdma", "everything"])
def test_a_network_plugin_without_end_port_opens_the_ports_in_use(name, pods):
    manifests, running = variant(name), pods(name)
    seeds = [running[component] for component in SEEDS if component in running]
    ranks = set(range(7700, 7700 + PORTS_A_RANK * shape(name)[0]))
    for target in seeds:
        mooncake = set(range(int(target.env["MC_MIN_RPC_PORT"]), int(target.env["MC_MAX_RPC_PORT"]) + 1))
        for source in seeds:
            assert open_ports(manifests, target.labels, source.labels, has_end_port=False) >= ranks | mooncake
        watched = open_ports(manifests, target.labels, {}, "monitoring", has_end_port=False)
        assert watched >= set(target.ports.values())


def test_during_a_rotation_every_pod_has_both_tokens_and_prometheus_one(tmp_path):
    manifests = render({"monitoring": {"enabled": True}, "warmSeed": {"enabled": True}})
    secrets = secrets_of(manifests) | {("qwen", "token"): "new", ("qwen", "token.previous"): "old"}
    for component in ("replica", "warm-seed", "planner"):
        pod = Pod(manifests.pods[component], secrets, tmp_path / component)
        path = pod.env.get("RFORK_TOKEN_FILE") or pod.command[-1].removeprefix("--token-file=")
        assert Settings(token_file=path).security.tokens() == ["new", "old"]
        sent = [e["authorization"]["credentials"] for e in scraped(manifests, pod) if e["port"] != "api"]
        assert {secrets[each["name"], each["key"]] for each in sent} == {"new"}


def test_each_rank_is_scraped_once_in_the_pod_that_runs_it(pods):
    running, (ranks, nodes) = pods("everything"), shape("everything")
    for index in range(nodes):
        pod = running["worker" if index else "replica"]
        ports = [pod.ports[endpoint["port"]] for endpoint in scraped(variant("everything"), pod, index)]
        own = range(index * ranks // nodes, (index + 1) * ranks // nodes)
        assert ports == [8000] * (index == 0) + [7700 + PORTS_A_RANK * rank for rank in own]


@pytest.mark.parametrize(("name", "given"), [("default", ()), ("rdma", ("replica",)), ("everything", SEEDS)])
def test_rdma_goes_to_the_pods_that_move_weights(name, given):
    for component, template in variant(name).pods.items():
        (container,) = template["spec"]["containers"]
        assert (
            container["resources"]["limits"].get("rdma/hca"),
            container.get("securityContext", {}).get("capabilities", {}).get("add"),
            template["metadata"].get("annotations", {}).get("k8s.v1.cni.cncf.io/networks"),
        ) == ((1, ["IPC_LOCK"], "compute-0,compute-1") if component in given else (None, None, None))


@pytest.mark.parametrize(("name", "token"), [("one-planner", "hf_example"), ("everything", "hf_theirs")])
def test_hf_token_goes_to_the_pods_that_download(name, token, pods):
    for component, pod in pods(name).items():
        assert pod.env.get("HF_TOKEN") == (token if component in SEEDS else None)


@pytest.mark.parametrize("name", ["from-zero", "everything"])
def test_keda_scales_the_replicas_and_each_pod_has_one_budget(name):
    manifests = variant(name)
    target = manifests.one("ScaledObject")["spec"]["scaleTargetRef"]
    scaled = manifests.one(target["kind"], target["name"])
    assert scaled["apiVersion"] == target["apiVersion"] and "replicas" not in scaled["spec"]
    budgets = [budget["spec"]["selector"] for budget in manifests.of_kind("PodDisruptionBudget")]
    for component, pod in manifests.pods.items():
        # The API server refuses to evict a pod that has two.
        assert sum(selects(budget, pod["metadata"]["labels"]) for budget in budgets) == (
            component != "valkey"
        )
