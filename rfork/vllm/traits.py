"""The fields of an identity under vLLM. None has a default: a renamed one must fail, not merge two pools."""

import os

import torch
from vllm import distributed
from vllm.config import CompilationMode, ModelConfig, ParallelConfig, VllmConfig
from vllm.platforms import current_platform

from rfork.engine.traits import as_fields
from rfork.errors import ForkError, Reason
from rfork.protocol.configs import as_json, config_field, without_origin
from rfork.protocol.identity import digest_of
from rfork.vllm import direct_reload, options, versions

# Which files they pick is in the content.
_DIFFER_ONLY_IN_FILES = {
    "auto",
    "hf",
    "mistral",
    "pt",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
}


def is_draft(vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """Return whether this is the draft of speculative decoding."""
    speculation = vllm_config.speculative_config
    return speculation is not None and model_config is speculation.draft_model_config


def config_traits(
    vllm_config: VllmConfig, model_config: ModelConfig, prefix: str, storage_format: str
) -> dict[str, str]:
    """Take these before the model is built, which may change the configuration."""
    try:
        traits = {
            "role": ("draft" if is_draft(vllm_config, model_config) else "target")
            + (prefix and f":{prefix}"),
            "storage_format": "auto" if storage_format in _DIFFER_ONLY_IN_FILES else storage_format,
            **_model_traits(model_config),
            **_parallel_traits(vllm_config.parallel_config, model_config.is_moe or _has_engram(vllm_config)),
            "kv_cache_dtype": vllm_config.cache_config.cache_dtype,
            "moe_backend": vllm_config.kernel_config.moe_backend,
            "linear_backend": vllm_config.kernel_config.linear_backend,
            "linear_backend_per_quant": as_json(vllm_config.kernel_config.linear_backend_per_quant),
            "attention_backend": vllm_config.attention_config.backend,
            "vllm_version": versions.vllm_version(),
            "torch_version": torch.__version__,
            "device": _device_kind(),
        }
    except AttributeError as error:
        raise ForkError(
            Reason.UNSUPPORTED_VLLM, f"vLLM {versions.vllm_version()} differs: {error}"
        ) from error
    return as_fields(traits)


def surrounding_traits(vllm_config: VllmConfig) -> dict[str, str]:
    """Return the engine's options, variables and plugins. Take these before the model is first built."""
    return {
        "options": options.weight_options(vllm_config),
        "variables": options.variables(),
        "plugins": options.plugins(),
        "reload_mode": direct_reload.mode(),
    }


def places_of(model_config: ModelConfig) -> set[str]:
    """Return the paths and names that the model goes by, none of which counts."""
    names = ("model", "model_weights", "tokenizer", "hf_config_path", "served_model_name")
    return {str(place).rstrip("/") for name in names if (place := getattr(model_config, name))}


def processing_traits(vllm_config: VllmConfig) -> dict[str, str]:
    """Return what else counts where a replica may take the seed's post-processed tensors."""
    return {
        # What post-processing leaves can depend on it, as an FP8 kernel's padding does.
        "compilation_mode": CompilationMode(vllm_config.compilation_config.mode or 0).name,
        "compilation_options": options.processing_options(vllm_config),
    }


def _model_traits(model_config: ModelConfig) -> dict[str, object]:
    config = without_origin(model_config.hf_config.to_dict())
    if model_config.word_embeddings_untied_by_checkpoint:
        # That is the checkpoint's doing, which a replica without its files has yet to learn.
        for level in (config, config.get("text_config") or {}):
            if "tie_word_embeddings" in level:
                level["tie_word_embeddings"] = True
    return {
        "architecture": ",".join(model_config.architectures),
        "model_config": config_field(config),
        "untied_by_checkpoint": model_config.word_embeddings_untied_by_checkpoint,
        "task": f"{model_config.runner_type}/{model_config.convert_type}/{model_config.model_impl}",
        "dtype": model_config.dtype,
        "quantization": model_config.quantization,
        "online_quantization": model_config.quantization_config
        and digest_of(repr(model_config.quantization_config)),
    }


def _has_engram(vllm_config: VllmConfig) -> bool:
    return getattr(vllm_config, "engram_config", None) is not None


def _parallel_traits(parallel: ParallelConfig, spans_data_ranks: bool) -> dict[str, object]:
    traits = {
        "tp_size": parallel.tensor_parallel_size,
        "tp_rank": distributed.get_tp_group().rank_in_group,
        "pp_size": parallel.pipeline_parallel_size,
        "pp_rank": distributed.get_pp_group().rank_in_group,
        "dcp_size": parallel.decode_context_parallel_size,
    }
    if (
        spans_data_ranks
    ):  # Only experts and Engram tables are sharded across data-parallel and prefill-context ranks.
        pcp_size = parallel.prefill_context_parallel_size
        traits |= {
            "expert_parallel": parallel.enable_expert_parallel,
            "expert_placement": parallel.expert_placement_strategy,
            "all2all_backend": parallel.all2all_backend,
            "dp_size": parallel.data_parallel_size,
            "dp_rank": parallel.data_parallel_rank,
            "pcp_size": pcp_size,
            "pcp_rank": distributed.get_pcp_group().rank_in_group if pcp_size > 1 else 0,
        }
    return traits


def _device_kind() -> str:
    if current_platform.is_cuda_alike():
        major, minor = torch.cuda.get_device_capability()
        return f"{current_platform.device_name} {major}.{minor}"
    return f"{current_platform.device_type} {os.uname().machine}"
