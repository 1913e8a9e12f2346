"""A worker's caches, other than those of torch.compile."""

from pathlib import Path

from vllm import envs
from vllm.config import VllmConfig

from rfork.caches.cache import Cache
from rfork.caches.kernels import kernel_caches
from rfork.caches.kernels.startup_plan import StartupPlans
from rfork.caches.kernels.triton import pin_triton_folder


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
