"""The caches of the libraries that vLLM compiles kernels with. Finding them imports none of those."""

from pathlib import Path

from rfork.caches.cache import Cache
from rfork.caches.kernels.deep_gemm import DeepGemmCache, deep_gemm_folder
from rfork.caches.kernels.flashinfer import flashinfer_caches
from rfork.caches.kernels.triton import TritonCache, triton_folder


def kernel_caches(vllm_cache_root: Path) -> list[Cache]:
    """Those whose own keys decide what is used, so that they may come from a peer with other weights."""
    return [
        TritonCache("triton", triton_folder(vllm_cache_root)),
        DeepGemmCache("deep_gemm", deep_gemm_folder(vllm_cache_root)),
        *flashinfer_caches(vllm_cache_root),
    ]
