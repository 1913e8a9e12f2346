"""Real `vllm serve`, whose workers are spawned processes."""

import socket

from rfork.http import Client
from rfork.security import Security
from tests.planner.processes import eventually, running_planner
from tests.under_vllm.checkpoints import without_weights

TOKEN = "a-secret-that-no-log-may-show"


def test_fallback_fork_and_sigterm(checkpoint, start_server, tmp_path):
    model, env = checkpoint("llama"), {"RFORK_TOKEN": TOKEN, "RFORK_WEIGHTS_VERSION": "v1"}
    with (
        running_planner(env={"RFORK_TOKEN": TOKEN}) as planner,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        config = {"planner": planner.url, "stall_timeout": 3, "heartbeat_interval": 600}
        never_answers = {"seeds": f"127.0.0.1:{silent.getsockname()[1]}"}
        first = start_server(
            model, env=env, load_format="rfork", model_loader_extra_config=config | never_answers
        )
        answer = first.complete()
        assert "source=storage reason=stalled" in first.output

        empty = without_weights(model, tmp_path / "empty")
        second = start_server(empty, env=env, load_format="rfork", model_loader_extra_config=config)
        assert second.complete() == answer
        assert "source=peer transport=stream" in second.output
        assert TOKEN not in first.output + second.output

        def seeds():
            response = Client(Security(TOKEN), 5).request("GET", planner.url, "/metrics")
            return response.checked().decode()

        assert "rfork_planner_seeds 2.0" in seeds()
        first.terminate()
        # Long before its announcement would expire.
        eventually(lambda: "rfork_planner_seeds 1.0" in seeds())
