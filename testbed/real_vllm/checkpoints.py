"""Tiny seeded checkpoints that vLLM can generate from. Each generator fills a folder and returns it."""

import json
import shutil

import torch
from safetensors.torch import save_file

VOCAB = 512
HIDDEN = 256
INTERMEDIATE = 512
LAYERS = 2
HEADS = 4
KV_HEADS = 2
HEAD_SIZE = HIDDEN // HEADS
EXPERTS = 4
EXPERT_SIZE = 128
LORA_RANK = 8

LLAMA_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BFLOAT16_CONFIG = LLAMA_CONFIG | {"dtype": "bfloat16"}
_135M_CONFIG = BFLOAT16_CONFIG | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def llama(folder, seed=0, shards=1):
    """With another seed, this is also the draft for `draft_model` speculation."""
    return write(folder, LLAMA_CONFIG, llama_tensors(seed), shards)


def llama_135m(folder):
    """257 MiB, for where size matters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tensors = LlamaForCausalLM(LlamaConfig(**_135M_CONFIG)).bfloat16().state_dict()
    del tensors["lm_head.weight"]
    return write(folder, _135M_CONFIG, tensors)


def sharded(folder, seed=0):
    """The weights of `llama`, in three files with an index."""
    return llama(folder, seed, shards=3)


def tied(folder, seed=0):
    tensors = llama_tensors(seed)
    del tensors["lm_head.weight"]
    return write(folder, LLAMA_CONFIG | {"tie_word_embeddings": True}, tensors)


def tied_with_stored_head(folder, seed=0):
    tensors = llama_tensors(seed)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    return write(folder, LLAMA_CONFIG | {"tie_word_embeddings": True}, tensors)


def gptq(folder, seed=0):
    group = 128

    def quantize(weight):
        outputs, inputs = weight.shape
        groups = weight.float().T.reshape(-1, group, outputs)
        scales = groups.abs().amax(1, keepdim=True) / 7
        values = ((groups / scales).round() + 8).long().reshape(-1, 8, outputs)
        return {
            "qweight": (values << torch.arange(0, 32, 4)[:, None]).sum(1).int(),
            # Eight zero points of 8 to a word; the format stores each less one.
            "qzeros": torch.full((inputs // group, outputs // 8), 0x77777777, dtype=torch.int32),
            "scales": scales.squeeze(1).bfloat16(),
            "g_idx": torch.arange(inputs, dtype=torch.int32) // group,
        }

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": False, "sym": True}
    return _quantized_llama(folder, seed, config, quantize)


def w8a8(folder, seed=0):
    def quantize(weight):
        scale = weight.float().abs().amax(1, keepdim=True) / 127
        return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}

    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }
    return _quantized_llama(folder, seed, config, quantize)


def moe(folder, seed=0):
    config = BFLOAT16_CONFIG | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": HEAD_SIZE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_SIZE,
        "norm_topk_prob": True,
    }
    norms = {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
    layers = [_attention() | norms | _experts()] * LAYERS
    return write(folder, config, _random(_decoder(layers), seed, torch.bfloat16))


def mla(folder, seed=0):
    """DeepSeek-V2: one dense layer and one of experts, in the only head sizes that the CPU kernel has."""
    rank, nope, rope, value = 512, 128, 64, 128
    config = BFLOAT16_CONFIG | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": HEADS,
        "q_lora_rank": None,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": nope,
        "qk_rope_head_dim": rope,
        "v_head_dim": value,
        "first_k_dense_replace": 1,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_SIZE,
        "n_group": 1,
        "topk_group": 1,
    }
    attention = {
        "self_attn.q_proj": (HEADS * (nope + rope), HIDDEN),
        "self_attn.kv_a_proj_with_mqa": (rank + rope, HIDDEN),
        "self_attn.kv_a_layernorm": (rank,),
        "self_attn.kv_b_proj": (HEADS * (nope + value), rank),
        "self_attn.o_proj": (HIDDEN, HEADS * value),
    }
    layers = [attention | _mlp(), attention | _experts() | _mlp("mlp.shared_experts", EXPERT_SIZE)]
    return write(folder, config, _random(_decoder(layers), seed, torch.bfloat16))


def mla_with_yarn(folder, seed=0):
    """On a CPU, SGLang has no other rotary embedding for DeepSeek."""
    config = json.loads((mla(folder, seed) / "config.json").read_text())
    config |= {"moe_layer_freq": 1, "scoring_func": "softmax", "topk_method": "greedy"}
    config["rope_scaling"] = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def eagle(folder, seed=100):
    """An EAGLE draft for `llama`. It stores no embedding or head, so vLLM swaps in the target's."""
    shapes = {f"layers.0.{name}": shape for name, shape in (_attention() | _mlp()).items()}
    shapes |= {"layers.0.post_attention_layernorm": (HIDDEN,), "fc": (HIDDEN, 2 * HIDDEN)}
    return write(folder, LLAMA_CONFIG | {"num_hidden_layers": 1}, _random(shapes, seed))


