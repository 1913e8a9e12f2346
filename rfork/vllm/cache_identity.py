"""What a rank's compiled code depends on: vLLM's own key, and all that this leaves out."""

import os
from collections.abc import Iterable

import torch
from torch import nn
from torch._inductor import config as inductor_config
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform

from rfork.files.key import CacheKey
from rfork.files.manifest import files_identity
from rfork.files.platform import platform_traits
from rfork.protocol.identity import Identity, digest_of
from rfork.vllm import traits
from rfork.vllm.device_traits import device_traits
from rfork.weights import plain
from rfork.weights.layouts.state import walk_model, weight_names

_FAMILY = ("architecture", "dtype", "quantization", "tp_size", "pp_size")
_PLATFORM = ("vllm_version", "torch_version", "device")


def cache_identity(config: VllmConfig, key: CacheKey) -> Identity:
    """Take it before the model is built. Its family, such as a model's fine-tunes, share their kernels."""
    model, parallel = traits.config_traits(config, config.model_config, "", "auto"), config.parallel_config
    switches = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TORCHINDUCTOR_") and not name.endswith(("_DIR", "_THREADS"))
    }
    ignored_by_vllm = [parallel.disable_custom_all_reduce, config.compilation_config.cudagraph_copy_inputs]
    return files_identity(
        "compiled",
        key,
        digest_of(
            [compiles(config) and str(aot_compile_hash_factors(config)), model, switches, ignored_by_vllm]
        ),
        {
            **platform_traits(),
            **device_traits(),
            **{name: model[name] for name in _PLATFORM},
            "torch_build": str(torch.version.git_version),
            "rank": f"{parallel.rank}/{parallel.data_parallel_index}",
        },
        digest_of([config.model_config.get_hidden_size(), *(model[name] for name in _FAMILY)]),
    )


def compiles(config: VllmConfig) -> bool:
    """False in eager mode, which has kernels but no graphs."""
    return bool(config.compilation_config.mode != CompilationMode.NONE)


def bakes_in_weights(config: VllmConfig) -> bool:
    """Whether Inductor freezes the weights into the graph, which then fits no other process."""
    options = config.compilation_config.inductor_compile_config
    tunes_on_cpu = current_platform.is_cpu() and options.get("max_autotune")
    return bool(inductor_config.freezing or options.get("freezing") or tunes_on_cpu)


def compiled_for(identity: Identity, models: Iterable[nn.Module]) -> str:
    """A digest of all that a trace turns into constants, such as a scale that came from the checkpoint."""
    # A new cache key does not outdate what is on the disk.
    outline: list[object] = [identity.as_dict() | {"cache_key": None}]
    for contents in map(walk_model, models):
        tensors = {name: contents.tensors[name] for name in weight_names(contents)}
        outline += [
            {name: [str(t.dtype), t.shape, t.stride()] for name, t in tensors.items()},
            # Not integers: some are handles of this process.
            {
                path: plain.encode(slot.value)
                for path, slot in contents.plain.items()
                if plain.holds(float, slot.value)
            },
        ]
    return digest_of(outline)
