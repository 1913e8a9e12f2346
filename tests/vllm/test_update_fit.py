"""After an update a model answers as a fresh start on that version does. Or it is refused, and nothing changes."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers

import rfork
from testbed.real_vllm import checkpoints, families, options, workers
from testbed.real_vllm.families import EQUAL, REFUSED, try_an_update, update

BACKEND = {"weight_transfer_config": {"backend": "rfork"}}


@pytest.fixture
def updatable(start, host_tmpdir, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(host_tmpdir))
    monkeypatch.setattr("tempfile.tempdir", None)
    return functools.partial(start, **BACKEND)


def edited(folder, dest, files):
    """A copy in which these JSON files have these entries too."""
    shutil.copytree(folder, dest)
    for name, entries in files.items():
        path = dest / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))
    return dest


@pytest.mark.parametrize(
    "architecture", ["Ernie4_5_MoeForCausalLM", "GraniteMoeHybridForCausalLM", "XLMRobertaModel"]
)
def test_sampled_model_families_update_to_what_a_fresh_load_gives(architecture, tmp_path):
    assert try_an_update(architecture, tmp_path) == (EQUAL, "")


def packing_convolutions():
    """As on a CPU with AVX512-BF16, where a convolution's weight moves to new memory and its alias does not."""
    from vllm.model_executor.layers import utils

    dispatch = utils.dispatch_cpu_unquantized_gemm

    def pack(layer, remove_weight):
        dispatch(layer, remove_weight)
        if layer.weight.ndim == 3:
            layer.weight.data = layer.weight.data.clone()

    utils.dispatch_cpu_unquantized_gemm = pack


def copying_a_weight_by_hand():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    def load_weights(model, weights, original=LlamaForCausalLM.load_weights):
        weights = dict(weights)
        model.model.norm.weight.data.copy_(weights.pop("model.norm.weight"))
        original(model, weights.items())

    LlamaForCausalLM.load_weights = load_weights


def keeping_a_product_of_weights():
    from vllm.model_executor.models.llama import LlamaModel

    def forward(model, *args, original=LlamaModel.forward, **kwargs):
        if not hasattr(model, "gain"):
            model.gain = model.norm.weight.square()
        return original(model, *args, **kwargs) * model.gain

    LlamaModel.forward = forward


@pytest.mark.parametrize(
    ("architecture", "prepare", "words"),
    [
        ("Mamba2ForCausalLM", packing_convolutions, "conv_weights"),
        ("LlamaForCausalLM", copying_a_weight_by_hand, "model.norm.weight"),
        ("LlamaForCausalLM", keeping_a_product_of_weights, "made model.gain as it ran"),
    ],
)
def test_a_model_that_would_keep_old_values_is_refused(architecture, prepare, words, tmp_path):
    verdict, why = try_an_update(architecture, tmp_path, prepare=prepare)
    assert verdict == REFUSED and words in why, why


@pytest.mark.parametrize("feature", ["lora", "eagle"])
def test_an_update_leaves_a_lora_adapter_and_a_draft_unchanged(feature, checkpoint, updatable, expected):
    adapter, new = checkpoint("lora") if feature == "lora" else None, checkpoint("llama", seed=1)
    kwargs = options.LORA if adapter else options.speculate(checkpoint("eagle"), "eagle")
    instance = updatable(checkpoint("llama"), **kwargs)
    before = instance.answers(adapter)
    assert update(instance, new) is None
    assert before != instance.answers(adapter) == expected.answers(new, lora=adapter, **kwargs)


def test_a_tied_reranker_is_updated_or_refused_and_lives_on(updatable, start, tmp_path):
    def scores(instance):
        return instance.call(lambda llm: [each.outputs.probs for each in llm.classify(["t5 t9 t300"])])

    old, new = (
        families.write(tmp_path / str(n), "Qwen3ForCausalLM", n, tie_word_embeddings=True) for n in (0, 1)
    )
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["t7", "t8"],
        "is_original_qwen3_reranker": True,
    }
    reranker = {"runner": "pooling", "hf_overrides": overrides}
    instance, fresh = updatable(old, **reranker), start(new, **reranker)
    before, after = scores(instance), scores(fresh)
    refusal = update(instance, new)
    assert before != after and scores(instance) == (before if refusal else after)


def test_small_files_count_by_their_meaning(checkpoint, updatable, expected, tmp_path):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    instance = updatable(old)
    tokenizer = json.loads((new / "tokenizer.json").read_text())["model"]
    swapped = tokenizer | {"vocab": tokenizer["vocab"] | {"t5": 6, "t6": 5}}
    for words, files in {
        "chat template": {"tokenizer_config.json": {"chat_template": "{{ messages[0].content }}"}},
        "tokenizer": {"tokenizer.json": {"model": swapped}},
        "generation config": {"generation_config.json": {"temperature": 0.2, "do_sample": True}},
        "rms_norm_eps": {"config.json": {"rms_norm_eps": 1e-3}},
        "a_plugins_key": {"config.json": {"a_plugins_key": 1}},
    }.items():
        assert words in update(instance, edited(new, tmp_path / words, files))
    assert instance.answers() == expected.answers(old)

    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained(new).save_pretrained(tmp_path / "again")
    assert update(instance, tmp_path / "again") is None
    assert instance.answers() == expected.answers(new)


