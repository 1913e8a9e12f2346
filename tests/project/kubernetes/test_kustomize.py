"""The kustomize example, against the chart that it is rendered from and a real API server."""

import os
import re
import shutil
from unittest import mock

import pytest

from rfork import Settings
from testbed import ROOT, VERSION
from testbed.kubernetes.chart import Manifests
from testbed.kubernetes.pods import Pod, secrets_of
from testbed.kubernetes.tools import MARKS, run

pytestmark = MARKS

FOLDER = ROOT / "examples/kubernetes"
SECRETS = "token=a\nvalkey-password=b\n"


def built(folder, scratch, secrets, *, components=True, namespace="rfork"):
    shutil.copytree(folder, scratch)
    (scratch / "secrets.env").write_text(secrets)
    text = (scratch / "kustomization.yaml").read_text().replace("namespace: rfork", f"namespace: {namespace}")
    (scratch / "kustomization.yaml").write_text(
        text if components else re.sub(r"components:\n(  .*\n)+", "", text)
    )
    return Manifests.parse(run("kubectl", "kustomize", scratch))


def test_the_kustomize_manifests_equal_the_charts_output(tmp_path):
    run(FOLDER / "render.sh", tmp_path)
    rendered = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.yaml")]
    assert len(rendered) == 5
    for path in rendered:
        assert (FOLDER / path).read_text() == (tmp_path / path).read_text(), "run `make kustomize`"


@pytest.mark.parametrize(("components", "cache_key"), [(True, "c"), (False, None)])
def test_a_replica_gets_the_model_the_image_and_the_secrets(
    components, cache_key, tmp_path, api_server, namespace
):
    secrets = SECRETS + (f"cache-key={cache_key}\n" if cache_key else "")
    manifests = built(FOLDER, tmp_path / "example", secrets, components=components, namespace=namespace)
    api_server.apply([o for o in manifests if o["kind"] != "Namespace"], "--dry-run=server")
    variables = manifests.one("ConfigMap")
    pod = Pod(manifests.pods["replica"], secrets_of(manifests), tmp_path, given=variables["data"])
    with mock.patch.dict(os.environ, pod.env):
        settings = Settings.resolve()
        assert (settings.security.token, settings.cache_key) == ("a", cache_key)
    assert settings.planner == ("http://rfork-planner:1223" if components else None)
    assert len(manifests.pods) == (4 if components else 1)
    assert (
        pod.command[2] == "Qwen/Qwen3-8B"
        and pod.container["image"] == "registry.example.com/rfork:" + VERSION
    )
    assert pod.container["envFrom"] == [{"configMapRef": {"name": variables["metadata"]["name"]}}]


def test_kustomize_applies_over_the_released_example_and_orphans_nothing(tmp_path, api_server):
    def names(manifests):
        return {(o["kind"], o["metadata"]["name"]) for o in manifests if o["kind"] != "ConfigMap"}

    old = Manifests.parse((ROOT / "tests/saved/kustomize-example.yaml").read_text())
    new = built(FOLDER, tmp_path / "new", SECRETS)
    api_server.apply(old)
    api_server.apply(new)
    assert names(old) <= names(new)
