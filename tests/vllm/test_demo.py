"""examples/demo.py, as `make demo` runs it."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from testbed import ROOT
from testbed.processes import eventually


@contextmanager
def running_demo(*arguments):
    """Also checks that it removes its folder."""
    before = set(Path("/tmp").glob("rfork-demo-*"))
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/demo.py", *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        yield process
        process.terminate()
    assert set(Path("/tmp").glob("rfork-demo-*")) == before


@pytest.mark.timeout(900)
def test_the_demo_forks_weights_and_caches_and_draws_both_timelines(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text("t1 t17 t230")
    with running_demo(model) as demo:
        output = demo.communicate(timeout=880)[0]
    assert demo.returncode == 0, output
    assert "source=peer transport=mooncake" in output and "The answers agree" in output
    assert "compiled: miss" in output and "compiled: hit, from a peer" in output
    rows = {words[0]: words for words in map(str.split, output.splitlines()) if words}
    for stage in ("imports", "config", "weights", "compilation", "warm_up", "server", "total"):
        assert rows[stage].count("s") == 2, output


def test_ctrl_c_leaves_nothing_behind():
    with running_demo() as demo:
        assert any("reads storage" in line for line in demo.stdout)
        started = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 130
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started))
    assert len(started) > 1
