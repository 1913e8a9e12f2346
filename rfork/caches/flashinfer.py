"""FlashInfer's caches: its built modules, its downloaded cubins, its CuTe-DSL and FP8 kernels, and its autotuning."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rfork.caches.cache import Cache, KernelCache, WeaklyKeyedCache
from rfork.caches.platform import installed


def flashinfer_caches(cache_root: Path) -> list[Cache]:
    """Return FlashInfer's caches in the order to install them: a module must be newer than the headers that it
    includes.
    """
    home = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home()), ".cache", "flashinfer")
    cubins = Path(os.environ.get("FLASHINFER_CUBIN_DIR") or home / "cubins")
    fp8 = Path(os.environ.get("TRTLLM_DG_CACHE_DIR") or Path.home() / ".tensorrt_llm", "cache")
    if chosen := os.environ.get("VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"):
        store = Path(chosen).expanduser()
        # The directory has no levels for the version and the architecture, so it is another cache.
        by_rank = TuningByRank("flashinfer_autotune_flat", store)
    else:
        store = Path(os.environ.get("FLASHINFER_AUTOTUNE_CACHE_DIR") or home / "autotune")
        by_rank = TuningByRank("flashinfer_autotune", cache_root / "flashinfer_autotune_cache", "*/*/*")
    return [
        Cubins("flashinfer_cubins", cubins, "**/*"),
        FlashInferModules("flashinfer_jit", home),
        CuteDslKernels("flashinfer_cute_dsl", home, "*/*/cached_ops/*_cute_dsl"),
        # Hopper's block FP8 kernels, which are named by their shapes alone and renamed into place.
        WeaklyKeyedCache("flashinfer_fp8_gemm", fp8, "gemm_*/*_kernel.cubin"),
        by_rank,
        KernelCache("flashinfer_autotune_store", store, "v2/**/*.json"),
    ]


class Cubins(KernelCache):
    """This cache holds FlashInfer's downloaded cubins and headers, each file as an entry.

    FlashInfer checks its SHA-256 whenever it reads one.
    """

    def files_of(self, entry: Path) -> list[Path]:
        return super().files_of(entry) if entry.is_file() else []


class CuteDslKernels(KernelCache):
    """This cache holds FlashInfer's CuTe-DSL kernels.

    An entry is a directory of objects, which its `meta.json` vouches for.
    """

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        meta = entry / "meta.json"
        return [meta, *(path for path in files if path.suffix == ".o")] if meta in files else []


@dataclass
class TuningByRank(KernelCache):
    """This cache holds FlashInfer's autotuning results.

    The files of a host's ranks are one entry: they were tuned together, to choose the same tactics.
    """

    rank_files: str = "autotune_configs*.json"

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        return [path for path in files if path.parent == entry and path.match(self.rank_files)]


_BUILD_FILE, _BUILD_LOG = "build.ninja", ".ninja_log"
_NINJA_SECONDS = 30


class _Build(BaseModel):
    """What is offered in place of a module's build log."""

    version: Literal[2] = 2
    folder: str
    log: str
    sources: dict[str, str]
    """The SHA-256 of each generated source, by its name in the cache."""


@dataclass
class FlashInferModules(Cache):
    """This cache holds the modules that FlashInfer builds with ninja, each after its generated sources.

    FlashInfer runs ninja before it loads a module, and ninja rebuilds unless its logs have these very commands and
    the outputs are newer than their inputs. So a module is only of use at the same path, which one image gives.
    """

    def entries(self) -> Iterator[Path]:
        if not (flashinfer := installed("flashinfer-python")):
            return
        offered = set[Path]()
        for log in sorted(self.folder.glob(f"{flashinfer.version}/*/cached_ops/*/{_BUILD_LOG}")):
            with suppress(OSError):
                if _is_up_to_date(log.parent):
                    sources = self._sources(log.parent) - offered
                    offered |= sources
                    yield from sorted(sources)
                    yield log.parent

    def files_of(self, entry: Path) -> list[Path]:
        files = [path for path in super().files_of(entry) if path != entry / _BUILD_FILE]
        # The log comes last, so that `export` sees a build that began while the rest was read.
        return sorted(files, key=lambda path: path.name == _BUILD_LOG)

    def export(self, path: Path, content: bytes) -> bytes:
        if path.name != _BUILD_LOG:
            return content
        sources = {
            str(source.relative_to(self.folder)): _sha256(source) for source in self._sources(path.parent)
        }
        if not _is_up_to_date(path.parent):
            raise OSError("it is being built")
        log = content.decode(errors="replace")
        return _Build(folder=str(self.folder.resolve()), log=log, sources=sources).model_dump_json().encode()

    def adopt(self, staged: Path) -> bool:
        if staged.is_file():
            return True
        log = staged / _BUILD_LOG
        try:
            build = _Build.model_validate_json(log.read_bytes())
            built_at = max(path.stat().st_mtime_ns for path in staged.rglob("*") if path.is_file())
            log.write_text(build.log)
            # By this volume's clock. An output from the future would look newer than a source that changes later.
            is_from_the_past = built_at < log.stat().st_mtime_ns
            has_these_sources = all(
                _sha256(self.folder / name) == digest for name, digest in build.sources.items()
            )
        except (ValueError, OSError):  # Another format, or a source that was left out.
            return False
        return is_from_the_past and has_these_sources and build.folder == str(self.folder.resolve())

    def _sources(self, module: Path) -> set[Path]:
        """The inputs that lie in the workspace, outside the module's own directory."""
        workspace = module.parents[1]
        real = workspace.resolve()
        inputs = map(str.strip, _ask_ninja(module, "-t", "deps").splitlines())
        named = (Path(name).resolve() for name in inputs if name.startswith(f"{real}/"))
        # A link there leads to downloaded headers. FlashInfer makes it again, and checks them.
        sources = (workspace / path.relative_to(real) for path in named if path.is_relative_to(real))
        return {path for path in sources if not path.is_relative_to(module) and path.is_file()}


def _is_up_to_date(module: Path) -> bool:
    return _ask_ninja(module, "-n").endswith("no work to do.\n")


def _ask_ninja(module: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["ninja", *arguments], cwd=module, capture_output=True, check=True, timeout=_NINJA_SECONDS
        )
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from error
    return os.fsdecode(done.stdout)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
