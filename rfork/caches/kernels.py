"""The caches of the libraries that engines compile kernels with. Finding them imports none of those."""

import json
import os
from pathlib import Path

from rfork.caches.cache import Cache, KernelCache, WeaklyKeyedCache
from rfork.caches.flashinfer import flashinfer_caches
from rfork.protocol.identity import digest_of

_GROUP = "__grp__"
# Most of an entry's bytes. A launch reads none, and TRITON_STORE_BINARY_ONLY leaves them out too.
_INTERMEDIATE = (".source", ".ttir", ".glir", ".ttgir", ".llir", ".ptx", ".amdgcn", ".sass")


def triton_folder(cache_root: Path) -> Path:
    """Return where Triton keeps its cache, once `pin_triton_folder` has run."""
    if chosen := os.environ.get("TRITON_CACHE_DIR"):
        return Path(chosen).absolute()
    if home := os.environ.get("TRITON_HOME"):
        return Path(home, ".triton", "cache").absolute()
    return cache_root.absolute() / "triton"


def pin_triton_folder(cache_root: Path) -> None:
    """Keep this process's kernels in one directory. Call it before the model is built.

    Left alone, vLLM and Inductor move the directory as they compile, so a start that compiles no graph
    would look for its other kernels in the wrong place.
    """
    os.environ["TRITON_CACHE_DIR"] = str(triton_folder(cache_root))


class TritonCache(KernelCache):
    """A kernel is complete once it has its group file, which lists the others by absolute path."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        by_name = {path.name: path for path in files if path.parent == entry}
        groups = [name for name in by_name if name.startswith(_GROUP)]
        if not groups:
            return [path for name, path in by_name.items() if name.endswith((".so", ".autotune.json"))]
        members = [_members(by_name[group].read_bytes()) for group in groups]
        names = set(groups).union(*members)
        return [by_name[name] for name in sorted(names)] if all(members) and names <= by_name.keys() else []

    def relocate(self, name: str, content: bytes, packed_in: Path) -> bytes:
        path = self.folder / name
        if not path.name.startswith(_GROUP):
            return content
        paths = {member: str(path.parent / member) for member in _members(content)}
        return json.dumps({"child_paths": paths}).encode()


def _members(group: bytes) -> list[str]:
    """The files that a hit needs. None, if the group cannot be read."""
    try:
        return [name for name in json.loads(group)["child_paths"] if not name.endswith(_INTERMEDIATE)]
    except (ValueError, KeyError, TypeError):
        return []


def deep_gemm_folder(cache_root: Path) -> Path:
    """Return the directory in which DeepGEMM keeps its kernels.

    The variable may list many roots. DeepGEMM writes into the first.
    """
    first = os.environ.get("DG_JIT_CACHE_DIR", "").partition(":")[0]
    return Path(first or cache_root / "deep_gemm") / "cache"


class DeepGemmCache(KernelCache):
    """This cache holds DeepGEMM's kernels. Only `meta.json` holds absolute paths, and nothing reads it."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        if entry / "kernel.cubin" not in files:
            return []
        return [path for path in files if path.suffix not in (".ptx", ".sass")]


class StartupPlans(WeaklyKeyedCache):
    """This cache holds vLLM's start-up plans, each with the size of the KV cache that profiling arrived at.

    A plan's key leaves out some of what it depends on, `--gpu-memory-utilization` above all.

    Those `settings` are in this cache's name, so a peer with others still shares the rest of its set.
    """

    def __init__(self, cache_root: Path, settings: object) -> None:
        name = f"startup_plan-{digest_of(settings)[:16]}"
        super().__init__(name, cache_root / "startup_plan", "startup_plan_*.json")


def kernel_caches(cache_root: Path) -> list[Cache]:
    """Return the caches whose own keys decide what is used, so that they may come from a peer with other weights."""
    return [
        TritonCache("triton", triton_folder(cache_root)),
        DeepGemmCache("deep_gemm", deep_gemm_folder(cache_root)),
        *flashinfer_caches(cache_root),
    ]
