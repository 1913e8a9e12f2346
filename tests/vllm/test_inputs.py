"""Whatever decides the loaded values is part of the identity, for live seeds and checkpoint seeds alike."""

import json
import shutil
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import save_file

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm import checkpoints, options, workers
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.forks import Forks, as_on_a_gpu, assert_forked, assert_read_storage
from testbed.real_vllm.processes import VllmError
from testbed.warm_seed.processes import running_seed

VERSION = {"weights_version": "v1"}
QUIET = {"serve": False}
ENCODER = options.EMBEDDING | {"prepare": workers.without_onednn}


@pytest.fixture
def warm_seed(host_tmpdir):
    with ExitStack() as stack:
        yield lambda *arguments, env=None: stack.enter_context(
            running_seed(*arguments, env={"TMPDIR": str(host_tmpdir)} | (env or {}))
        )


def assert_refused_by_all(replica, seeds, field, reason="identity_mismatch"):
    assert_read_storage(replica, reason)
    assert [list(attempt["differences"]) for attempt in replica.reports()[0]["attempts"]] == [[field]] * seeds


def test_a_checkpoint_with_a_few_changed_rows_does_not_fork(checkpoint, forks, expected, warm_seed):
    base = forks.seed(checkpoint("llama"))
    warm_seed(checkpoint("llama"))
    replica = forks(checkpoint("patched"), QUIET)
    assert replica.answers() == expected.answers(checkpoint("patched")) != base.answers()
    assert_refused_by_all(replica, 2, "content", "no_seed")
    assert_forked(forks(checkpoint("patched"), {"content_check": "sampled"}))


def test_the_format_picks_the_files(checkpoint, forks, expected, warm_seed, tmp_path):
    folder, hf = checkpoint("both_forms"), {"storage_format": "hf"}
    consolidated = forks.seed(folder, VERSION)
    warm_seed(folder, "--weights-version=v1")
    replica = forks(folder, hf | VERSION | QUIET)
    assert replica.answers() == expected.answers(folder, load_format="hf") != consolidated.answers()
    assert_refused_by_all(replica, 2, "content")
    with pytest.raises(VllmError, match="storage_format is 'hf' here"):
        forks(without_weights(folder, tmp_path / "empty"), hf | VERSION).wait_ready()


def test_mistrals_format_forks_from_a_seed_of_the_same_params(
    checkpoint, forks, expected, warm_seed, tmp_path
):
    folder = checkpoint("mistral")
    warm_seed(folder, "--weights-version=v1", "--storage-format=mistral")
    replica = forks(folder, VERSION | {"storage_format": "mistral"})
    assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder)
    other = without_weights(checkpoint("mistral", seed=1, rope_theta=500.0), tmp_path / "empty")
    with pytest.raises(VllmError, match=r"rope_theta is '500.0' here"):
        forks(other, VERSION, config_format="mistral").wait_ready()


def test_a_config_that_was_only_saved_again_forks(checkpoint, forks, expected, warm_seed, tmp_path):
    from transformers import AutoConfig

    folder = checkpoint("llama")
    same, other = (without_weights(folder, tmp_path / name) for name in ("same", "other"))
    AutoConfig.from_pretrained(folder).save_pretrained(same)
    AutoConfig.from_pretrained(folder, rms_norm_eps=0.5).save_pretrained(other)
    warm_seed(folder, "--weights-version=v1")
    replica = forks(same, VERSION)
    assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder)
    assert_forked(forks(folder, VERSION | QUIET))
    with pytest.raises(VllmError, match=r"config.rms_norm_eps is '0.5' here"):
        forks(other, VERSION).wait_ready()


def test_ignored_files_of_a_hub_model_do_not_count(checkpoint, forks, expected, warm_seed, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "repository")
    save_file(checkpoints.llama_tensors(1), folder / "model_ema.safetensors")
    with running_hub(folder) as hub:
        everything = forks.seed(MODEL, **at_the_hub(hub.env(tmp_path / "first")))
        warm_seed(MODEL, env=hub.env(tmp_path / "first"))
        replica = forks(MODEL, ignore_patterns=["*_ema*"], **at_the_hub(hub.env(tmp_path / "second")))
        assert replica.answers() == expected.answers(checkpoint("llama")) != everything.answers()
        assert_refused_by_all(replica, 2, "content")

        hub.downloads.clear()
        assert_forked(forks(MODEL, **at_the_hub(hub.env(tmp_path / "third"))))
        assert hub.downloads == []
    # A plain folder with the same bytes is recognised by the hub's hashes.
    assert_forked(forks(checkpoint("llama")))


