"""The fields of an identity under SGLang. Each option and variable counts unless `harmless.py` lists it."""

import os
from typing import Any

import torch
from sglang.srt.arg_groups.arg_utils import namespace_of, record_fields
from sglang.srt.environ import envs
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, PLATFORM_PLUGINS_GROUP
from sglang.srt.runtime_context import get_device, get_model, get_parallel, get_server_args

from rfork.engine.traits import as_fields, outside_plugins, safe_to_show
from rfork.protocol.configs import config_field, without_origin
from rfork.sglang import harmless
from rfork.sglang.versions import sglang_version

_SIZES = ("tp_size", "pp_size", "attn_tp_size", "moe_ep_size")
_RANKS = ("tp_rank", "pp_rank", "attn_tp_rank", "attn_cp_rank", "attn_dcp_rank", "moe_ep_rank", "moe_tp_rank")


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
            **{name: getattr(get_parallel(), name) for name in (*_SIZES, *_RANKS)},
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
        name for name in changed if not harmless.OPTIONS.fullmatch(name) or (also and name.startswith(also))
    )
    return config_field({name: safe_to_show(name, changed[name]) for name in counted})


def variables() -> str:
    """Return SGLang's environment variables as a field of an identity."""
    own = (name for name in os.environ if name.startswith(("SGLANG_", "SGL_")))
    return config_field(
        {n: safe_to_show(n, os.environ[n]) for n in own if not harmless.VARIABLES.fullmatch(n)}
    )


def plugin_modules() -> dict[str, str]:
    """Return the module of each plugin that SGLang loads, by name."""
    allowed = [name.strip() for name in (envs.SGLANG_PLUGINS.get() or "").split(",") if name.strip()]
    return outside_plugins([PLATFORM_PLUGINS_GROUP], None) | outside_plugins(
        [GENERAL_PLUGINS_GROUP], allowed or None
    )
