"""What Helm makes of good values, bad ones and awkward text."""

import pytest
import yaml

from testbed.kubernetes.alerts import check_queries, rules_of, series
from testbed.kubernetes.chart import CHART, EXAMPLES, VARIANTS, merged, render, values_file, variant
from testbed.kubernetes.pods import Pod, secrets_of
from testbed.kubernetes.tools import MARKS, Refused, run

pytestmark = MARKS

SCALING = "monitoring: {enabled: true}, autoscaling: {enabled: true, prometheusUrl: 'http://p'"
BAD = {
    "modle: x": "'modle' not allowed",
    "replicas: {cuont: 1}": "'cuont' not allowed",
    "replicas: {pod: {nodeSelecter: {}}}": "'nodeSelecter' not allowed",
    "replicas: {resources: {limit: {}}}": "'limit' not allowed",
    "settings: {falback: false}": "'falback' not allowed",
    "settings: {listen_port: 1}": "'listen_port' not allowed",
    "settings: {transport: rdma}": "'/settings/transport': value must be one of",
    "settings: {weights_version: 1.10}": "'/settings/weights_version': got number, want string",
    "image: {tag: 1.10}": "'/image/tag': got number, want string",
    "image: {repository: 'rfork:1'}": "'/image/repository'",
    "replicas: {args: [--seed, 7]}": "'/replicas/args/1': got number, want string",
    "replicas: {count: -1}": "'/replicas/count'",
    "replicas: {nodes: null}": "missing property 'nodes'",
    "replicas: {resources: {limits: {memory: 48GB}}}": "'/replicas/resources/limits/memory'",
    "replicas: {pod: {labels: {team: a b}}}": "'/replicas/pod/labels/team'",
    "warmSeed: {enabled: 'false'}": "'/warmSeed/enabled': got string, want boolean",
    "model: --help": "'/model'",
    "model: ''": "set `model`",
    "model: /models/a, revision: main": "`revision` is for a hub id",
    "image: {repository: ''}": "set `image.repository`",
    "fullnameOverride: qwen2.5": "set `fullnameOverride`",
    f"fullnameOverride: {'a' * 39}": "at most 38",
    "huggingFace: {token: a, existingSecret: b}": "not both",
    "env: {RFORK_FALBACK: 'false'}": "under `settings`",
    "env: {MC_MIN_RPC_PORT: '1'}": "the network policy",
    "replicas: {tensorParallel: 8, nodes: 3}": "(3) must divide",
    "replicas: {tensorParallel: 8, dataParallel: 19, nodes: 19}": "152 ranks",
    "replicas: {tensorParallel: 3, dataParallel: 2, nodes: 3}": "must divide the other",
    "replicas: {rollingUpdate: {maxSurge: 0%}}": "maxUnavailable must be at least 1",
    "settings: {wait_timeout: 1800}": "`replicas.startupSeconds` must exceed",
    "replicas: {args: [--tensor_parallel_size=2]}": "set `replicas.tensorParallel` instead",
    "replicas: {args: [--model-loader-extra-config.seeds=a]}": "set `settings` instead",
    "replicas: {args: [--port, '80']}": "use 8000",
    "replicas: {args: [--max-model-len 8192]}": "write --max-model-len=VALUE",
    "replicas: {pod: {labels: {app: x}}}": 'sets the label "app" itself',
    "replicas: {resources: {limits: {nvidia.com/gpu: 4}}}": 'sets the resource "nvidia.com/gpu" itself',
    "warmSeed: {enabled: true, checkpoint: false}": "would hold nothing",
    "warmSeed: {enabled: true, rdma: true}": "needs `rdma.enabled`",
    "valkey: {enabled: false}": "several planners need a store",
    "rdma: {enabled: true}": "set `rdma.resources`",
    "autoscaling: {enabled: true}": "set `autoscaling.prometheusUrl`",
    "autoscaling: {enabled: true, prometheusUrl: 'http://p'}": "set `monitoring.enabled`",
    SCALING + ", minReplicas: 9}": "is above",
    SCALING + ", minReplicas: 0}": "set `autoscaling.wakeQuery`",
}
AWKWARD = 'a: "b" #c $(HOME) $$ $x `id` {{ .Values }} \\n \n---\n é\U0001f600\t\''


@pytest.mark.parametrize("name", VARIANTS)
def test_the_chart_lints_and_helm_3_renders_the_same(name):
    for helm in ("helm", "helm3"):
        run(helm, "lint", "--strict", CHART, "--values=-", stdin=values_file(VARIANTS[name]))
    old, new = render(VARIANTS[name], helm="helm3"), variant(name)
    assert [o for o in old if o["kind"] != "Secret"] == [o for o in new if o["kind"] != "Secret"]


@pytest.mark.parametrize("values", BAD)
def test_a_wrong_value_is_named(values):
    with pytest.raises(Refused) as refusal:
        render(yaml.safe_load(f"{{{values}}}"))
    assert BAD[values] in str(refusal.value)


def test_text_reaches_the_programs_as_it_was_typed(tmp_path):
    folder = "/models/" + AWKWARD.replace("\n", "")
    values = {
        "model": folder,
        "env": {"NOTE": AWKWARD},
        "settings": {"weights_version": AWKWARD},
        "replicas": {"args": [AWKWARD, "null", ""], "pod": {"annotations": {"note": AWKWARD}}},
        "warmSeed": {"args": [AWKWARD]},
        "autoscaling": {"wakeQuery": AWKWARD},
    }
    manifests = render(merged(EXAMPLES["from-zero"], values))
    replica, seed = (
        Pod(manifests.pods[name], secrets_of(manifests), tmp_path) for name in ("replica", "warm-seed")
    )
    assert (replica.command[2], replica.command[-3:]) == (folder, [AWKWARD, "null", ""])
    assert (seed.command[1], seed.command[-1]) == (folder, AWKWARD)
    assert {pod.env[name] for pod in (replica, seed) for name in ("NOTE", "RFORK_WEIGHTS_VERSION")} == {
        AWKWARD
    }
    assert manifests.pods["replica"]["metadata"]["annotations"] == {"note": AWKWARD}
    assert manifests.one("ScaledObject")["spec"]["triggers"][1]["metadata"]["query"] == AWKWARD


def test_an_alerts_label_is_not_read_as_a_template(tmp_path):
    manifests = render({"monitoring": {"enabled": True, "alerts": {"labels": {"team": AWKWARD}}}})
    assert len(rules_of(manifests)) > 1
    query = 'count by (team) (ALERTS{alertname="RforkPlannerDown"})'
    check_queries(manifests, tmp_path, {}, [(10, query, {series("", {"team": AWKWARD}): 1})])


@pytest.mark.parametrize("release", ["true", "null", "y"])
def test_a_release_name_that_looks_like_a_number_or_a_boolean_stays_text(release, api_server, namespace):
    manifests = render(merged(VARIANTS["one-planner"], EXAMPLES["from-zero"]), release=release)
    for found in manifests:
        found["metadata"]["namespace"] = namespace
    api_server.apply(manifests, "--dry-run=server")
    assert manifests.one("Secret", release)["metadata"]["labels"]["app.kubernetes.io/instance"] == release


def test_with_existing_secrets_it_holds_none_and_renders_the_same_twice():
    manifests = render(EXAMPLES["gitops"])
    assert manifests == variant("gitops") and not manifests.of_kind("Secret")
