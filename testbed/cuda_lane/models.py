"""Tiny models: each one's config.json, and the shapes of its tensors before any quantization."""

from dataclasses import dataclass

HIDDEN, INNER, VOCAB, HEAD, EXPERTS = 256, 512, 512, 128, 4


@dataclass(frozen=True)
class Model:
    config: dict
    shapes: dict


def _weights(prefix, **shapes):
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _with_biases(weights):
    return weights | {name.replace("weight", "bias"): shape[:1] for name, shape in weights.items()}


def _mlp(prefix="mlp"):
    return _weights(prefix, gate_proj=(INNER, HIDDEN), up_proj=(INNER, HIDDEN), down_proj=(HIDDEN, INNER))


def _experts():
    shapes = _weights("mlp", gate=(EXPERTS, HIDDEN))
    for expert in range(EXPERTS):
        shapes |= _mlp(f"mlp.experts.{expert}")
    return shapes


def _decoder(*layers):
    shapes = _weights("model", embed_tokens=(VOCAB, HIDDEN), norm=(HIDDEN,))
    for index, layer in enumerate(layers):
        prefix = f"model.layers.{index}"
        shapes |= _under(prefix, layer)
        shapes |= _weights(prefix, input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    return shapes | {"lm_head.weight": (VOCAB, HIDDEN)}


def _config(architecture, model_type, **fields):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "max_position_embeddings": 256,
        "num_hidden_layers": 2,
        "tie_word_embeddings": False,
        "vocab_size": VOCAB,
    } | fields


_HEADS = {"head_dim": HEAD, "num_attention_heads": 2, "num_key_value_heads": 1}
_ROUTING = {"moe_intermediate_size": INNER, "num_experts_per_tok": 2}
_ATTENTION = _weights(
    "self_attn",
    q_proj=(2 * HEAD, HIDDEN),
    k_proj=(HEAD, HIDDEN),
    v_proj=(HEAD, HIDDEN),
    o_proj=(HIDDEN, 2 * HEAD),
)
_QK_NORMS = _weights("self_attn", q_norm=(HEAD,), k_norm=(HEAD,))

LLAMA = Model(_config("LlamaForCausalLM", "llama", **_HEADS), _decoder(*[_ATTENTION | _mlp()] * 2))

QWEN3_MOE = Model(
    _config("Qwen3MoeForCausalLM", "qwen3_moe", **_HEADS, **_ROUTING, num_experts=EXPERTS),
    _decoder(*[_ATTENTION | _QK_NORMS | _experts()] * 2),
)

_SPARSE_MLA = (
    _weights(
        "self_attn",
        q_a_proj=(256, HIDDEN),
        q_a_layernorm=(256,),
        q_b_proj=(16 * (128 + 64), 256),
        kv_a_proj_with_mqa=(512 + 64, HIDDEN),
        kv_a_layernorm=(512,),
        kv_b_proj=(16 * (128 + 128), 512),
        o_proj=(HIDDEN, 16 * 128),
    )
    | _weights(
        "self_attn.indexer", wq_b=(64 * 128, 256), wk=(128, HIDDEN), weights_proj=(64, HIDDEN), k_norm=(128,)
    )
    | {"self_attn.indexer.k_norm.bias": (128,)}
)
DEEPSEEK_V32 = Model(
    _config(
        "DeepseekV32ForCausalLM",
        "deepseek_v32",
        **_ROUTING,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=256,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        index_n_heads=64,
        index_head_dim=128,
        index_topk=2048,
        first_k_dense_replace=1,
        n_routed_experts=EXPERTS,
        n_shared_experts=1,
        n_group=2,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
    _decoder(
        _SPARSE_MLA | _mlp(),
        _SPARSE_MLA
        | _experts()
        | _mlp("mlp.shared_experts")
        | {"mlp.gate.e_score_correction_bias": (EXPERTS,)},
    ),
)

GPT_OSS = Model(
    _config(
        "GptOssForCausalLM",
        "gpt_oss",
        head_dim=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        sliding_window=64,
        swiglu_limit=7.0,
    ),
    _decoder(
        *[
            _with_biases(_ATTENTION | _weights("mlp", router=(EXPERTS, HIDDEN)))
            | {"self_attn.sinks": (4,)}
            | _under(
                "mlp.experts",
                {"gate_up_proj_bias": (EXPERTS, 2 * INNER), "down_proj_bias": (EXPERTS, HIDDEN)},
            )
        ]
        * 2
    ),
)

_SIGLIP_LAYER = (
    _weights("self_attn", **dict.fromkeys(("q_proj", "k_proj", "v_proj", "out_proj"), (128, 128)))
    | _weights("mlp", fc1=(256, 128), fc2=(128, 256))
    | {"layer_norm1.weight": (128,), "layer_norm2.weight": (128,)}
)
_SIGLIP = _weights("embeddings", position_embedding=(4, 128)) | _with_biases(
    _weights("embeddings", patch_embedding=(128, 3, 14, 14))
    | _under("encoder.layers.0", _SIGLIP_LAYER)
    | {"post_layernorm.weight": (128,)}
)
# Most of vLLM's other vision models need torchvision to be imported.
PALIGEMMA = Model(
    {
        "architectures": ["PaliGemmaForConditionalGeneration"],
        "model_type": "paligemma",
        "dtype": "bfloat16",
        "image_token_index": VOCAB - 1,
        "projection_dim": HIDDEN,
        "text_config": _config(
            "GemmaForCausalLM", "gemma", **_HEADS, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True
        ),
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "image_size": 28,
            "patch_size": 14,
            "vision_use_head": False,
        },
    },
    {f"language_model.{name}": shape for name, shape in LLAMA.shapes.items() if name != "lm_head.weight"}
    | _under("vision_tower.vision_model", _SIGLIP)
    | _with_biases(_weights("multi_modal_projector", linear=(HIDDEN, 128))),
)

