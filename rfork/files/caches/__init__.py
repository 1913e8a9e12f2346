"""The caches of the libraries that vLLM compiles kernels with."""

from pathlib import Path

from rfork.files.cache import Cache


def kernel_caches(vllm_cache_root: Path) -> list[Cache]:
    """Those whose own keys decide what is used, so that they may come from a peer with other weights."""
    return [Cache("deep_gemm", vllm_cache_root / "deep_gemm" / "cache")]
