"""The chart beside other platforms and other releases, and the manual's lines for those."""

import re

import pytest
import yaml

from rfork import Settings
from testbed import ROOT
from testbed.kubernetes.chart import SERVICES_ONLY, render
from testbed.kubernetes.selection import open_ports
from testbed.kubernetes.tools import MARKS, Refused

pytestmark = MARKS

PAGE = ROOT / "docs/reference/platforms.md"


def variables_of(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_the_shared_services_alone_admit_only_the_peers_named_and_close_none_of_their_ports():
    manifests, peer = render(SERVICES_ONLY), {"rfork-peer": "true"}
    assert manifests.pods.keys() == {"planner", "valkey", "warm-seed"}
    assert "qwen-inference" not in {each["metadata"]["name"] for each in manifests}
    planner, seed, valkey = (
        manifests.pods[n]["metadata"]["labels"] for n in ("planner", "warm-seed", "valkey")
    )
    assert open_ports(manifests, planner, peer) == {1223}
    assert {7700, 7701} <= open_ports(manifests, seed, peer, has_end_port=False)
    assert not open_ports(manifests, valkey, peer)
    assert not any(open_ports(manifests, target, {"app": "stranger"}) for target in (planner, seed))
    assert {8000, 7700} <= open_ports(manifests, peer, seed)


def test_a_planner_alone_needs_no_model():
    assert render({"model": "", "replicas": {"enabled": False}}).pods.keys() == {"planner", "valkey"}


def test_an_outside_planner_takes_the_place_of_the_charts():
    planner = {"enabled": False, "address": "shared-planner.ml:1223"}
    pods = render({"planner": planner, "existingSecret": "shared", "warmSeed": {"enabled": True}}).pods
    assert {name: variables_of(pod)["RFORK_PLANNER"] for name, pod in pods.items()} == dict.fromkeys(
        ("replica", "warm-seed"), planner["address"]
    )


def test_init_containers_run_before_replicas_and_warm_seeds():
    containers = [{"name": "fetch", "image": "fetch:1", "args": ["$(MODEL)"]}]
    pods = render({"initContainers": containers, "warmSeed": {"enabled": True}}).pods
    assert {name for name, pod in pods.items() if pod["spec"].get("initContainers") == containers} == {
        "replica",
        "warm-seed",
    }


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ({}, ["--served-model-name=Qwen/Qwen3-8B"]),
        ({"servedName": "chat $(A)"}, ["--served-model-name=chat $$(A)"]),
        ({"replicas": {"args": ["--served_model_name=own"]}}, ["--served_model_name=own"]),
    ],
)
def test_a_replica_has_one_served_name(values, flags):
    command = render(values).pods["replica"]["spec"]["containers"][0]["command"]
    assert [word for word in command if word.startswith("--served")] == flags


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("planner: {address: 'p:1223'}", "set `planner.enabled` to false"),
        ("planner: {enabled: false, address: 'p:1223'}", "`existingSecret`"),
        ("servedName: a, replicas: {args: [--served-model-name=b]}", "not both"),
        ("replicas: {enabled: false}, autoscaling: {enabled: true}", "the chart's own replicas"),
        ("model: '', replicas: {enabled: false}, warmSeed: {enabled: true}", "set `model`"),
    ],
)
def test_values_that_contradict_each_other_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(yaml.safe_load(f"{{{values}}}"))


def test_the_manuals_variables_lead_to_the_services_and_the_secret():
    manifests = render(SERVICES_ONLY, release="rfork")
    block = re.search(r"^```yaml\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1]
    variables = {each["name"]: each for each in yaml.safe_load(block)["env"]}
    assert {name.removeprefix("RFORK_").lower() for name in variables} <= {
        *Settings.model_fields,
        "token",
        "cache_key",
    }
    host, port = variables["RFORK_PLANNER"]["value"].split(":")
    assert manifests.one("Service", host)["spec"]["ports"][0]["port"] == int(port)
    for name in ("RFORK_TOKEN", "RFORK_CACHE_KEY"):
        reference = variables[name]["valueFrom"]["secretKeyRef"]
        assert reference["key"] in manifests.one("Secret", reference["name"])["data"]
