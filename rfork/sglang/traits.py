"""The fields of an identity under SGLang.

Each option and variable counts unless it is listed here, so what a later release adds is taken to matter. Leaving one
out is safe if only a model's constructor reads it, because all that the constructor makes is compared as well.
"""

import os
import re
from typing import Any

import torch
from sglang.srt.arg_groups.arg_utils import namespace_of, record_fields
from sglang.srt.environ import envs
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, PLATFORM_PLUGINS_GROUP
from sglang.srt.runtime_context import get_device, get_model, get_parallel, get_server_args

from rfork.engine.traits import as_fields, option_pattern, outside_plugins, safe_to_show
from rfork.protocol.configs import config_field, without_origin
from rfork.sglang.versions import sglang_version

# These do not reach the weights, or another field of the identity covers them.
_NEVER_COUNT = option_pattern(
    engine=r"(device|lora|memory|observability|schedule|serving|spec|exec\.graph)\..*",
    disagg=r"(disaggregation|decoupled_spec|encoder)_(?!only)\w+ num_reserved_decode_tokens",
    exec=r"""features\.(\w*(watermark|return_|memory_saver|cpu_backup|logit_processor)\w*|sampling_\w+)
        kernel\.((sampling|grammar)_backend|\w*autotune\w*) moe\.(mooncake_ib_device|expert_distribution_\w+)
        comm\.(pre_warm_nccl|enable_layerwise_nvtx_marker)""",
    mm=r"\w*(media|_cache|worker_num|processor|transport)\w* trust_mm_content_hashes",
    model=r"""model_path revision load_format model_loader_extra_config download_dir trust_remote_code context_length
        json_model_override_args dtype quantization kv_cache_dtype weight_(loader|cache)_\w+ custom_weight_loader
        remote_instance_\w+ engine_info_bootstrap_port delete_ckpt_after_loading decrypted_\w+
        checkpoint_engine_wait_weights_before_ready""",
    parallel=r"""\w+_port dist_\w+ nnodes node_rank (tp|pp|dp)_size pp_(max_micro_batch_size|async_batch_depth)
        load_balance_method enable_p2p_check""",
)
# A Kubernetes Service named `sglang-gemma` sets SGLANG_GEMMA_SERVICE_HOST, SGLANG_GEMMA_PORT_80_TCP and more.
_HARMLESS_VARIABLES = re.compile(
    r"_(DIR|PATH|HOME|HOST|IP|PID|ADDR|URL)$|_PORT(_|$)|TIMEOUT|_LOG(GING)?(_|$)|PROFIL|TRACE|BUILD|IMAGE_TAG"
    r"|^SGLANG_(RUN_ID|DP_RANK|PLUGINS|DISAGGREGATION_\w+|HICACHE_\w+|SET_CPU_AFFINITY|CPU_OMP_THREADS_BIND)$"
)
_PARALLEL = (
    *(
        "tp_size",
        "tp_rank",
        "pp_size",
        "pp_rank",
        "attn_tp_size",
        "attn_tp_rank",
        "attn_cp_rank",
        "attn_dcp_rank",
    ),
    *("moe_ep_size", "moe_ep_rank", "moe_tp_rank"),
)


def model_traits(model_config: Any) -> dict[str, str]:
    """Return the fields for the model, its rank and its device. Take these before the model is built."""
    kind, config = get_device().device, without_origin(model_config.hf_config)
    for level in (config, config.get("text_config") or {}):
        level.pop("context_len", None)  # SGLang notes `--context-length` here.
    return as_fields(
        {
            "role": "target",
            "architecture": ",".join(model_config.hf_config.architectures),
            "model_config": config_field(config),
            "dtype": model_config.dtype,
            "quantization": model_config.quantization,
            "kv_cache_dtype": get_model().kv_cache_dtype,
            **{name: getattr(get_parallel(), name) for name in _PARALLEL},
            "sglang_version": sglang_version(),
            "torch_version": torch.__version__,
            "device": f"{kind} {torch.cuda.get_device_capability() if kind == 'cuda' else os.uname().machine}",
        }
    )


def options(also: str = "") -> str:
    """Return the server's options that may shape the weights, and those whose names start with `also`."""
    arguments = get_server_args()
    sections, values = namespace_of(type(arguments)), arguments.resolved_dict()
    changed = {
        f"{sections.get(field.name, 'other')}.{field.name}": value
        for field in record_fields(type(arguments))
        if (value := values[field.name]) not in (field.default, [], {}) and not field.name.startswith("_")
    }
    counted = (
        name for name in changed if not _NEVER_COUNT.fullmatch(name) or (also and name.startswith(also))
    )
    return config_field({name: safe_to_show(name, changed[name]) for name in counted})


def variables() -> str:
    """Return SGLang's environment variables as a field of an identity."""
    own = (name for name in os.environ if name.startswith(("SGLANG_", "SGL_")))
    return config_field({n: safe_to_show(n, os.environ[n]) for n in own if not _HARMLESS_VARIABLES.search(n)})


def plugin_modules() -> dict[str, str]:
    """Return the module of each plugin that SGLang loads, by name."""
    allowed = [name.strip() for name in (envs.SGLANG_PLUGINS.get() or "").split(",") if name.strip()]
    return outside_plugins([PLATFORM_PLUGINS_GROUP], None) | outside_plugins(
        [GENERAL_PLUGINS_GROUP], allowed or None
    )
