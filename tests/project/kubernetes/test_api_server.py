"""The chart, installed and upgraded by Helm on a real API server."""

import pytest

from testbed.kubernetes.chart import VARIANTS, Manifests, variant
from testbed.kubernetes.pods import secrets_of
from testbed.kubernetes.tools import MARKS, Refused

pytestmark = MARKS


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_installs(name, api_server, namespace):
    assert "STATUS: deployed" in api_server.upgrade(namespace, VARIANTS[name])
    # Helm lets an unknown field pass, and no CRD checks a pod.
    objects = [o | {"metadata": o["metadata"] | {"namespace": "default"}} for o in variant(name)]
    for component, pod in variant(name).pods.items():
        objects.append(
            {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": component}, "template": pod}
        )
    assert api_server.apply(objects, "--dry-run=server").count("(server dry run)") == len(objects)


def test_the_server_refuses_a_misspelt_field_of_a_custom_resource(api_server):
    scaled = variant("from-zero").one("ScaledObject")
    misspelt = scaled | {"metadata": {"name": "a"}, "spec": scaled["spec"] | {"cooldown": 1}}
    with pytest.raises(Refused, match="unknown field"):
        api_server.apply([misspelt], "--dry-run=server")


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_an_upgrade_keeps_the_secrets_the_pods_and_kedas_count(helm, api_server, namespace):
    def state():
        found = Manifests(api_server.get(namespace, "secret/qwen", "deployment/qwen-replica")["items"])
        return secrets_of(found), found.one("Deployment")["spec"]

    values = VARIANTS["from-zero"]
    api_server.upgrade(namespace, values, helm)
    api_server.kubectl("scale", f"--namespace={namespace}", "deployment/qwen-replica", "--replicas=5")
    secrets, replicas = state()
    assert len(set(secrets.values())) == 3 and replicas["replicas"] == 5
    for more in ({"planner": {"count": 3}}, {"existingSecret": "qwen"}):
        api_server.upgrade(namespace, values | more, helm)
        assert state() == (secrets, replicas)


def test_each_install_has_secrets_of_its_own():
    assert not set(secrets_of(variant("default")).values()) & set(secrets_of(variant("rdma")).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache-key": "\n"}, "it has no `cache-key`"),
        ({"cache-key": "a\n"}, "`cache-key` must differ from `token`"),
        ({"valkey-password": "c/d+"}, "goes into a URL"),
        ({"token": "new\nold"}, "move its second line to `token.previous`"),
    ],
)
def test_an_existing_secret_that_cannot_work_stops_the_install(change, message, api_server, namespace):
    keys = {"token": "a", "cache-key": "b", "valkey-password": "c"} | change
    literals = [f"--from-literal={key}={value}" for key, value in keys.items()]
    api_server.kubectl("create", "secret", "generic", "mine", f"--namespace={namespace}", *literals)
    with pytest.raises(Refused, match=message):
        api_server.upgrade(namespace, {"existingSecret": "mine", "monitoring": {"enabled": True}})
