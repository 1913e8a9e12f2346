import os
import subprocess
import sys
from pathlib import Path

import pytest

from rfork.discovery.local import local_records
from testbed import ROOT
from testbed.processes import free_port
from testbed.warm_seed import checkpoints

SCRIPT = ROOT / "examples/warm_cluster.sh"

pytestmark = pytest.mark.full


def run(*arguments):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PLANNER_PORT": str(free_port())}
    return subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True, timeout=200)


def test_the_second_seed_fills_itself_from_the_first_and_all_stop(tmp_path):
    done = run(checkpoints.sharded(tmp_path / "a model"), "rfork", "explain")
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count(": read storage in"), done.stdout.count(": forked 4.00 MiB")) == (1, 1)
    assert local_records() == []


def test_a_bad_model_ends_the_warm_cluster_example(tmp_path):
    done = run(tmp_path)
    assert done.returncode == 1 and "has no *.safetensors" in done.stderr
