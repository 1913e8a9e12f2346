"""What splits the pool of seeds, and what does not."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed.real_vllm import options
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.forks import assert_forked, assert_read_storage, status
from testbed.real_vllm.processes import VllmError


def differences(report):
    return {
        field: tuple(values)
        for attempt in report["attempts"]
        for field, values in attempt["differences"].items()
    }


def test_settings_that_leave_weights_alone_share_seeds(checkpoint, forks, tmp_path):
    forks.seed(checkpoint("llama"))
    copy = shutil.copytree(checkpoint("llama"), tmp_path / "copie é", copy_function=shutil.copyfile)
    unrelated = {"served_model_name": "other", "max_num_seqs": 2, "max_model_len": 64, "seed": 7}
    assert_forked(forks(copy, {"max_readers": 1}, max_num_batched_tokens=128, **unrelated))


@pytest.mark.smoke
def test_a_new_checkpoint_at_the_old_path_is_read_from_storage(checkpoint, forks, tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    old = forks.seed(model).answers()
    file = model / "model.safetensors"
    before = file.stat()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= -1
    save_file(tensors, file, metadata={"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    replica = forks(model)
    assert_read_storage(replica, "identity_mismatch")
    assert list(differences(replica.reports()[0])) == ["content"]
    assert replica.answers() != old


def test_an_equal_version_does_not_excuse_other_content(checkpoint, forks):
    forks.seed(checkpoint("llama"), {"weights_version": "v1"})
    assert_read_storage(forks(checkpoint("llama", seed=1), {"weights_version": "v1"}), "no_seed")


def test_no_files_and_no_version_fails_with_the_remedy(checkpoint, forks, tmp_path):
    forks.seed(checkpoint("llama"))
    with pytest.raises(VllmError, match=r"no_identity.*weights_version"):
        forks(without_weights(checkpoint("llama"), tmp_path / "empty")).wait_ready()


def test_dummy_weights_are_never_taken_for_real_ones(checkpoint, forks):
    forks.seed(checkpoint("llama"), {"storage_format": "dummy"})
    replica = forks(checkpoint("llama"))
    assert_read_storage(replica, "identity_mismatch")
    assert differences(replica.reports()[0]) == {"storage_format": ("auto", "dummy")}


def hide_sibling_ranks(worker):
    from rfork.vllm import agents

    agents.of(worker.get_model()).node.seeder.siblings = []


@pytest.mark.parametrize(
    ("kind", "parallel", "field"),
    [("llama", options.TP2, "tp_rank"), ("llama", options.PP2, "pp_rank"), ("moe", options.EP2, "tp_rank")],
    ids=["tp", "pp", "ep"],
)
def test_another_ranks_shard_is_refused(kind, parallel, field, checkpoint, forks):
    seed = forks.seed(checkpoint(kind), **parallel)
    only_rank_1 = {"seeds": seed.rpc(status)[1]["url"], "serve": False}
    # One address is enough, since a seed names its siblings.
    assert_forked(forks(checkpoint(kind), only_rank_1, **parallel), count=2)
    seed.rpc(hide_sibling_ranks)
    replica = forks(checkpoint(kind), only_rank_1, **parallel)
    assert_read_storage(replica, "no_seed", "rank_failed")
    assert differences(replica.reports()[0])[field] == ("0", "1")


VARIATIONS = {
    "model_config.dtype": torch.float16,
    "model_config.quantization": "fp8",
    "model_config.quantization_config": {"linear": "fp8"},
    "model_config.convert_type": "embed",
    "model_config.runner_type": "pooling",
    "model_config.model_impl": "transformers",
    "model_config.hf_config.rms_norm_eps": 0.5,
    "model_config.word_embeddings_untied_by_checkpoint": True,
    "cache_config.cache_dtype": "fp8",
    "parallel_config.tensor_parallel_size": 2,
    "parallel_config.pipeline_parallel_size": 2,
    "parallel_config.decode_context_parallel_size": 2,
    "parallel_config.data_parallel_size": 2,
    "parallel_config.data_parallel_rank": 1,
    "parallel_config.prefill_context_parallel_size": 2,
    "parallel_config.enable_expert_parallel": True,
    "parallel_config.expert_placement_strategy": "round_robin",
    "parallel_config.all2all_backend": "deepep_low_latency",
    "kernel_config.moe_backend": "marlin",
    "kernel_config.linear_backend": "marlin",
    "kernel_config.linear_backend_per_quant": {"fp8": "marlin"},
    "attention_config.backend": "FLASHINFER",
}


def fields_that_leave_the_key_alone(worker):
    from operator import attrgetter

    import vllm.version

    from rfork.protocol.identity import Identity
    from rfork.vllm.traits import config_traits

    config = worker.vllm_config

    def key(prefix=""):
        return Identity(content="c", traits=config_traits(config, config.model_config, prefix, "auto")).key

    places = {
        path: (attrgetter(path.rpartition(".")[0])(config), value) for path, value in VARIATIONS.items()
    }
    places["vllm.__version__"] = (vllm.version, "9.9")
    usual, ignored = key(), []
    for path, (owner, value) in places.items():
        name = path.rpartition(".")[2]
        original = getattr(owner, name)  # Fails for a field that this vLLM does not have.
        object.__setattr__(owner, name, value)
        ignored += [path] * (key() == usual)
        object.__setattr__(owner, name, original)
    return ignored + ["prefix"] * (key("draft_model") == usual) + ["unstable"] * (key() != usual)


def test_every_field_changes_the_key(checkpoint, start, start_official):
    assert start(checkpoint("moe"), **options.BFLOAT16).rpc(fields_that_leave_the_key_alone) == [[]]
    # The official wheel cannot build experts on a CPU. A dense model must ignore their fields, and no other.
    [ignored] = start_official(checkpoint("llama")).rpc(fields_that_leave_the_key_alone)
    assert [path.removeprefix("parallel_config.") for path in ignored] == [
        "data_parallel_size",
        "data_parallel_rank",
        "prefill_context_parallel_size",
        "enable_expert_parallel",
        "expert_placement_strategy",
        "all2all_backend",
    ]


def rename_a_field():
    from rfork.vllm import traits

    model_traits = traits._model_traits
    traits._model_traits = lambda config: model_traits(config) | {"new": config.renamed_in_this_version}


def remove_a_function():
    from vllm.model_executor import utils

    del utils.weights_already_processed


@pytest.mark.parametrize(
    ("change", "named"),
    [(rename_a_field, "renamed_in_this_version"), (remove_a_function, "weights_already_processed")],
)
def test_a_vllm_that_lacks_something_reads_storage_and_says_so(change, named, checkpoint, forks, expected):
    forks.seed(checkpoint("llama"))
    replica = forks(checkpoint("llama"), prepare=change)
    assert_read_storage(replica, "unsupported_vllm")
    assert named in replica.output
    assert replica.answers() == expected.answers(checkpoint("llama"))
