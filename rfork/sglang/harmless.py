"""SGLang's options and environment variables that are left out of an identity. This module does not import SGLang.

Every other one counts, so what a later release adds is taken to matter. Leaving one out is safe if only a model's
constructor reads it, because all that the constructor makes is compared as well.
"""

import re

from rfork.engine.traits import option_pattern

OPTIONS = option_pattern(
    device=r"""device base_gpu_id gpu_id_step random_seed \w*watchdog_timeout sleep_on_idle use_ray numa_node
        custom_sigquit_handler gc_threshold gc_freeze_on_idle_secs""",
    disagg=r"(disaggregation|decoupled_spec|encoder)_(?!only)\w+ num_reserved_decode_tokens",
    exec=r"""features\.(\w*(watermark|return_|memory_saver|cpu_backup|logit_processor)\w*|sampling_\w+)
        graph\.(\w*cuda_?graph\w*|\w*torch_compile\w*) comm\.(pre_warm_nccl|enable_layerwise_nvtx_marker)
        kernel\.((sampling|grammar)_backend|\w*autotune\w*) moe\.(mooncake_ib_device|expert_distribution_\w+)""",
    lora=r"""enable_lora(_overlap_loading)? max_lora_(rank|chunk_size) max_(host|device)_loras
        lora_(target_modules|paths|backend|strict_loading|drain_wait_threshold) device_lora_eviction_policy""",
    memory=r"""\w*radix_(cache|eviction)\w* enable_hierarchical_cache hicache_\w+ \w*unified_cache_\w+
        enable_(lmcache|flexkv|page_major_kv_layout|linker_mla_dedup) (lmcache|flexkv)_config_file""",
    mm=r"\w*(media|_cache|worker_num|processor|transport)\w* trust_mm_content_hashes",
    model=r"""model_path revision load_format model_loader_extra_config download_dir trust_remote_code context_length
        json_model_override_args dtype quantization kv_cache_dtype weight_(loader|cache)_\w+ custom_weight_loader
        remote_instance_\w+ engine_info_bootstrap_port delete_ckpt_after_loading decrypted_\w+
        checkpoint_engine_wait_weights_before_ready""",
    observability=r"""log_\w+ \w*metric\w* \w*bucket\w* \w+_log_(interval|exclude_prefixes) crash_dump_folder
        gc_warning_threshold_secs enable_request_time_stats_logging stat_loggers kv_events_config
        load_(snapshot_publish_interval|publish_endpoint) enable_trace trace_modules otlp_\w+""",
    parallel=r"""\w+_port dist_\w+ nnodes node_rank (tp|pp|dp)_size pp_(max_micro_batch_size|async_batch_depth)
        load_balance_method enable_p2p_check""",
    schedule=r"""mem_fraction_static max_(running|queued)_requests\w* max_(total|prefill)_tokens chunked_prefill_size
        prefill_(decode_interval\w*|max_requests) \w*prefill_delayer\w* enable_(dynamic_chunking|mixed_chunk)
        schedule_\w+ \w*priority\w* \w*uniboost\w* shortest_prefill_aging_factor retraction_policy \w*page_size
        swa_(full_tokens_ratio|prefix_tails) disable_(hybrid_swa_memory|chunked_prefix_cache|overlap_schedule)
        num_continuous_decode_steps scheduler_recv_interval max_mamba_cache_size mamba_full_memory_ratio
        min_free_slots_delay prefill_only_disable_kv_cache""",
    serving=r"""host port fastapi_root_path grpc_\w+ \w*http2\w* enable_http_worker_reuseport \w*ssl_\w+ \w*api_key
        sidecar(_args)? \w*tokenizer\w* \w*warmups? checkpoint_prepare_on_startup served_model_name weight_version
        \w*chat_template\w* completion_template file_storage_path enable_(cache_report|response_store)
        return_(in|out)put_ids \w+_parser tool_server strip_thinking_cache enable_strict_thinking sampling_defaults
        preferred_sampling_params asr_max_\w+ allow_auto_truncate stream_(interval|response_default_include_usage)
        batch_notify_size incremental_streaming_output enable_streaming_session constrained_json_\w+""",
    spec=r"""speculative_(algorithm|num_steps|num_draft_tokens|eagle_topk|token_map|attention_mode|adaptive\w*)
        speculative_(draft|ngram|accept_threshold|moe)_\w+ speculative_use_(rejection_sampling|block_verification)
        speculative_\w+_block_size spec_trace_dir""",
)
"""Matches `section.option` if that does not reach the weights, or another field of the identity covers it."""

_VARIABLES = r"""
    (|DG_|JIT_|CUTE_AOT_)CACHE_DIR (CUDA_COREDUMP|TORCH_PROFILER|EXPERT_DISTRIBUTION_RECORDER|MOE_CONFIG)_DIR
    LOGGING_CONFIG_PATH (JIT_)?LOG_LEVEL LOG_(GC|MS|FORWARD_ITERS|REQUEST_\w+|SCHEDULER_STATUS_\w+) TRACE_(ASYNC|LEVEL)
    PROFILE_(V2|WITH_STACK|RECORD_SHAPES) BUILD_(COMMIT|URL) IMAGE_TAG RUN_ID DP_RANK PLUGINS (HOST|ZMQ_SOURCE)_IP
    DISAGGREGATION_\w+ HICACHE_\w+ SET_CPU_AFFINITY CPU_OMP_THREADS_BIND \w+_TIMEOUT(_S|_MS|_SECS)? TIMEOUT_KEEP_ALIVE
"""
# A Kubernetes Service named `sglang-gemma` sets SGLANG_GEMMA_SERVICE_HOST, SGLANG_GEMMA_PORT_80_TCP and more.
_ADDRESSES = r"(\w+_)?(SERVICE_(HOST|PORT_\w+)|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_ADDR)?)?)"
VARIABLES = re.compile(f"SGL(ANG)?_({'|'.join([*_VARIABLES.split(), _ADDRESSES])})")
"""Matches the whole name of a variable that does not reach the weights."""
