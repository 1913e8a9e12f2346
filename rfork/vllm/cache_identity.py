"""What a rank's compiled code depends on: vLLM's own key, and all that this leaves out."""

from collections.abc import Iterable
from pathlib import Path

from torch._inductor import config as inductor_config
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from rfork.caches.cache import Cache
from rfork.caches.factors import DIGESTS, Factors, factors_of
from rfork.caches.kernels import StartupPlans, kernel_caches, pin_triton_folder
from rfork.caches.key import CacheKey
from rfork.engine.forked_caches import compiled_identity, inductor_switches
from rfork.engine.loaded_model import LoadedModel
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity, digest_of
from rfork.vllm import graph_key, options, traits
from rfork.weights.attribute_digests import attribute_digests
from rfork.weights.layouts.state import walk_model, weight_names

_FAMILY = ("architecture", "dtype", "quantization", "tp_size", "pp_size")
# These fields of the weights' identity say only which values they have.
_OF_VALUES = {"seed", "storage_format", "storage_config", "model_url", "model_deploy_strategy_name"}
_PLATFORM = ("vllm_version", "torch_version", "device")


def cache_identity(config: VllmConfig, key: CacheKey, hosts: list[str]) -> tuple[Identity, Factors]:
    """Return the identity of a rank's caches, and the factors of its content.

    Take it before the model is built. A family, such as a model's fine-tunes, shares its kernels. `hosts` names the
    host of each rank.
    """
    model, parallel = traits.config_traits(config, config.model_config, "", "auto"), config.parallel_config
    vllms_key, factors = graph_key.without_location(config) if compiles(config) else (None, {})
    left_out = {
        "options": options.graph_options(config),
        "variables": inductor_switches(),
        "plugins": options.plugins(),
        "topology": _topology(config, hosts),
    }
    identity = compiled_identity(
        key,
        [vllms_key, model, left_out],
        [config.model_config.get_hidden_size(), *(model[name] for name in _FAMILY)],
        {name: model[name] for name in _PLATFORM}
        | {"rank": f"{parallel.rank}/{parallel.data_parallel_index}"},
    )
    return identity, factors | factors_of(model) | factors_of(left_out)


def compiles(config: VllmConfig) -> bool:
    """Return whether vLLM compiles graphs. In eager mode it has kernels, but no graphs."""
    return bool(config.compilation_config.mode != CompilationMode.NONE)


def bakes_in_weights(config: VllmConfig) -> bool:
    """Return whether Inductor freezes the weights into the graph, which then fits no other process."""
    options = config.compilation_config.inductor_compile_config
    tunes_on_cpu = current_platform.is_cpu() and options.get("max_autotune")
    return bool(inductor_config.freezing or options.get("freezing") or tunes_on_cpu)


def compiled_for(
    identity: Identity, config: VllmConfig, models: Iterable[LoadedModel]
) -> tuple[str, Factors]:
    """Return a digest of all that a trace turns into constants, such as a checkpoint's scales, and its factors."""
    factors: Factors = {}
    # A new cache key does not outdate what is on the disk.
    outline: list[object] = [identity.as_dict() | {"cache_key": None}]
    draft = getattr(config.speculative_config, "draft_model_config", None)
    places = traits.places_of(config.model_config) | (traits.places_of(draft) if draft else set())
    for loaded in models:
        if (model := loaded.model()) is None:
            continue
        if loaded.traits is None:
            raise ForkError(Reason.NO_IDENTITY, "the model's configuration could not be read")
        contents = walk_model(model)
        tensors = {name: contents.tensors[name] for name in weight_names(contents)}
        own = {name: value for name, value in loaded.traits.items() if name not in _OF_VALUES}
        shapes = {name: [str(t.dtype), t.shape, t.stride()] for name, t in tensors.items()}
        attributes = attribute_digests(contents, places, for_graphs=True)
        outline += [own, shapes, attributes]
        named = own | {"attributes after loading": attributes, f"{DIGESTS}shapes": digest_of(shapes)}
        prefix = "draft." if factors else ""
        factors |= {prefix + name: value for name, value in factors_of(named).items()}
    return digest_of(outline), factors


def _topology(config: VllmConfig, hosts: list[str]) -> object:
    """Which ranks share a host, and which all-reduce kernels that allows. The compiler fuses some of them."""
    communicator = getattr(get_tp_group(), "device_communicator", None)
    usable = [
        name
        for name, kernel in (vars(communicator) if communicator else {}).items()
        if name.endswith("_comm") and kernel is not None and not getattr(kernel, "disabled", False)
    ]
    return {
        "nodes": config.parallel_config.nnodes,
        "hosts": list(map(hosts.index, hosts)),
        "all_reduce": sorted(usable),
    }


def prepare_kernel_caches(vllm_config: VllmConfig) -> list[Cache]:
    """Call it before the model is built, which already compiles kernels."""
    root = Path(envs.VLLM_CACHE_ROOT)
    pin_triton_folder(root)
    plans = [StartupPlans(root, _memory_settings(vllm_config))] if envs.VLLM_ENABLE_STARTUP_PLAN else []
    return [*kernel_caches(root), *plans]


def _memory_settings(config: VllmConfig) -> str:
    """What changes the room for the KV cache, and not the key of a start-up plan."""
    model, cache = config.model_config, config.cache_config
    speculation, transfer = config.speculative_config, config.kv_transfer_config
    return repr(
        (
            (model.model, model.revision),  # Or a peer would vouch for its neighbours' plans.
            (model.multimodal_config, model.enable_sleep_mode, model.max_logprobs),
            (cache.gpu_memory_utilization, cache.enable_prefix_caching, cache.kv_sharing_fast_prefill),
            getattr(cache, "enable_extensible_kv_cache", None),  # Since 0.35.
            speculation and (speculation.model, speculation.method, speculation.num_speculative_tokens),
            transfer and (transfer.kv_connector, transfer.kv_buffer_device, transfer.kv_buffer_size),
            config.lora_config,
        )
    )
