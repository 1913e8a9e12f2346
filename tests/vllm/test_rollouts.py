"""A rollout on a fleet of `vllm serve` under a steady stream of requests."""

import contextlib
from urllib.parse import unquote

import httpx
import pytest
import torch

import rfork
from testbed import cli
from testbed.planner.processes import running_planner
from testbed.real_vllm import checkpoints
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.servers import ForkedServer
from testbed.real_vllm.traffic import OPTIONS, Traffic, fresh_answer
from testbed.updates import TOKEN


@pytest.fixture
def planner(_a_host_of_its_own, monkeypatch):
    with running_planner(env={"RFORK_TOKEN": TOKEN}) as started:
        monkeypatch.setenv("RFORK_TOKEN", TOKEN)
        monkeypatch.setenv("RFORK_PLANNER", started.url)
        yield started


@pytest.fixture
def serve(_launch, planner, tmp_path_factory):
    """Each replica is as on a host of its own, so that only the planner tells of the others."""

    def launch(model, name):
        env = {"RFORK_TOKEN": TOKEN, "RFORK_PLANNER": planner.url, "RFORK_UPDATES": "true"}
        env["TMPDIR"] = tmp_path_factory.mktemp("pod")
        return _launch(ForkedServer, model, env=env, load_format="rfork", served_model_name=name, **OPTIONS)

    return launch


@pytest.mark.timeout(600)
def test_a_rollout_of_one_model_lasts_until_it_is_rolled_back(checkpoint, serve, planner):
    base, tuned, other = (str(checkpoint("llama", seed=seed)) for seed in range(3))
    first, second, legal = serve(base, "chat"), serve(base, "chat"), serve(other, "legal")
    fresh = {}
    for model in (base, tuned, other):
        with Instance(model, **OPTIONS) as instance:
            fresh[model] = fresh_answer(instance)

    with contextlib.ExitStack() as stack:
        traffic = {}

        def send_traffic_to(server):
            traffic[server] = stack.enter_context(Traffic(server, pause=0.2))
            return server

        def answers(*servers):
            return [traffic[server].next() for server in servers]

        for server in (first, second, legal):
            send_traffic_to(server)
        ambiguous = cli.run("update", tuned)
        assert ambiguous.returncode and "`chat`, `legal`" in ambiguous.output
        assert answers(first, second, legal) == [fresh[base], fresh[base], fresh[other]]

        done = cli.run("update", tuned, "--served-name", "chat")
        assert done.returncode == 0, done.output
        assert answers(first, second) == [fresh[tuned]] * 2

        added = send_traffic_to(serve(base, "chat"))
        traffic[second].stop()
        second.close()
        planner.restart()
        restarted = send_traffic_to(serve(base, "chat"))
        assert answers(first, added, restarted) == [fresh[tuned]] * 3
        assert {*traffic[added].versions, *traffic[restarted].versions} == {tuned}
        assert "loading the group's target" in added.output

        undone = cli.run("rollback")
        assert undone.returncode == 0, undone.output
        assert answers(first, added, restarted, legal) == [fresh[base]] * 3 + [fresh[other]]

    assert set(traffic[legal].versions) == {other}
    for each in traffic.values():
        assert not each.failures
        assert each.answers == [fresh[version] for version in each.versions]


def test_a_version_that_overflows_is_undone_before_a_request_sees_it(checkpoint, serve):
    base = checkpoint("llama")
    server, weights = serve(base, "chat"), checkpoints.llama_tensors(1)
    weights["lm_head.weight"] = torch.full_like(weights["lm_head.weight"], 3e38)
    with Traffic(server) as traffic, rfork.publish(weights, "policy", 1) as version:
        before = traffic.next()
        (result,) = rfork.update(version)
        assert not result.ok and "probe was not finite; the old version was restored" in result.detail
        assert traffic.next() == before
    assert all(answer == before for answer in traffic.answers) and set(traffic.versions) == {str(base)}


def test_weights_only_keeps_the_running_chat_template(checkpoint, serve, tmp_path):
    tuned = checkpoints.llama(tmp_path / "tuned", seed=1)
    (tuned / "chat_template.jinja").write_text("{{ messages[0].content }}")
    server = serve(checkpoint("llama"), "chat").wait_ready()
    refused = cli.run("update", tuned)
    assert (
        refused.returncode == 1 and "chat template" in refused.output and "--weights-only" in refused.output
    )
    assert cli.run("update", tuned, "--weights-only").returncode == 0
    assert server.request(prompt="t5", max_tokens=1).headers["X-Weights-Version"] == str(tuned)


def test_streams_and_lists_name_the_version_too(serve, tmp_path):
    model = checkpoints.llama(tmp_path / "модель")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with httpx.Client(base_url=serve(model, "chat").wait_ready().url, trust_env=False) as client:
        streamed = {"stream": True, "max_tokens": 4}
        streams = [
            client.post("/v1/completions", json=streamed | {"prompt": "t5"}),
            client.post(
                "/v1/chat/completions", json=streamed | {"messages": [{"role": "user", "content": "t5"}]}
            ),
        ]
        assert all(response.text.endswith("[DONE]\n\n") for response in streams)
        for response in (*streams, client.get("/v1/models")):
            assert unquote(response.headers["X-Weights-Version"]) == str(model)
