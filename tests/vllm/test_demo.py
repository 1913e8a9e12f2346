"""examples/demo.py, as `make demo` runs it."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from testbed import ROOT
from testbed.processes import eventually


@pytest.fixture
def demo():
    """Also checks that it removes its folder."""
    before = set(Path("/tmp").glob("rfork-demo-*"))
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/demo.py"], stdout=subprocess.PIPE, text=True
    ) as process:
        yield process
        process.terminate()
    assert set(Path("/tmp").glob("rfork-demo-*")) == before


def test_it_forks_over_mooncake_and_the_answers_agree(demo):
    output = demo.communicate(timeout=280)[0]
    assert demo.returncode == 0, output
    assert "source=peer transport=mooncake" in output and "The answers agree" in output
    assert output.count("Paris") == 2


def test_ctrl_c_leaves_nothing_behind(demo):
    assert any("reads storage" in line for line in demo.stdout)
    started = psutil.Process(demo.pid).children(recursive=True)
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 130
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started))
    assert len(started) > 1