_PIXTRAL = _weights("vision_tower", patch_conv=(128, 3, 14, 14), ln_pre=(128,)) | _weights(
    "vision_tower.transformer.layers.0",
    attention_norm=(128,),
    ffn_norm=(128,),
    **{f"attention.{name}_proj": (128, 128) for name in "qkvo"},
    **{f"feed_forward.{name}_proj": (128, 128) for name in ("gate", "up", "down")},
)
MISTRAL3 = Model(
    {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": LLAMA.config | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"},
        "vision_config": PALIGEMMA.config["vision_config"]
        | {"model_type": "pixtral", "intermediate_size": 128},
    },
    _under("language_model", LLAMA.shapes)
    | _PIXTRAL
    | _weights(
        "multi_modal_projector",
        norm=(128,),
        linear_1=(HIDDEN, 128),
        linear_2=(HIDDEN, HIDDEN),
        **{"patch_merger.merging_layer": (128, 512)},
    ),
)
# Its language model alone, for `--language-model-only`.
BLIP2 = Model(
    {
        "architectures": ["Blip2ForConditionalGeneration"],
        "model_type": "blip-2",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": LLAMA.config,
        "vision_config": {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1},
        "qformer_config": {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1},
    },
    _under("language_model", LLAMA.shapes) | {"query_tokens": (1, 32, 128)},
)

# The inner size, then that of a group's two states.
_MAMBA_CONVOLVED = INNER + 2 * 128
_MAMBA = (
    _weights(
        "mamba", in_proj=(INNER + _MAMBA_CONVOLVED + 16, HIDDEN), out_proj=(HIDDEN, INNER), norm=(INNER,)
    )
    | _with_biases(_weights("mamba", conv1d=(_MAMBA_CONVOLVED, 1, 4)))
    | _under("mamba", dict.fromkeys(("A_log", "D", "dt_bias"), (16,)))
)
_GRANITE_MLP = _weights("shared_mlp", input_linear=(2 * INNER, HIDDEN), output_linear=(HIDDEN, INNER))
# Its Mamba layer keeps a view of the convolution's weight.
GRANITE_HYBRID = Model(
    _config(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        **_HEADS,
        layer_types=["mamba", "attention"],
        mamba_n_heads=16,
        mamba_d_head=32,
        mamba_d_state=128,
        mamba_n_groups=1,
        num_local_experts=0,
        shared_intermediate_size=INNER,
    ),
    _decoder(_MAMBA | _GRANITE_MLP, _ATTENTION | _GRANITE_MLP),
)

_DELTA_NET = _weights(
    "linear_attn",
    in_proj_qkvz=(6 * HEAD, HIDDEN),
    in_proj_ba=(4, HIDDEN),
    conv1d=(4 * HEAD, 1, 4),
    norm=(HEAD,),
    out_proj=(HIDDEN, 2 * HEAD),
) | _under("linear_attn", {"A_log": (2,), "dt_bias": (2,)})
_GATED_ATTENTION = _ATTENTION | _QK_NORMS | _weights("self_attn", q_proj=(4 * HEAD, HIDDEN))
_SHARED_EXPERT = _mlp("mlp.shared_expert") | _weights("mlp", shared_expert_gate=(1, HIDDEN))
QWEN3_NEXT = Model(
    _config(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        **_HEADS,
        **_ROUTING,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        num_experts=EXPERTS,
        shared_expert_intermediate_size=INNER,
    ),
    _decoder(_DELTA_NET | _experts() | _SHARED_EXPERT, _GATED_ATTENTION | _experts() | _SHARED_EXPERT),
)
