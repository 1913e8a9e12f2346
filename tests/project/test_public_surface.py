"""The names, settings, flags, routes and metrics that the last release documented still exist, and mean the same."""

import json
import subprocess
import sys
import tomllib

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed import ROOT, cli, surface
from testbed.planner.processes import running_planner
from testbed.processes import clean_environment, eventually

RELEASED = json.loads((ROOT / "tests/saved/public-surface.json").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Only rfork makes these, from private parts.
NO_PUBLIC_CONSTRUCTOR = {"rfork:Seed", "rfork:PublishedVersion"}


@pytest.mark.parametrize("path", [path for path in RELEASED["names"] if ".vllm" not in path])
def test_a_documented_name_keeps_its_arguments_and_members(path):
    was, now = RELEASED["names"][path], surface.describe(path)
    assert list(surface.breaks(was, now, has_constructor=path not in NO_PUBLIC_CONSTRUCTOR)) == []


def test_entry_points_and_extras_are_kept():
    groups = {"scripts": PROJECT["scripts"], **PROJECT["entry-points"]}
    entry_points = {
        f"{group}:{name}": path for group, named in groups.items() for name, path in named.items()
    }
    assert RELEASED["entry_points"].items() <= entry_points.items()
    assert set(RELEASED["extras"]) <= PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    program, *words = command.split()
    assert RELEASED["flags"][command].items() <= surface.flags(PROJECT["scripts"][program], *words).items()


@pytest.mark.slow
def test_variables_still_stand_for_the_warm_seeds_flags(tmp_path):
    for variable in RELEASED["seed_variables"]:
        command = [sys.executable, "-m", "seed_server.seed.main", tmp_path]
        env = clean_environment({variable: "nonsense"})
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 2
        assert variable.removeprefix("RFORK_").lower() in done.stderr.lower().replace("-", "_")


def test_each_setting_and_variable_means_what_it_did(tmp_path):
    (tmp_path / "token_file").write_text("a-token")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    pem = subprocess.run([*command.split(), "-keyout", "-"], capture_output=True, check=True, timeout=60)
    (tmp_path / "tls_cert").write_bytes(pem.stdout)
    assert RELEASED["defaults"].items() <= surface.resolve({}, {}).items()
    for case in json.loads(json.dumps(RELEASED["settings"]).replace("$FILES", str(tmp_path))):
        expected = (RELEASED["defaults"] | case["changes"]).items()
        assert expected <= surface.resolve(case["beside"] | {case["key"]: case["value"]}, {}).items()
        assert expected <= surface.resolve(case["beside"], {case["variable"]: case["value"]}).items()


def statuses(routes, url, **query):
    with httpx.Client(base_url=url, params=query, timeout=30, trust_env=False) as client:
        return {route: client.request(*route.split()).status_code for route in routes}


def metrics(url):
    """Each metric's name with its type, and with each of its labels."""
    found = set()
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text):
        found.add(f"{family.name} {family.type}")
        found |= {f"{sample.name} {label}" for sample in family.samples for label in sample.labels}
    return found


def test_a_seed_keeps_its_routes_and_metrics():
    with cli.load("model"), cli.load("model") as seed:
        assert set(RELEASED["seed_metrics"]) - metrics(seed.url) == set()
        assert statuses(RELEASED["seed_routes"], seed.url, seed_key=seed.key) == RELEASED["seed_routes"]


def test_the_planner_keeps_its_routes_and_metrics():
    with running_planner() as planner:
        assert statuses(RELEASED["planner_routes"], planner.url) == RELEASED["planner_routes"]
        with cli.load("model", planner=planner.url, host="127.0.0.1"):
            eventually(lambda: set(RELEASED["planner_metrics"]) <= metrics(planner.url))
