"""One SGLang server forks another's weights, and then computes what the default loader's computes."""

import re
import shutil
import signal

import pytest

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.processes import eventually
from testbed.real_sglang import int4_kernels
from testbed.real_vllm import checkpoints
from testbed.real_vllm.forks import assert_forked, assert_read_storage


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("tied", {}),
        ("moe", {}),
        ("gptq", {"prepare": int4_kernels.install}),
        ("llama", {"tp_size": 2}),
        ("moe", {"tp_size": 2}),
        ("llama", {"pp_size": 2}),
    ],
    ids=["dense", "tied", "moe", "gptq", "tp2", "moe-tp2", "pp2"],
)
def test_a_fork_equals_the_default_loader_and_seeds_in_turn(kind, options, checkpoint, forks, expected):
    model, ranks = checkpoint(kind), options.get("tp_size") or options.get("pp_size", 1)
    seed = forks.seed(model, **options)
    assert seed.answers() == expected(model, **options)
    for _ in range(2):
        replica = forks(model, **options)
        assert_forked(replica, count=ranks)
        assert replica.answers() == expected(model, **options)
        seed.close()
        seed = replica


def print_the_state_of_the_model():
    from sglang.srt.managers.scheduler import Scheduler

    from rfork.protocol.identity import digest_of
    from rfork.weights import attributes
    from rfork.weights.layouts.state import values_of, walk_model

    load = Scheduler.init_tp_model_worker

    def printing(self):
        load(self)
        contents = walk_model(self.tp_worker.model_runner.model)
        state = {path: values_of(tensor) for path, tensor in contents.tensors.items()} | attributes.floats(
            contents
        )
        print(
            f"state {digest_of(state)} {any(path.endswith('.w_kc') for path in state)}\n", end="", flush=True
        )

    Scheduler.init_tp_model_worker = printing


@pytest.mark.parametrize(
    ("kind", "options"), [("mla_with_yarn", {}), ("moe", {"tp_size": 2, "ep_size": 2})], ids=["mla", "ep2"]
)
def test_a_model_that_cannot_generate_on_a_cpu_has_the_default_loaders_tensors(
    kind, options, checkpoint, forks, start
):
    model, options = checkpoint(kind), options | {"prepare": print_the_state_of_the_model}
    servers = forks.seed(model, **options), forks(model, **options), start(model, **options)
    assert_forked(servers[1], count=options.get("tp_size", 1))
    states = [sorted(re.findall(r"state (\w{32}) (\w+)", each.wait_ready().output)) for each in servers]
    assert states[0] == states[1] == states[2]
    assert {has_derived for _, has_derived in states[0]} == {str(kind == "mla_with_yarn")}


def test_replicas_that_start_together_read_storage_once(checkpoint, forks, expected):
    replicas = [forks(model := checkpoint("llama")) for _ in range(3)]
    assert sorted(each.reports()[0]["source"] for each in replicas) == ["peer", "peer", "storage"]
    assert [each.answers() for each in replicas] == [expected(model)] * 3


def test_the_data_parallel_replicas_of_one_server_read_storage_once(checkpoint, forks, expected):
    server = forks(model := checkpoint("llama"), dp_size=2)
    assert sorted(report["source"] for report in server.reports()) == ["peer", "storage"]
    assert server.answers() == expected(model)


def test_a_fine_tune_does_not_fork_from_its_base(checkpoint, forks, expected):
    forks.seed(base := checkpoint("llama"))
    replica = forks(tuned := checkpoint("llama", seed=1))
    assert_read_storage(replica, "no_seed")
    assert replica.answers() == expected(tuned) != expected(base)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"dtype": "bfloat16"}, "dtype"),
        ({"json_model_override_args": {"rms_norm_eps": 0.1}}, "model_config.rms_norm_eps"),
        ({"enable_fp32_lm_head": True}, "options.exec.features.enable_fp32_lm_head"),
        ({"env": {"SGLANG_ENABLE_WEIGHT_LOADER_V2": "1"}}, "variables.SGLANG_ENABLE_WEIGHT_LOADER_V2"),
    ],
)
def test_what_may_shape_the_weights_keeps_replicas_apart(options, field, checkpoint, forks):
    forks.seed(checkpoint("llama"))
    [report] = forks(checkpoint("llama"), **options).reports()
    assert report["source"] == "storage"
    assert field in report["attempts"][0]["differences"]


