"""What rfork relies on in vLLM, and how versions differ. Importing this file does not import vLLM."""

import importlib
import re
from importlib import resources
from typing import TYPE_CHECKING, Any

from rfork.errors import ForkError, Reason

if TYPE_CHECKING:
    from torch import nn
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

TESTED_VERSIONS: tuple[str, ...] = tuple(
    re.findall(
        r"^vllm==(\d+\.\d+)", (resources.files(__package__) / "releases.txt").read_text(), re.MULTILINE
    )
)
"""Such as "0.32", oldest first."""

_LOADERS = "vllm.model_executor.model_loader"
_RELIED_ON = (
    (f"{_LOADERS}.base_loader", "BaseModelLoader.create_model"),
    (f"{_LOADERS}.default_loader", "DefaultModelLoader.get_all_weights"),
    (f"{_LOADERS}.default_loader", "DefaultModelLoader._prepare_weights"),
    (f"{_LOADERS}.default_loader", "DefaultModelLoader.Source.is_unused_weight"),
    (f"{_LOADERS}.dummy_loader", "DummyModelLoader"),
    (f"{_LOADERS}.runai_streamer_loader", "RunaiModelStreamerLoader._prepare_weights"),
    (f"{_LOADERS}.sharded_state_loader", "ShardedStateLoader"),
    (f"{_LOADERS}.weight_utils", "hf_api"),
    (f"{_LOADERS}.weight_utils", "hf_fs"),
    ("vllm.transformers_utils.repo_utils", "resolve_revision"),
    (f"{_LOADERS}.ep_weight_filter", "should_skip_weight"),
    (f"{_LOADERS}.utils", "process_weights_after_loading"),
    ("vllm.model_executor.utils", "weights_already_processed"),
    (
        "vllm.model_executor.layers.quantization.base_config",
        "QuantizeMethodBase.supports_pre_processed_weights",
    ),
    ("vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT"),
    ("vllm.model_executor.models.utils", "is_pp_missing_parameter"),
    ("vllm.config", "CompilationConfig.static_forward_context"),
    ("vllm.config", "CompilationConfig.static_all_moe_layers"),
    ("vllm.config", "VllmConfig.try_verify_and_update_config"),
    ("vllm.distributed", "get_world_group"),
    ("vllm.distributed", "get_tp_group"),
    ("vllm.distributed", "get_pp_group"),
    ("vllm.distributed", "get_pcp_group"),
    ("vllm.distributed", "get_dp_group"),
    ("vllm.envs", "environment_variables"),
    ("vllm.utils.torch_utils", "set_default_torch_dtype"),
)
FOR_CACHES = (
    ("vllm.compilation.caching", "aot_compile_hash_factors"),
    ("vllm.compilation.counter", "compilation_counter.num_aot_compiles"),
    ("vllm.config", "CompilationMode"),
    ("torch._inductor.runtime.cache_dir_utils", "default_cache_dir"),
)
FOR_UPDATES = (
    (f"{_LOADERS}.reload.inplace", "reload_weights"),
    (f"{_LOADERS}.reload.layerwise", "_place_kernel_tensors"),
    ("vllm.v1.engine.core", "EngineCoreProc.run_busy_loop"),
    ("vllm.v1.engine.core", "EngineCoreProc._handle_client_request"),
    ("vllm.v1.engine.core", "EngineCoreProc.set_weight_version"),
)


def vllm_version() -> str:
    """Of the vLLM that is installed."""
    return str(importlib.import_module("vllm.version").__version__)


def unsupported() -> ForkError | None:
    """Why this vLLM can only read storage, if it lacks something."""
    for module, path in _RELIED_ON:
        if find(module, path) is None:
            tested = f"{TESTED_VERSIONS[0]} to {TESTED_VERSIONS[-1]}"
            return ForkError(
                Reason.UNSUPPORTED_VLLM, f"vLLM {vllm_version()} lacks {module}.{path}; tested are {tested}"
            )
    return None


def bind_loader(model: "nn.Module", loader: "BaseModelLoader") -> None:
    """0.35 reloads a model through the loader that is bound to it."""
    if bind := find(f"{_LOADERS}.base_loader", "bind_model_loader"):
        bind(model, loader)


def tracks_loaded_parameters() -> bool:
    """Whether the user chose direct reload, which records the first load's layout."""
    return bool(find("vllm.envs", "VLLM_RELOAD_MODE") == "direct")


def find(module: str, path: str) -> Any:
    """What this vLLM has at a dotted path in a module, or None."""
    try:
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            # A dataclass field with a default factory is no attribute of its class.
            found = getattr(found, "__dataclass_fields__", {}).get(name) or getattr(found, name)
    except (ImportError, AttributeError):
        return None
    return found
