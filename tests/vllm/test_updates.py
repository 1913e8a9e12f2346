"""Live updates of `vllm serve` under a steady stream of requests, against fresh loads by the default loader."""

import functools
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import rfork
from testbed import ROOT, cli
from testbed.processes import eventually
from testbed.real_vllm import checkpoints, options
from testbed.real_vllm.forks import assert_forked, status
from testbed.real_vllm.instances import CompiledInstance, Instance
from testbed.real_vllm.servers import ForkedServer
from testbed.real_vllm.traffic import OPTIONS, Traffic, fresh_answer
from testbed.real_vllm.workers import model_for_updates
from testbed.updates import TOKEN

UPDATES = {"load_format": "rfork", "model_loader_extra_config": {"updates": True}}
POISON = 77.0


@pytest.fixture(autouse=True)
def _on_the_servers_host(_a_host_of_its_own, host_tmpdir, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(host_tmpdir))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("RFORK_TOKEN", TOKEN)


@pytest.fixture
def serve(_launch):
    def launch(model, env=None, **kwargs):
        return _launch(
            ForkedServer, model, env={"RFORK_TOKEN": TOKEN} | (env or {}), **UPDATES | OPTIONS | kwargs
        )

    return launch


@functools.cache
def fresh(model, **kwargs):
    with Instance(model, **OPTIONS, **kwargs) as instance:
        return fresh_answer(instance)


def update(model):
    (result,) = rfork.update(model)
    assert result.state == "updated", result
    return result


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def walk(traffic, old, new, before, after):
    """There and back, by folder and by publishing."""
    assert traffic.next() == before != after
    update(new)
    assert traffic.next() == after
    with rfork.publish(weights_of(old), "policy", "old") as version:
        update(version)
    assert traffic.next() == before
    assert all(answer in (before, after) for answer in traffic.answers)


@pytest.mark.parametrize("kind", ["tied", "moe", "w8a8", "gptq", "mla"])
def test_an_update_and_a_rollback_equal_fresh_loads(kind, checkpoint, serve):
    old, new, kwargs = checkpoint(kind), checkpoint(kind, seed=1), options.KINDS[kind]
    server = serve(old, **kwargs, **options.INT4_KERNEL if kind == "gptq" else {})
    before, after = fresh(old, **kwargs), fresh(new, **kwargs)
    with Traffic(server) as traffic:
        walk(traffic, old, new, before, after)


@pytest.mark.timeout(900)
def test_compiled_graphs_stay_valid(checkpoint, serve, _launch, tmp_path):
    old, new, env = checkpoint("llama"), checkpoint("llama", seed=1), {"VLLM_CACHE_ROOT": tmp_path / "cache"}
    server = serve(old, env, like=CompiledInstance, enforce_eager=False).wait_ready(600)
    with _launch(CompiledInstance, new, env=env, **OPTIONS) as default:
        after = fresh_answer(default)
    with Traffic(server) as traffic:
        walk(traffic, old, new, traffic.next(), after)
    assert "caches source=origin" in server.output


def with_a_rank_that_fails():
    """The last rank fails halfway through a version that holds POISON, and for good after -POISON."""
    from vllm.distributed import get_tp_group
    from vllm.model_executor.models.llama import LlamaForCausalLM

    original, doomed = LlamaForCausalLM.load_weights, []

    def checked(weights):
        for name, tensor in weights:
            if name == "model.layers.1.self_attn.q_proj.weight" and get_tp_group().is_last_rank:
                doomed.extend([name] if tensor[0, 0] == -POISON else [])
                if doomed or tensor[0, 0] == POISON:
                    raise RuntimeError("poisoned")
            yield name, tensor

    LlamaForCausalLM.load_weights = lambda model, weights: original(model, checked(weights))


def poisoned(folder, value):
    weights = {name: tensor.clone() for name, tensor in weights_of(folder).items()}
    weights["model.layers.1.self_attn.q_proj.weight"][0, 0] = value
    return weights


def test_two_ranks_change_restore_and_stop_together(checkpoint, serve):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    server = serve(old, prepare=with_a_rank_that_fails, **options.TP2)
    before, after = fresh(old, **options.TP2), fresh(new, **options.TP2)
    with Traffic(server) as traffic:
        walk(traffic, old, new, before, after)
        with rfork.publish(poisoned(new, POISON), "policy", "bad") as version:
            (result,) = rfork.update(version)
        assert result.reason == "apply_failed" and re.search("rank 1.*poisoned.*restored", result.detail)
        assert traffic.next() == before
        with rfork.publish(poisoned(new, -POISON), "policy", "worse") as version:
            assert not rfork.update(version)[0].ok
        server.wait_exit(120)
    assert "so as not to serve a mixture" in server.output
    assert all(answer in (before, after) for answer in traffic.answers)


