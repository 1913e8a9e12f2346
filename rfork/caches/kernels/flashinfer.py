"""FlashInfer's downloaded cubins, its CuTe-DSL and FP8 kernels, and its autotuning results."""

import os
from pathlib import Path

from rfork.caches.cache import Cache
from rfork.caches.kernels.flashinfer_jit import FlashInferModules
from rfork.caches.kernels.kernel_cache import KernelCache, WeaklyKeyedCache


def flashinfer_caches(vllm_cache_root: Path) -> list[Cache]:
    """In the order to install them: a module must be newer than the downloaded headers that it includes."""
    home = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home()), ".cache", "flashinfer")
    cubins = Path(os.environ.get("FLASHINFER_CUBIN_DIR") or home / "cubins")
    fp8 = Path(os.environ.get("TRTLLM_DG_CACHE_DIR") or Path.home() / ".tensorrt_llm", "cache")
    if chosen := os.environ.get("VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"):
        store = Path(chosen).expanduser()
        # The folder has no levels for the version and the architecture, so it is another cache.
        by_rank = TuningByRank("flashinfer_autotune_flat", store)
    else:
        store = Path(os.environ.get("FLASHINFER_AUTOTUNE_CACHE_DIR") or home / "autotune")
        by_rank = TuningByRank("flashinfer_autotune", vllm_cache_root / "flashinfer_autotune_cache", "*/*/*")
    return [
        Cubins("flashinfer_cubins", cubins, "**/*"),
        FlashInferModules("flashinfer_jit", home, cubins),
        CuteDslKernels("flashinfer_cute_dsl", home, "*/*/cached_ops/*_cute_dsl"),
        # Hopper's block FP8 kernels, which are named by their shapes alone and renamed into place.
        WeaklyKeyedCache("flashinfer_fp8_gemm", fp8, "gemm_*/*_kernel.cubin"),
        by_rank,
        KernelCache("flashinfer_autotune_store", store, "v2/**/*.json"),
    ]


class Cubins(KernelCache):
    """Each file is an entry. FlashInfer checks its SHA-256 whenever it reads one."""

    def files_of(self, entry: Path) -> list[Path]:
        return super().files_of(entry) if entry.is_file() else []


class CuteDslKernels(KernelCache):
    """A folder of objects, which its `meta.json` vouches for."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        meta = entry / "meta.json"
        return [meta, *(path for path in files if path.suffix == ".o")] if meta in files else []


class TuningByRank(KernelCache):
    """The files of a host's ranks are one entry: they were tuned together, to choose the same tactics."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        return [path for path in files if path.parent == entry and path.match("autotune_configs*.json")]