def lora(folder, seed=200):
    """An adapter for `llama`, strong enough to change its tokens."""
    targets = _attention()
    shapes = {}
    for layer in range(LAYERS):
        for name, (outputs, inputs) in targets.items():
            prefix = f"base_model.model.model.layers.{layer}.{name}"
            shapes |= {f"{prefix}.lora_A": (LORA_RANK, inputs), f"{prefix}.lora_B": (outputs, LORA_RANK)}
    config = {
        "peft_type": "LORA",
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": [name.removeprefix("self_attn.") for name in targets],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(_random(shapes, seed), folder / "adapter_model.safetensors")
    return folder


def patched(folder):
    """`llama`, fine-tuned in a few rows of its embedding and head."""
    tensors = llama_tensors()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][300:305] *= -3
    return write(folder, LLAMA_CONFIG, tensors)


def mistral(folder, seed=0, rope_theta=10000.0):
    """In Mistral's own format, with no config.json."""
    words = {
        "model.embed_tokens": "tok_embeddings",
        "model.": "",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    } | {f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"}
    tensors = llama_tensors(seed)
    for theirs, ours in words.items():
        tensors = {name.replace(theirs, ours): tensor for name, tensor in tensors.items()}
    params = {
        "dim": HIDDEN,
        "n_layers": LAYERS,
        "head_dim": HEAD_SIZE,
        "hidden_dim": INTERMEDIATE,
        "n_heads": HEADS,
        "n_kv_heads": KV_HEADS,
        "norm_eps": 1e-6,
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "rope_theta": rope_theta,
    }
    (folder / "params.json").write_text(json.dumps(params))
    save_file(tensors, folder / "consolidated.safetensors")
    write_tokenizer(folder)
    return folder


def both_forms(folder):
    """Fine-tuned shards beside the consolidated file of their base."""
    save_file(llama_tensors(0), folder / "consolidated.safetensors")
    return sharded(folder, seed=1)


def bge_m3(folder, heads=0):
    """An encoder whose two extra heads come from files of their own."""
    _encoder(folder, "XLMRoberta", "BgeM3EmbeddingModel")
    for name, outputs in (("sparse_linear", 1), ("colbert_linear", HIDDEN)):
        weight = _random({"w": (outputs, HIDDEN)}, heads)["w.weight"]
        torch.save({"weight": weight, "bias": torch.zeros(outputs)}, folder / f"{name}.pt")
    return folder


def with_dense(folder, dense=0):
    """A sentence-transformers model that projects its embeddings to 64 values."""
    _encoder(folder, "Bert", "BertModel")
    configs = {
        "1_Pooling": {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": True},
        "2_Dense": {"in_features": HIDDEN, "out_features": 64, "bias": False},
    }
    for path, config in configs.items():
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    modules = [{"path": path, "type": f"sentence_transformers.models.{path[2:]}"} for path in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
    save_file(_random({"linear": (64, HIDDEN)}, dense), folder / "2_Dense" / "model.safetensors")
    return folder


def _encoder(folder, family, architecture):
    import transformers

    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = getattr(transformers, f"{family}Config")(**{name: LLAMA_CONFIG[name] for name in sizes})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tensors = getattr(transformers, f"{family}Model")(config, add_pooling_layer=False).state_dict()
    write(folder, config.to_dict() | {"architectures": [architecture], "dtype": "float32"}, tensors)


def without_weights(folder, dest):
    """Copy a model folder, less its weight files and their index."""
    shutil.copytree(folder, dest, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "*.pt"))
    return dest


def llama_tensors(seed=0, dtype=torch.float32):
    return _random(_decoder([_attention() | _mlp()] * LAYERS), seed, dtype)


def write(folder, config, tensors, shards=1):
    """Write a model folder. With `LLAMA_CONFIG` and `llama_tensors`, a test can make its own variant."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {}
    for shard in range(shards):
        names, file = list(tensors)[shard::shards], f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def write_tokenizer(folder):
    """The words are t0, t1, ...: enough for `vllm serve` to take and give text."""
    vocab = {f"t{token}": token for token in range(VOCAB)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "t0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def _quantized_llama(folder, seed, config, quantize):
    tensors = llama_tensors(seed, torch.bfloat16)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        for part, tensor in quantize(tensors.pop(name)).items():
            tensors[name.removesuffix("weight") + part] = tensor.contiguous()
    return write(folder, BFLOAT16_CONFIG | {"quantization_config": config}, tensors)


def _random(shapes, seed, dtype=torch.float32):
    """Each matrix keeps its input's scale, so every layer shows in the output. No norm is all ones."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        values = 1 + noise / 4 if len(shape) == 1 else noise / shape[1] ** 0.5
        tensors[f"{name}.weight"] = values.to(dtype)
    return tensors


def _decoder(layers):
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCAB, HIDDEN)}
    norms = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    for index, layer in enumerate(layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in (layer | norms).items()}
    return shapes


def _attention():
    return {
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
    }


def _mlp(prefix="mlp", size=INTERMEDIATE):
    return {
        f"{prefix}.gate_proj": (size, HIDDEN),
        f"{prefix}.up_proj": (size, HIDDEN),
        f"{prefix}.down_proj": (HIDDEN, size),
    }


def _experts():
    shapes = {"mlp.gate": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= _mlp(f"mlp.experts.{expert}", EXPERT_SIZE)
    return shapes