def test_the_prefix_cache_is_dropped_and_later_replicas_fork(checkpoint, serve, forks, expected, tmp_path):
    old, new, env = checkpoint("llama"), checkpoint("llama", seed=1), {"RFORK_TOKEN": TOKEN}
    server = serve(old, enable_prefix_caching=True)
    # A prefix from the cache changes the last digits.
    before, after = (pytest.approx(fresh(model), abs=1e-3) for model in (old, new))
    config = checkpoints.LLAMA_CONFIG | {"rope_theta": 500.0}
    other_rope = checkpoints.write(tmp_path / "rope", config, checkpoints.llama_tensors(1))
    with Traffic(server) as traffic:
        assert traffic.next() == before
        refused = cli.run("update", other_rope)
        assert refused.returncode == 1 and "rope_theta" in refused.stdout, refused.output
        assert cli.run("update", new).returncode == 0
        assert traffic.next() == after
    assert all(answer in (before, after) for answer in traffic.answers)
    assert cli.lines_with(cli.run("status"), new, " 1 1")

    with forks(new, env=env) as later:
        assert_forked(later, "checkpoint")
        assert later.answers() == expected.answers(new)
    with forks(old, env=env) as on_the_old:
        assert [report["source"] for report in on_the_old.reports()] == ["storage"]
        assert on_the_old.answers() == expected.answers(old)


def test_a_replica_seeds_again_after_reload_weights(checkpoint, forks, expected):
    old, new, env = checkpoint("llama"), checkpoint("llama", seed=1), {"RFORK_TOKEN": TOKEN}
    replica = forks.seed(old, {"updates": True}, env=env)
    replica.rpc("reload_weights", weights_path=str(new))

    def seeds_only_the_new():
        (now,) = replica.rpc(status)
        return now["replica"]["digest"] and [offer["model"] for offer in now["offers"]] == [str(new)]

    eventually(seeds_only_the_new, 60)
    later = forks(new, {"fallback": False}, env=env)
    assert_forked(later, "checkpoint")
    assert later.answers() == replica.answers() == expected.answers(new)
    replica.rpc(lambda worker: worker.reload_weights(iter([]), is_checkpoint_format=False))
    assert replica.rpc(status)[0]["replica"]["version"] == "unknown"


def train_through_vllms_calls(llm, weights):
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    from rfork.vllm.trainer import RforkTrainerInitInfo

    class Client:
        def __getattr__(self, name):
            return lambda *arguments: llm.collective_rpc(name, args=arguments)

    module = torch.nn.Module()
    module._parameters |= weights
    info = RforkTrainerInitInfo(rank=0)
    WeightTransferTrainerFactory.trainer_init(
        info, client=Client(), source=ModuleSource(module)
    ).send_weights()


@pytest.mark.parametrize("load_format", ["dummy", "rfork"])
def test_the_weight_transfer_backend_applies_a_published_version(load_format, checkpoint, start, expected):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    instance = start(old, load_format=load_format, weight_transfer_config={"backend": "rfork"})
    for model in (new, old):
        instance.call(train_through_vllms_calls, weights_of(model))
        assert instance.answers() == expected.answers(model)
    with pytest.raises(Exception, match=r"extra tensors: more"):
        instance.call(train_through_vllms_calls, weights_of(new) | {"more": torch.ones(1)})
    assert instance.answers() == expected.answers(old)


def reload_on_the_official_wheel(worker, other, good):
    from rfork.vllm import trainer

    assert not trainer.RforkTrainerEngine.__abstractmethods__
    model = model_for_updates(worker)

    def half_of(weights):
        for name, tensor in weights.items():
            if name == "model.layers.1.self_attn.q_proj.weight":
                raise RuntimeError("cut off")
            yield name, tensor

    with pytest.raises(RuntimeError, match="cut off"):
        model.load(half_of(other))
    model.restore(good.items())


def test_the_official_wheel_recovers_from_half_a_reload(checkpoint, start_official, expected):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    instance = start_official(old)
    instance.rpc(reload_on_the_official_wheel, weights_of(checkpoint("llama", seed=2)), weights_of(new))
    assert instance.digests() == expected.official_digests(new)


def test_the_example_trains_two_servers(checkpoint, serve, start_server):
    model = checkpoint("tied")
    servers = [start_server(model, env={"RFORK_TOKEN": TOKEN}, **UPDATES), serve(model)]
    command = [
        sys.executable,
        ROOT / "examples/training_loop.py",
        model,
        *(s.wait_ready().url for s in servers),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    gaps = re.findall(r"gap to the servers (\S+); updated, updated", done.stdout)
    assert len(gaps) == 3 and max(map(float, gaps)) < 1e-3, done.stdout + done.stderr
    assert servers[0].complete() == servers[1].complete()


def test_a_replica_wakes_with_the_version_that_it_ran(checkpoint, serve):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    server = serve(
        old, {"VLLM_SERVER_DEV_MODE": 1}, worker_extension_cls="testbed.real_vllm.wiping.Extension"
    )
    for version in (old, new):
        if version is new:
            update(new)
        before = server.request(prompt=[1, 17, 230], max_tokens=4, logprobs=1)
        server.post("/sleep?level=2")
        server.post("/collective_rpc", method="wipe")
        server.post("/wake_up")
        after = server.request(prompt=[1, 17, 230], max_tokens=4, logprobs=1)
        assert after.json()["choices"] == before.json()["choices"]
        assert after.headers["X-Weights-Version"] == str(version)