def test_secondary_files_count(checkpoint, forks, expected, warm_seed):
    base, other = checkpoint("bge_m3"), checkpoint("bge_m3", heads=1)
    seed = forks.seed(base, **ENCODER)
    warm_seed(base)
    replica = forks(other, **ENCODER)
    assert replica.digests() == expected.digests(other, **ENCODER) != seed.digests()
    assert_read_storage(replica, "no_seed")


def test_dense_modules_count(checkpoint, forks, expected, warm_seed, tmp_path):
    base, other = checkpoint("with_dense"), checkpoint("with_dense", dense=1)
    warm_seed(base, "--weights-version=v1")
    seed = forks(base, VERSION, **ENCODER)
    assert_forked(seed, "checkpoint")
    with pytest.raises(VllmError, match="side_files is"):
        forks(without_weights(base, tmp_path / "empty"), VERSION, **ENCODER).wait_ready()
    assert forks(other, VERSION, **ENCODER).embed() == expected.embed(other, **ENCODER) != seed.embed()


def test_the_tokenizer_that_a_head_is_built_from_counts(checkpoint, forks, expected, tmp_path):
    swapped = without_weights(checkpoint("llama"), tmp_path / "tokenizer")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"t5": 7, "t7": 5}
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    overrides = {
        "architectures": ["LlamaForSequenceClassification"],
        "classifier_from_token": ["t5", "t6"],
        "method": "from_2_way_softmax",
    }
    reranker = options.EMBEDDING | {"hf_overrides": overrides, "prepare": as_on_a_gpu}
    seed = forks.seed(checkpoint("llama"), tokenizer=str(swapped), **reranker)
    replica = forks(checkpoint("llama"), **reranker)
    assert replica.digests() == expected.digests(checkpoint("llama"), **reranker) != seed.digests()
    assert_refused_by_all(replica, 1, "tokenizer")


def with_a_norm_from_its_own_file():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    real = LlamaForCausalLM.load_weights

    def load_weights(self, weights):
        loaded = real(self, weights)
        self.model.norm.weight.data.copy_(torch.load(f"{self.config.name_or_path}/extra/norm.pt"))
        return loaded

    LlamaForCausalLM.load_weights = load_weights


OWN_FILES = {"prepare": with_a_norm_from_its_own_file}


def with_norm(model, folder, scale):
    (shutil.copytree(model, folder) / "extra").mkdir()
    torch.save(torch.full((checkpoints.HIDDEN,), scale), folder / "extra" / "norm.pt")
    return folder


def test_a_model_that_opens_files_itself_is_identified_by_all_of_them(checkpoint, forks, tmp_path):
    seed = forks.seed(with_norm(checkpoint("llama"), tmp_path / "seed", 1), **OWN_FILES)
    replica = forks(with_norm(checkpoint("llama"), tmp_path / "replica", 2), **OWN_FILES)
    assert replica.answers() != seed.answers()
    assert_refused_by_all(replica, 1, "small_files.extra/norm.pt")


def test_the_format_still_counts_for_a_model_that_opens_files_itself(checkpoint, forks, tmp_path):
    folder = with_norm(checkpoint("both_forms"), tmp_path / "model", 1)
    forks.seed(folder, **OWN_FILES)
    assert_refused_by_all(forks(folder, {"storage_format": "hf"}, **OWN_FILES), 1, "content")


def refusing_its_first_load():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    real = LlamaForCausalLM.load_weights

    def refuse(self, weights):
        LlamaForCausalLM.load_weights = real
        real(self, weights)
        raise ValueError("no such layer")

    LlamaForCausalLM.load_weights = refuse


def test_storage_is_read_if_the_model_refuses_a_seeds_tensors(checkpoint, forks, expected, warm_seed):
    warm_seed(checkpoint("llama"))
    replica = forks(checkpoint("llama"), prepare=refusing_its_first_load)
    assert_read_storage(replica, "tensor_mismatch")
    assert "no such layer" in replica.reports()[0]["detail"]
    assert replica.answers() == expected.answers(checkpoint("llama"))


def test_the_official_wheel_is_asked_for_its_files_too(checkpoint, start_official, tmp_path):
    forks = Forks(start_official, tmp_path)
    folder = shutil.copytree(checkpoint("sharded"), tmp_path / "repository")
    save_file(checkpoints.llama_tensors(1), folder / "unindexed.safetensors")
    forks.seed(checkpoint("sharded"))
    with running_hub(folder) as hub:
        [report] = forks(MODEL, **at_the_hub(hub.env(tmp_path / "home"))).reports()
    assert (report["source"], hub.downloads) == ("peer", [])
