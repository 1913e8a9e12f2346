"""DeepGEMM's kernels: a folder for each, named by its key and renamed into place."""

import os
from pathlib import Path

from rfork.caches.kernels.kernel_cache import KernelCache


def deep_gemm_folder(vllm_cache_root: Path) -> Path:
    """The variable may list many roots. DeepGEMM writes into the first."""
    first = os.environ.get("DG_JIT_CACHE_DIR", "").partition(":")[0]
    return Path(first or vllm_cache_root / "deep_gemm") / "cache"


class DeepGemmCache(KernelCache):
    """Only `meta.json` holds absolute paths, and nothing reads it."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        if entry / "kernel.cubin" not in files:
            return []
        return [path for path in files if path.suffix not in (".ptx", ".sass")]
