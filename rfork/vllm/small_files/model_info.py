"""vLLM's note of what a model class supports. Without it, vLLM starts another Python to find out."""

from pathlib import Path

from vllm import envs
from vllm.platforms import current_platform

from rfork.caches.cache import NamedFiles
from rfork.caches.key import CacheKey
from rfork.caches.manifest import files_identity
from rfork.protocol.identity import Identity
from rfork.vllm import versions


def model_info_identity(name: str, module_hash: str, key: CacheKey) -> Identity:
    """Return the identity of vLLM's note on a model class.

    vLLM's hash covers the class's own module, but not its bases, nor a choice of class by platform.
    """
    traits = {"file": name, "vllm_version": versions.vllm_version(), "device": current_platform.device_name}
    return files_identity("model_info", key, module_hash, traits)


def model_info_cache(name: str) -> NamedFiles:
    """Return the cache that holds the one file of that name."""
    return NamedFiles("model_info", Path(envs.VLLM_CACHE_ROOT).absolute() / "modelinfos", [name])
