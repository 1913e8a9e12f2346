"""SGLang and vLLM share checkpoints and readings of storage, and never live weights."""

import functools

import pytest

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm.forks import Forks, assert_forked
from testbed.real_vllm.instances import Instance
from testbed.warm_seed.processes import running_seed


@pytest.fixture
def vllm_forks(_launch, tmp_path):
    return Forks(functools.partial(_launch, Instance), tmp_path / "vllm")


def test_one_warm_seed_feeds_both_and_neither_takes_the_others_live_weights(
    checkpoint, forks, vllm_forks, expected, host_tmpdir
):
    model = checkpoint("moe")
    with running_seed(model, env={"TMPDIR": str(host_tmpdir)}):
        assert_forked(under_vllm := vllm_forks(model, dtype="bfloat16"), "checkpoint")
        assert_forked(under_sglang := forks(model), "checkpoint")
    assert under_sglang.answers() == expected(model)
    under_sglang.close()
    assert forks(model).reports()[0]["source"] == "storage"
    under_vllm.close()
    assert vllm_forks(model, dtype="bfloat16").reports()[0]["source"] == "storage"


@pytest.mark.parametrize("first", ["sglang", "vllm"])
def test_a_replica_of_each_that_start_from_cold_share_one_reading(
    first, checkpoint, forks, vllm_forks, expected, tmp_path
):
    model, engines = checkpoint("sharded"), {"sglang": forks, "vllm": vllm_forks}
    with running_hub(model) as hub:
        hub.lets_weights_through.clear()

        def start(name):
            return engines[name](
                MODEL, {"stall_timeout": 120}, **at_the_hub(hub.env(tmp_path / f"{name}-home"))
            )

        replicas = {first: start(first)}
        replicas[first].wait_output("reads storage", 120)
        [second] = engines.keys() - {first}
        replicas[second] = start(second)
        replicas[second].wait_output("rfork: joining", 120)
        hub.lets_weights_through.set()
        reports = [replica.reports()[0] for replica in replicas.values()]
    assert [report["source"] for report in reports] == ["storage", "peer"]
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    assert 0.9 * size < sum(report["storage_bytes"] for report in reports) <= size
    assert replicas["sglang"].answers() == expected(model)
