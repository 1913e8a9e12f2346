"""vLLM's start-up plans: the size of the KV cache that profiling arrived at, in a file for each rank."""

from pathlib import Path

from rfork.caches.kernels.kernel_cache import WeaklyKeyedCache
from rfork.protocol.identity import digest_of


class StartupPlans(WeaklyKeyedCache):
    """A plan's key leaves out some of what it depends on, `--gpu-memory-utilization` above all.

    Those `settings` are in this cache's name, so a peer with others still shares the rest of its set.
    """

    def __init__(self, vllm_cache_root: Path, settings: object) -> None:
        name = f"startup_plan-{digest_of(settings)[:16]}"
        super().__init__(name, vllm_cache_root / "startup_plan", "startup_plan_*.json")
