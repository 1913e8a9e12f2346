"""Tiny checkpoints of the model families that both transformers and vLLM know, and a live update of each."""

import contextlib
import json
import re
from pathlib import Path

import torch
import transformers

from testbed.cuda_lane.cases import Case
from testbed.cuda_lane.models import PALIGEMMA
from testbed.real_vllm import checkpoints, workers
from testbed.real_vllm.checkpoints import HEAD_SIZE, HEADS, HIDDEN, INTERMEDIATE, KV_HEADS, VOCAB
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.processes import VllmError

EQUAL, REFUSED, WRONG, CANNOT_RUN = "equal", "refused", "wrong", "cannot run"
OPTIONS = {
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 256 << 20,
    "weight_transfer_config": {"backend": "rfork"},
}

_LAYERS = 4
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size"), HIDDEN),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "d_ff"), INTERMEDIATE),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size", "block_ff_dim"), INTERMEDIATE),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), _LAYERS),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads"), HEADS),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 128
    ),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "num_heads"), 8),
    **dict.fromkeys(("head_dim", "mamba_d_head", "mamba_head_dim"), HEAD_SIZE),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), HEADS),
    **dict.fromkeys(("num_nextn_predict_layers", "num_kv_shared_layers", "pad_token_id"), 0),
    "num_key_value_heads": KV_HEADS,
    "mamba_d_ssm": 2 * HIDDEN,
    "q_lora_rank": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Where the common sizes do not fit together, or leave out a kind of layer.
_BY_MODEL_TYPE = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "falcon": {"ffn_hidden_size": 4 * HIDDEN},
    "glm4_moe": {"head_dim": HEAD_SIZE},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "llama4_text": {"num_experts_per_tok": 1},
    "roberta": {"position_embedding_type": "absolute"},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1], "conv_dim": HIDDEN, "block_dim": HIDDEN, "block_ff_dim": INTERMEDIATE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
}
_ENCODERS = ["BertModel", "RobertaModel", "XLMRobertaModel", "ModernBertModel", "NomicBertModel"]
_MOST_PARAMETERS = 100e6


def architectures():
    """vLLM's own text generators that transformers can write, and some encoders."""
    from vllm.model_executor.models import registry

    return sorted(
        name for name in [*registry._TEXT_GENERATION_MODELS, *_ENCODERS] if name in dir(transformers)
    )


def tiny_model(architecture, seed=0, **settings):
    """The transformers model, in which every parameter depends on the seed."""
    kind = getattr(transformers, architecture)
    usual = kind.config_class().to_dict()
    sizes = {key: value for key, value in _SMALL.items() if key in usual}
    if "kv_lora_rank" in usual:
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = HEADS
    config = kind.config_class(**sizes | _BY_MODEL_TYPE.get(kind.config_class.model_type, {}) | settings)
    with torch.device("meta"):
        if kind(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("its sizes have other names")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = kind(config)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 20)
    return model.bfloat16()


def write(folder, architecture, seed=0, **settings):
    """A checkpoint of `tiny_model`, as `save_pretrained` writes it."""
    transformers.logging.disable_progress_bar()
    tiny_model(architecture, seed, **settings).save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    return folder


def paligemma(folder, seed=0):
    """A vision model, with a tokenizer and a processor."""
    Case(PALIGEMMA).write(folder, seed)
    checkpoints.write_tokenizer(folder)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"t3"', '"\\n"').replace(f'"t{VOCAB - 1}"', '"<image>"')
    )
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "t1", "eos_token": "t2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    processor = {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 4, "size": 28}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def update(instance, model):
    """Move an instance that has `OPTIONS` to a version, as an RL framework would. Gives the refusal, if any."""
    return instance.call(_update, str(model))


def try_an_update(architecture, folder: Path, *, settings=None, prepare=None, **options):
    """Start one instance on each of two checkpoints, and move each to the other's. Gives a verdict, and why."""
    try:
        folders = [write(folder / str(seed), architecture, seed, **settings or {}) for seed in (0, 1)]
    except Exception as error:  # noqa: BLE001 - a configuration refuses sizes in any way
        return CANNOT_RUN, repr(error)
    options = OPTIONS | options | {"prepare": prepare or workers.without_pixtrals_image_processor}
    answer = _embeddings if architecture in _ENCODERS else Instance.answers
    with contextlib.ExitStack() as stack:
        instances = [stack.enter_context(Instance(each, **options)) for each in folders]
        try:
            fresh = [answer(instance) for instance in instances]
        except VllmError as error:
            return CANNOT_RUN, (
                re.findall(r"^\S*(?:Error|Exception)\b.*", str(error), re.M) or [str(error)[:200]]
            )[0]
        if fresh[0] == fresh[1] or "nan" in repr(fresh):
            return CANNOT_RUN, "its answers do not show its weights"
        try:
            refusals = {update(*move) for move in zip(instances, reversed(folders), strict=True)} - {None}
            answers = [answer(instance) for instance in instances]
        except VllmError as error:
            return WRONG, str(error)
    if answers != (fresh if refusals else fresh[::-1]):
        return WRONG, "its answers differ from a fresh start's"
    return (REFUSED, refusals.pop()) if refusals else (EQUAL, "")


def _embeddings(instance):
    return instance.embed(["t5 t17 t300", "t9 t44"])


def _update(llm, model):
    from rfork.errors import ForkError

    llm.start_weight_update()
    try:
        llm.update_weights({"update_info": {"model": model}})
    except ForkError as error:
        return error.detail
    llm.finish_weight_update()
    return None
