"""vLLM's options, environment variables and plugins as fields of an identity.

Each one counts unless it is listed here, so what a later release adds is taken to matter. Leaving an option out
is safe if only a model's constructor reads it, because all that the constructor makes is compared as well.
"""

import os
import re

from vllm import envs
from vllm.config import VllmConfig

from rfork.engine.traits import changed_options, option_pattern, outside_plugins, plugins_field, safe_to_show
from rfork.protocol.configs import config_field

# These reach neither the weights nor a compiled graph, or another field of the identity covers them.
_NEVER_COUNT = option_pattern(
    engine="""instance_id shutdown_timeout optimization_level performance_mode num_hash_lookahead_tokens
        (load|device|offload|quant|scheduler|lora|speculative|aux_output|structured_outputs|reasoning)_config
        (observability|logging|profiler|watchdog|watermark|model_share|weight_transfer)_config
        (kv|ec)_(transfer|events|manager)_config""",
    model_config=r"""model model_weights hf_\w+ tokenizer \w*revision served_model_name config_format
        runner convert dtype quantization quantization_config model_impl word_embeddings_untied_by_checkpoint
        trust_remote_code skip_tokenizer_init seed \w*max_model_len enforce_eager allow\w+ \w*logprobs\w*
        \w*generation_config logits_processors io_processor_plugin renderer_num_workers return_sampling_mask
        use_fp64_gumbel \w*sleep\w+ enable_(cumem_allocator|nccl_comm_suspend) checkpoint_prepare_on_startup
        multimodal_config\.(\w+_cache_\w+|\w+_ipc\w*|mm_hasher_algorithm|media_io_kwargs|\w+_scale_path)""",
    cache_config=r"""cache_dtype gpu_memory_utilization num_[cg]pu_blocks\w* \w*prefix_\w+ \w*block_size\w*
        \w*page_size_padded kv_cache_(memory_bytes|size_tokens|max_concurrency) kv_offloading_\w+
        mamba_cache_mode \w*extensible_kv_cache\w* cache_hit_alignment_tokens""",
    parallel_config=r"""_\w+ \w*rank\w* nnodes master_\w+ data_parallel_\w+ \w*timeout_\w+ \w*numa_\w+
        ray_\w+ placement_group distributed_executor_backend worker_extension_cls assigned_physical_gpu_ids
        max_parallel_loading_workers \w*fault_tolerance\w* dp_sync_interval disable_nccl_\w+ world_size
        (tensor|pipeline|\w+_context)_parallel_size enable_(expert_parallel|ep_weight_filter|shm_tensor_arena)
        expert_placement_strategy all2all_backend elastic_ep_max_dp_size is_moe_model""",
    attention_config=r"backend",
    kernel_config=r"(moe|linear)_backend\w* \w*(autotune|warmup)",
    compilation_config=r"""mode \w*(_dir|_path|_time) traced_files static_\w+ (en|dis)abled_custom_ops \w*_sizes
        compile_(cache_save_format|ranges_endpoints) (?!cudagraph_copy_inputs)\w*(cudagraph|decoder_replay)\w*""",
)
# These reach a graph, but the weights only by way of the constructor.
_ONLY_GRAPHS = option_pattern(
    model_config=r"""enable_prompt_embeds disable_cascade_attn multimodal_config\.limit_per_prompt
        multimodal_config\.(\w+_mm_embed\w+|skip_mm_profiling|interleave_mm_strings)""",
    parallel_config=r"disable_custom_all_reduce",
)
# Post-processing may consult these, and only in the processed layout does a replica take its result.
_ONLY_PROCESSED = option_pattern(compilation_config=".*", kernel_config="ir_op_priority.*")

# Beside those that vLLM keeps out of its own key for compiled code.
_HARMLESS_VARIABLES = r"""
    \w+_SIDE_CHANNEL_(HOST|PORT) \w+_TIMEOUT(_S|_SECONDS)? (CUDART|NCCL)_SO_PATH NCCL_INCLUDE_PATH RUST_FRONTEND_PATH
    CONFIGURE_LOGGING DISABLE_LOG_LOGO LOG_(BATCHSIZE_INTERVAL|MODEL_INSPECTION) DEBUG_(MFU_METRICS|WORKSPACE)
    (GC|PATTERN_MATCH)_DEBUG \w+_SCOPES_FOR_PROFILING MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS USAGE_SOURCE IMAGE_TAG
    ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN BUILD_(COMMIT|PIPELINE|URL) DOCKER_BUILD_CONTEXT USE_PRECOMPILED(_RUST)?
    SKIP_PRECOMPILED_VERSION_SUFFIX DP_(RANK|RANK_LOCAL|SIZE) (RAY|USE_RAY_COMPILED_DAG|P2P|MOONCAKE|LORA_RESOLVER)_\w+
    CPU_(OMP_THREADS_BIND|NUM_OF_RESERVED_CPU) COMPILE_(CACHE_SAVE_FORMAT|ON_ONE_RANK) DISABLE_COMPILE_CACHE
    USE_(AOT_COMPILE|MEGA_AOT_ARTIFACT|STANDALONE_COMPILE) PLUGINS PROCESS_NAME_PREFIX GPU_NIC_PCIE_MAPPING
    ALLOW_(CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE|INSECURE_SERIALIZATION|LONG_MAX_MODEL_LEN|RUNTIME_LORA_UPDATING)
    NIC_SELECTION_VARS
"""
_IS_HARMLESS = re.compile(f"VLLM_({'|'.join(_HARMLESS_VARIABLES.split())})").fullmatch
_PLUGIN_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins")


def weight_options(config: VllmConfig) -> str:
    """Return the options that may shape the weights as they are loaded."""
    return config_field(dict(changed_options(config, "", [_NEVER_COUNT, _ONLY_GRAPHS, _ONLY_PROCESSED])))


def processing_options(config: VllmConfig) -> str:
    """Return the further options that may shape the weights as they are post-processed."""
    counted = changed_options(config, "", [_NEVER_COUNT, _ONLY_GRAPHS])
    return config_field({name: value for name, value in counted if _ONLY_PROCESSED.fullmatch(name)})


def graph_options(config: VllmConfig) -> dict[str, object]:
    """Return the options that may shape a compiled graph, whether or not vLLM's own key has them."""
    return dict(changed_options(config, "", [_NEVER_COUNT]))


def variables() -> str:
    """Return vLLM's environment variables as a field of an identity.

    Only names that vLLM declares: a Kubernetes Service named `vllm-gemma` sets VLLM_GEMMA_PORT and more.
    """
    declared = {*envs.compile_factors(), "VLLM_ZENTORCH_WEIGHT_PREPACK"} & os.environ.keys()
    counted = (name for name in declared if name.startswith("VLLM_") and not _IS_HARMLESS(name))
    return config_field({name: safe_to_show(name, os.environ[name]) for name in counted})


def plugin_modules() -> dict[str, str]:
    """Return the module of each plugin that vLLM loads in a worker, by name. vLLM's own and rfork are left out."""
    return outside_plugins(_PLUGIN_GROUPS, envs.VLLM_PLUGINS)


def plugins() -> str:
    """Return vLLM's plugins as a field of an identity."""
    return plugins_field(plugin_modules())
