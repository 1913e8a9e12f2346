"""Real `vllm serve`, whose workers are spawned processes, with rfork from the checkout or installed as users do."""

import socket

import pytest

from rfork.net.client import Client
from rfork.net.security import Security
from testbed.planner.processes import running_planner
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.installs import git_url_of, install, wheel_of

TOKEN = "a-secret-that-no-log-may-show"


@pytest.mark.parametrize(
    "packages",
    [
        pytest.param([None], id="checkout", marks=pytest.mark.smoke),
        pytest.param([wheel_of, git_url_of], id="installed"),
    ],
)
def test_fallback_fork_and_sigterm(packages, checkpoint, start_server, tmp_path):
    model, env = checkpoint("llama"), {"RFORK_TOKEN": TOKEN, "RFORK_WEIGHTS_VERSION": "v1"}
    empty = without_weights(model, tmp_path / "empty")
    with (
        running_planner(env={"RFORK_TOKEN": TOKEN}) as planner,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):

        def serve(folder, python=None, **settings):
            config = {"planner": planner.url, "stall_timeout": 3, "heartbeat_interval": 600} | settings
            return start_server(
                folder, env=env, python=python, load_format="rfork", model_loader_extra_config=config
            )

        def offers():
            metrics = Client(Security(TOKEN), 5).request("GET", planner.url, "/metrics").checked().decode()
            return float(metrics.partition('rfork_planner_offers{state="complete"}')[2].split()[0])

        first = serve(model, seeds=f"127.0.0.1:{silent.getsockname()[1]}")
        pythons = [package and install(package, tmp_path / package.__name__) for package in packages]
        answer = first.complete()
        assert "source=storage reason=stalled" in first.output
        assert TOKEN not in first.output

        for replica in [serve(empty, python) for python in pythons]:
            assert replica.complete() == answer
            assert "source=peer transport=stream" in replica.output
            assert TOKEN not in replica.output

        assert offers() == len(packages) + 1
        first.terminate()
        # Long before its announcement would expire, and with the other seeds of this host left alone.
        assert offers() == len(packages)
