"""The Kubernetes example, against rfork's own settings and ports, and against a real API server."""

import shutil
import subprocess

import pytest
import yaml

from rfork import Settings
from rfork.swarm.node import PORTS_A_RANK
from testbed import ROOT

FOLDER = ROOT / "examples/kubernetes"
DOCUMENTS = [document for path in FOLDER.rglob("*.yaml") for document in yaml.safe_load_all(path.read_text())]
VARIABLES = dict(
    literal.split("=", 1)
    for document in DOCUMENTS
    for generator in document.get("configMapGenerator", ())
    for literal in generator["literals"]
)


def named(kind, name):
    (found,) = (d for d in DOCUMENTS if d["kind"] == kind and d["metadata"]["name"] == name)
    return found["spec"]


def test_its_variables_are_settings_that_lead_to_its_services(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    given = {name[6:].lower(): value for name, value in VARIABLES.items() if name.startswith("RFORK_")}
    settings = Settings.resolve(given | {"token_file": tmp_path / "token"})
    seeds, planner = named("Service", "rfork-seeds"), named("Service", "rfork-planner")
    assert settings.seeds == (f"dns://rfork-seeds:{settings.listen_port}",)
    assert (seeds["clusterIP"], seeds["publishNotReadyAddresses"]) == ("None", True)
    assert settings.planner == f"http://rfork-planner:{planner['ports'][0]['port']}"


def test_only_seeds_reach_the_engines_and_they_reach_every_port():
    first, (low, high) = int(VARIABLES["RFORK_LISTEN_PORT"]), VARIABLES["UCX_TCP_PORT_RANGE"].split("-")
    engines = {*range(15000, 17001), *range(int(low), int(high) + 1)}
    policy = named("NetworkPolicy", "rfork-seeds")
    of_seeds, *of_others = (
        {port for span in rule["ports"] for port in range(span["port"], span["endPort"] + 1)}
        for rule in policy["ingress"]
    )
    assert policy["ingress"][0]["from"] == [{"podSelector": policy["podSelector"]}]
    assert of_seeds >= engines | set(range(first, first + 8 * PORTS_A_RANK))
    assert not any(ports & engines for ports in of_others)


@pytest.mark.full
@pytest.mark.skipif(
    not all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl"))),
    reason="etcd, kube-apiserver and kubectl are not all on PATH",
)
def test_a_real_api_server_accepts_it():
    done = subprocess.run([FOLDER / "validate.sh"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "deployment.apps/rfork-planner created (server dry run)" in done.stdout
