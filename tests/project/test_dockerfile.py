"""The step of the Dockerfile that installs rfork, run by a shell beside a `uv` that notes what it is asked."""

import re
import subprocess
import tomllib

import pytest

from testbed import ROOT

UV = """#!/bin/sh
if [ "$2" = list ]; then printf 'mooncake-transfer-engine-cuda13==0.3.14\\nnixl-cu13==1.5.2\\n'; else echo "$@"; fi
"""
INSTALL = "pip install --system --no-cache SOURCE[hub{}]"


@pytest.mark.parametrize(
    ("engine", "calls"),
    [
        ("", [INSTALL.format("")]),
        ("nixl", [INSTALL.format(",nixl")]),
        (
            "mooncake-efa",
            ["pip uninstall --system mooncake-transfer-engine-cuda13", INSTALL.format(",mooncake-efa")],
        ),
    ],
)
def test_the_image_replaces_its_bases_mooncake_without_pip(engine, calls, tmp_path):
    text = (ROOT / "examples/kubernetes/Dockerfile").read_text().replace("\\\n", "")
    [step] = (line for line in re.findall("^RUN (.*)", text, re.MULTILINE) if "/tmp/source" in line)
    (tmp_path / "uv").write_text(UV)
    (tmp_path / "uv").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "ENGINE": engine, "EXTRAS": "hub"}
    command = ["sh", "-c", step.replace("/tmp/source", "SOURCE")]
    done = subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=30
    )
    assert done.stdout.splitlines() == calls
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert not engine or engine in extras
