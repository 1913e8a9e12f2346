"""A few rounds of `make chaos`, which is too long for CI and would otherwise fall behind the code."""

import re
import subprocess
import sys

import pytest

from testbed import ROOT


@pytest.mark.full
@pytest.mark.timeout(300)
def test_loads_under_random_faults_end_with_the_right_bytes(tmp_path):
    flags = "--loads", "20", "--transports", "stream", "--logs", tmp_path
    command = sys.executable, "-m", "benchmarks.chaos", *flags
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    # Reads of storage are left to the benchmark: on a busy machine, a sound peer can outlast the short stall limit.
    assert re.search(r"loads: 0 wrong, 0 hung, 0 failed, \d+ stampedes, 0 leaked", run.stdout), (
        run.stdout + run.stderr
    )
    assert set(re.findall(r"^\| (\w+), from", run.stdout, re.MULTILINE)) == {
        "weights",
        "caches",
        "checkpoint",
    }