def test_a_copy_that_is_served_otherwise_still_forks(checkpoint, forks, tmp_path):
    forks.seed(checkpoint("llama"))
    service = {"SGLANG_GEMMA_SERVICE_HOST": "10.0.0.1", "SGLANG_GEMMA_PORT_80_TCP_PROTO": "tcp"}
    options = {"served_model_name": "other", "max_total_tokens": 512, "context_length": 128, "random_seed": 3}
    assert_forked(forks(shutil.copytree(checkpoint("llama"), tmp_path / "copy"), env=service, **options))


def test_a_replica_with_no_weight_files_takes_those_of_its_label(checkpoint, forks, expected, tmp_path):
    model, label = checkpoint("llama"), {"weights_version": "v1"}
    forks.seed(model, label)
    assert_forked(replica := forks(checkpoints.without_weights(model, tmp_path / "bare"), label))
    assert replica.answers() == expected(model)


def test_only_the_files_that_sglang_opens_count(checkpoint, forks, expected, tmp_path):
    """Beside a `consolidated.safetensors` without `params.json`, SGLang reads the other file, and vLLM that one."""
    folders = [shutil.copytree(checkpoint("llama", seed=seed), tmp_path / f"m{seed}") for seed in (0, 1)]
    for folder in folders:
        shutil.copy(checkpoint("llama") / "model.safetensors", folder / "consolidated.safetensors")
    forks.seed(folders[0])
    replica = forks(folders[1])
    assert_read_storage(replica, "no_seed")
    assert replica.answers() == expected(checkpoint("llama", seed=1))


def test_a_seed_that_is_killed_halfway_leads_to_one_storage_read(checkpoint, forks, expected):
    model = checkpoint("llama")
    seed = forks.seed(model, {"max_rate": "300kB"})
    replicas = [forks(model) for _ in range(2)]
    eventually(lambda: all("rfork: forking" in each.output for each in replicas), 60)
    seed.signal(signal.SIGKILL)
    reports = sorted((each.reports()[0] for each in replicas), key=lambda report: report["source"])
    assert [report["source"] for report in reports] == ["peer", "storage"]
    assert reports[1]["attempts"]
    assert [each.answers() for each in replicas] == [expected(model)] * 2


def test_a_replica_of_a_hub_model_downloads_no_weights_and_follows_a_push(
    checkpoint, forks, expected, tmp_path
):
    with running_hub(checkpoint("sharded")) as hub:

        def pod(name):
            return forks(MODEL, **at_the_hub(hub.env(tmp_path / name)))

        assert_read_storage(pod("first"), "no_seed")
        assert_forked(second := pod("second"))
        assert not list((tmp_path / "second").rglob("*.safetensors"))
        assert second.answers() == expected(checkpoint("sharded"))
        hub.push(checkpoint("sharded", seed=1), "ab" * 20)
        assert_read_storage(third := pod("third"), "no_seed")
        assert third.answers() == expected(checkpoint("sharded", seed=1))


def derive_a_tensor_while_loading():
    from sglang.srt.models.llama import LlamaForCausalLM

    load_weights = LlamaForCausalLM.load_weights

    def deriving(self, weights):
        load_weights(self, weights)
        self.doubled = 2 * self.lm_head.weight

    LlamaForCausalLM.load_weights = deriving


def add_a_step_to_loading():
    from sglang.srt.model_loader.loader import DefaultModelLoader

    steps = DefaultModelLoader.load_weights_and_postprocess
    DefaultModelLoader.load_weights_and_postprocess = staticmethod(lambda *args: print(steps(*args)))


def remove_a_name_that_rfork_imports():
    from sglang.srt.model_loader import weight_utils

    del weight_utils.maybe_add_mtp_safetensors


@pytest.mark.parametrize(
    ("options", "settings", "reason", "detail"),
    [
        ({"prepare": derive_a_tensor_while_loading}, {}, "unsupported_model", "adds or removes doubled"),
        ({"prepare": add_a_step_to_loading}, {}, "unsupported_sglang", "other steps"),
        ({"prepare": remove_a_name_that_rfork_imports}, {}, "unsupported_sglang", "SglangStorage"),
        ({}, {"storage_format": "dummy"}, "unsupported_model", "DummyModelLoader builds its own model"),
    ],
)
def test_what_cannot_be_forked_rightly_reads_storage_with_the_reason(
    options, settings, reason, detail, checkpoint, forks
):
    first = forks(checkpoint("llama"), settings, **options).wait_ready()
    [report] = forks(checkpoint("llama"), settings, **options).reports()
    assert report["source"] == "storage"
    why = report["not_seeding"] or report
    assert (why["reason"], detail in why["detail"]) == (reason, True), report
    assert "rfork: seeding" not in first.output
