"""Real `vllm serve`, with none of the short cuts that the other tests take."""

import json
import re
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from rfork.net.client import Client
from rfork.net.security import Security
from rfork.report import Report
from testbed.cli import lines_with, run, scrape, value
from testbed.planner.processes import running_planner
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.processes import environment
from testbed.real_vllm.servers import Server

TOKEN = "a-secret-that-no-log-may-show"
CLOCK_TICK = 0.02


def assert_the_timeline_covers_the_start(report_dir, before, launched, ready):
    (file,) = report_dir.iterdir()
    report = Report.model_validate_json(file.read_bytes())
    timeline = report.timeline
    assert {"imports", "config", "device", "weights", "warm_up", "server"} <= timeline.stages.keys()
    assert timeline.ready and before - CLOCK_TICK < timeline.started_at < launched + CLOCK_TICK
    assert sum(timeline.stages.values()) == pytest.approx(timeline.seconds)
    assert timeline.started_at + timeline.seconds < ready
    assert sum(report.phases.values()) == pytest.approx(report.seconds)
    assert report.seconds <= timeline.stages["weights"]
    return timeline


def forks_of(pid):
    """A new interpreter would have its stack at another random address."""

    def stack(process):
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[25]

    parent = psutil.Process(pid)
    return [child.name() for child in parent.children(recursive=True) if stack(child) == stack(parent)]


@pytest.mark.smoke
def test_vllm_serve_falls_back_then_forks_and_stops_on_sigterm(checkpoint, start_server, tmp_path):
    model, env = checkpoint("llama"), {"RFORK_TOKEN": TOKEN, "RFORK_WEIGHTS_VERSION": "v1"}
    empty = without_weights(model, tmp_path / "empty")
    with (
        running_planner(env={"RFORK_TOKEN": TOKEN}) as planner,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):

        def serve(folder, **settings):
            config = {"planner": planner.url, "stall_timeout": 3, "heartbeat_interval": 600} | settings
            return start_server(folder, env=env, load_format="rfork", model_loader_extra_config=config)

        def seeds():
            metrics = Client(Security(TOKEN), 5).request("GET", planner.url, "/metrics").checked().decode()
            return float(metrics.partition("\nrfork_planner_seeds ")[2].split()[0])

        reports, before = tmp_path / "reports", time.time()
        first = serve(model, seeds=f"127.0.0.1:{silent.getsockname()[1]}", report_dir=str(reports))
        launched = time.time()
        answer = first.complete()
        assert "source=storage reason=stalled" in first.output
        assert TOKEN not in first.output
        timeline = assert_the_timeline_covers_the_start(reports, before, launched, time.time())
        samples = scrape(re.search(r"seeding .* at (\S+)", first.output)[1], TOKEN)
        for stage, seconds in timeline.stages.items():
            assert value(samples, "rfork_start_seconds", stage=stage) == seconds
        assert [name[:12] for name in forks_of(first.pid)] == ["VLLM::Engine", "VLLM::Worker"]

        replica = serve(empty)
        assert replica.complete() == answer
        assert "source=peer transport=stream" in replica.output
        assert TOKEN not in replica.output

        assert seeds() == 2
        first.stop()
        # Long before its announcement would expire, and with the other seeds of this host left alone.
        assert seeds() == 1
        asking = {"RFORK_TOKEN": TOKEN, "RFORK_PLANNER": planner.url}
        listed = json.loads(run("status", "--json", env=asking).stdout)
        assert (len(listed["seeds"]), listed["failures"], listed["not_listening"]) == (1, [], [])
        story = run("explain", model, "--planner", env=asking)
        assert all(lines_with(story, words) for words in ("why stalled", "not seeding withdrawn", "warm_up"))


@pytest.mark.parametrize(
    ("options", "env", "forked"),
    [
        ({"data_parallel_size": 2, "api_server_count": 1}, {}, 5),
        ({"distributed_executor_backend": "uni"}, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, 1),
    ],
    ids=["data-parallel", "engine-runs-the-model"],
)
def test_each_executor_imports_vllm_once(options, env, forked, checkpoint, start_server):
    server = start_server(checkpoint("llama"), env=env, load_format="rfork", **options)
    assert server.complete()
    assert [name[:6] for name in forks_of(server.pid)] == ["VLLM::"] * forked


class Launched(Server):
    """As llm-d's launcher starts a server: it imports vLLM once, and forks each from itself."""

    LAUNCHER = """
import multiprocessing, os, sys
from vllm.entrypoints.cli.main import main
import vllm.entrypoints.cli.serve, vllm.v1.executor.multiproc_executor as executor

executor.get_mp_context = lambda: multiprocessing.get_context("fork")
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
multiprocessing.get_context("fork").Process(target=main).start()
"""

    def _launch(self, arguments):
        self.spawn(
            [sys.executable, "-c", self.LAUNCHER, *arguments], cwd=self.scratch, env=environment(self._env)
        )


@pytest.mark.timeout(600)
def test_a_worker_has_the_same_caches_however_it_was_started(checkpoint, _launch, tmp_path):
    def start(kind, name, **env):
        # vLLM then works out its whole key, and compiles nothing.
        env |= {"TORCH_COMPILE_DISABLE": 0, "VLLM_CPU_CI_ENV": 1, "VLLM_USE_MEGA_AOT_ARTIFACT": 1}
        env |= {"RFORK_REPORT_DIR": tmp_path / name}
        server = _launch(
            kind, checkpoint("llama"), env=env, load_format="rfork", enforce_eager=False
        ).wait_ready()
        return server, Report.model_validate_json(next((tmp_path / name).iterdir()).read_bytes())

    spawned, report = start(Server, "spawned", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    assert forks_of(spawned.pid) == []
    assert "imports" in [saving.name for saving in report.timeline.savings]
    for kind in (Server, Launched):
        _, report = start(kind, kind.__name__)
        assert (report.source, report.caches["compiled"].source) == ("peer", "peer"), report.caches
        assert kind is Launched or "imports" not in [saving.name for saving in report.timeline.savings]