def test_an_encoders_padding_token_and_pooling_count(checkpoint, updatable, tmp_path):
    old = families.write(tmp_path / "old", "XLMRobertaModel")
    shifted = edited(old, tmp_path / "shifted", {"config.json": {"pad_token_id": 1}})
    pooled = checkpoint("with_dense")
    by_first_token = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    other = edited(pooled, tmp_path / "other", {"1_Pooling/config.json": by_first_token})
    instances = updatable(old), updatable(pooled)
    assert "pad_token_id" in update(instances[0], shifted)
    assert "1_Pooling/config.json" in update(instances[1], other)


def test_a_trainers_state_dict_is_accepted_as_a_version(updatable, expected, tmp_path):
    old, new = (families.write(tmp_path / str(seed), "Qwen3MoeForCausalLM", seed) for seed in (0, 1))
    instance = updatable(old, **options.BFLOAT16)
    policies = [families.tiny_model("Qwen3MoeForCausalLM", seed) for seed in (0, 1)]
    assert any(name.endswith("experts.gate_up_proj") for name in policies[1].state_dict())
    with rfork.publish(policies[1].state_dict(), "policy", "fused") as version:
        assert update(instance, version.model) is None
    assert instance.answers() == expected.answers(new, **options.BFLOAT16)
    with rfork.publish(torch.compile(policies[0]).state_dict(), "policy", "compiled") as version:
        assert update(instance, version.model) is None
    assert instance.answers() == expected.answers(old, **options.BFLOAT16)

    for forgotten in ("model.layers.3.mlp.experts.down_proj", "model.layers.1.self_attn.k_proj.weight"):
        tensors = {name: tensor for name, tensor in policies[1].state_dict().items() if name != forgotten}
        with rfork.publish(tensors, "policy", forgotten) as version:
            assert "would not fill" in update(instance, version.model)
    assert instance.answers() == expected.answers(old, **options.BFLOAT16)


def test_unquantized_weights_are_refused_by_a_quantized_model(checkpoint, updatable):
    with rfork.publish(checkpoints.llama_tensors(1, torch.bfloat16), "policy", 1) as version:
        assert "misshapen" in update(updatable(checkpoint("w8a8"), **options.BFLOAT16), version.model)


def test_no_image_keeps_the_features_of_the_old_weights(updatable, start, tmp_path):
    def about_an_image(llm):
        from PIL import Image
        from vllm import SamplingParams

        prompt = {"prompt": "t5 t9", "multi_modal_data": {"image": Image.new("RGB", (28, 28), "teal")}}
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2, logprobs=5))
        return [{token: top.logprob for token, top in step.items()} for step in result.outputs[0].logprobs]

    old, new = (families.paligemma(tmp_path / str(seed), seed) for seed in (0, 1))
    vision = {"prepare": workers.without_pixtrals_image_processor}
    instance, fresh = updatable(old, **vision), start(new, **vision)
    assert instance.call(about_an_image) != fresh.call(about_an_image)
    assert update(instance, new) is None
    assert instance.call(about_an_image) == fresh.call(about_an_image)


def test_a_kv_connector_with_a_shared_store_is_refused(checkpoint, updatable, tmp_path):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    instance = updatable(checkpoint("llama"), kv_transfer_config=connector)
    assert "KV connector ExampleConnector" in update(instance, checkpoint("llama", seed=1))


def test_a_monokernel_is_refused(checkpoint, updatable):
    def with_a_monokernel():
        from vllm.config.kernel import KernelConfig

        KernelConfig.monokernel = True

    instance = updatable(checkpoint("llama"), prepare=with_a_monokernel)
    assert "--monokernel" in update(instance, checkpoint("llama", seed=1))


def test_a_kernel_that_vllm_cannot_reload_is_found_at_the_start(checkpoint, forks):
    def with_such_a_kernel():
        """As FlashInfer's MoE-EP back end does, it objects only if a weight transfer is configured."""
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.models.llama import LlamaMLP

        def build(*args, original=LlamaMLP.__init__, **kwargs):
            if get_current_vllm_config().weight_transfer_config:
                raise ValueError("this kernel keeps its own copy")
            original(*args, **kwargs)

        LlamaMLP.__init__ = build

    replica = forks(
        checkpoint("llama"), {"updates": True}, env={"RFORK_TOKEN": "t"}, prepare=with_such_a_kernel
    )
    assert replica.answers()
    assert re.search("cannot be updated.*this kernel keeps its own copy", replica.output)


def test_a_reload_after_a_deep_sleep_gives_the_updated_version(checkpoint, updatable, expected):
    instance, new = updatable(checkpoint("llama")), checkpoint("llama", seed=1)
    assert update(instance, new) is None
    instance.call(lambda llm: (llm.sleep(2), llm.wake_up()))
    instance.rpc("reload_weights")
    assert instance.answers() == expected.answers(new)


def test_a_worker_that_elastic_ep_adds_refuses_with_the_reason(checkpoint, updatable):
    instance = updatable(checkpoint("llama"))
    # Such a worker never runs `load_model`, which is where it would get its updater.
    instance.rpc(lambda worker: delattr(worker.weight_transfer_engine, "updater"))
    assert "elastic EP" in update(instance, checkpoint("llama", seed=1))
