"""The chart's variants, and what Helm renders from them."""

import functools
import json

import yaml

from testbed import ROOT
from testbed.kubernetes.tools import run

CHART = ROOT / "charts/rfork"
REQUIRED = {"model": "Qwen/Qwen3-8B", "image": {"repository": "registry.example.com:5000/rfork"}}
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(CHART.glob("examples/*.yaml"))}
SERVICES_ONLY = EXAMPLES.pop("services-only")
"""It has no replica, so it is none of the variants, and combines with no example."""


def merged(*layers):
    result = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


_POD = {
    "labels": {"team": "true"},
    "annotations": {"example.com/owner": "a: b"},
    "nodeSelector": {"pool": "7"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "runtimeClassName": "nvidia",
    "securityContext": {"fsGroup": 2000},
}
_EVERY_OTHER_VALUE = {
    "revision": "v1.10",
    "image": {"tag": f"1.10@sha256:{'0' * 64}", "pullSecrets": ["registry"]},
    "settings": {
        "max_rate": 1250000000,
        "fallback": False,
        "caches": False,
        "stall_timeout": 2.5,
        "weights_version": "1.10",
        "storage_config": {"concurrency": 16},
    },
    "env": {"NCCL_SOCKET_IFNAME": "net1", "VLLM_API_KEY": {"secretKeyRef": {"name": "api", "key": "key"}}},
    "envFrom": [{"secretRef": {"name": "aws"}}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "serviceAccountName": "reader",
    "initContainers": [{"name": "fetch", "image": "fetch:1"}],
    "replicas": {
        "dataParallel": 2,
        "nodes": 4,
        "args": ["--max-model-len=8192", "--served-model-name", "qwen"],
        "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "50%"},
        "disruptionBudget": {"maxUnavailable": "25%"},
        "service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}},
        "pod": _POD,
    },
    "warmSeed": {
        "mirror": True,
        "rdma": True,
        "args": ["--max-memory=20GiB"],
        "image": "seed:1",
        "pod": _POD,
    },
    "planner": {"existingStoreSecret": "redis", "pod": _POD},
    "networkPolicy": {"apiFrom": [{"podSelector": {"matchLabels": {"app": "gateway"}}}]},
    "monitoring": {"labels": {"release": "prometheus"}},
    "autoscaling": {
        "authenticationRef": "prometheus",
        "triggers": [{"type": "cron", "metadata": {"start": "0 8 * * *", "desiredReplicas": "2"}}],
    },
}
VARIANTS = {
    "default": {},
    **EXAMPLES,
    "everything": merged(*EXAMPLES.values(), _EVERY_OTHER_VALUE),
    "replicas-alone": {
        "replicas": {"gpuResource": "", "resources": None, "disruptionBudget": {"enabled": False}},
        "planner": {"enabled": False},
        "networkPolicy": {"enabled": False},
    },
    "one-planner": {
        "huggingFace": {"token": "hf_example\n"},
        "replicas": {"tensorParallel": 8, "dataParallel": 2},
        "planner": {"count": 1},
        "valkey": {"enabled": False},
        "warmSeed": {"enabled": True, "checkpoint": False, "mirror": True},
    },
}


class Manifests(list):
    """Kubernetes objects."""

    @classmethod
    def parse(cls, text):
        return cls(filter(None, yaml.load_all(text, yaml.CSafeLoader)))

    def of_kind(self, kind):
        return [found for found in self if found["kind"] == kind]

    def one(self, kind, name=None):
        (found,) = (found for found in self.of_kind(kind) if name in (None, found["metadata"]["name"]))
        return found

    @property
    def pods(self):
        """Pod templates, by the end of their label `app`: replica, worker, warm-seed, planner and valkey."""
        templates = [found["spec"]["template"] for found in self.of_kind("Deployment")]
        for found in self.of_kind("LeaderWorkerSet"):
            group = found["spec"]["leaderWorkerTemplate"]
            templates += [group["leaderTemplate"], group["workerTemplate"]]
        return {pod["metadata"]["labels"]["app"].partition("-")[2]: pod for pod in templates}


def values_file(values):
    return json.dumps(merged(REQUIRED, values), ensure_ascii=False)


def render(values, *, release="qwen", helm="helm"):
    """With REQUIRED under `values`. Raises Refused."""
    text = run(helm, "template", release, CHART, "--namespace=ml", "--values=-", stdin=values_file(values))
    return Manifests.parse(text)


@functools.cache
def variant(name):
    return render(VARIANTS[name])
