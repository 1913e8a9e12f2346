"""The caches of torch.compile: Inductor's kernels, and the whole graphs that vLLM saves."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from rfork.caches.cache import Cache

# A precompiled header is some 150 MB, and only of use in order to compile. Triton has a cache of its own.
_NOT_KERNELS = ("locks", "precompiled_headers", "triton")
# It lists the process's variables, and nothing reads it.
_NOT_GRAPHS = ("cache_key_factors.json",)
_OWN_PREFIX = "rfork-"


def pin_inductor_folder(default: Path, family: str) -> Path:
    """Give a family of models a directory of its own in Inductor's, which the user's other programs share."""
    shared = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default).absolute()
    if shared.name.startswith(_OWN_PREFIX):  # An earlier engine of this process has been here.
        shared = shared.parent
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own := shared / f"{_OWN_PREFIX}{family}")
    return own


class InductorCache(Cache):
    """This cache holds Inductor's kernels.

    Inductor's keys cover a kernel's source, so its entries may come from a peer with other weights.
    """

    def entries(self) -> Iterator[Path]:
        for part in sorted(self.folder.glob("[!.]*")):
            if part.name not in _NOT_KERNELS:
                yield from (path for path in sorted(part.rglob("[!.]*")) if self._is_finished(path))

    def _is_finished(self, path: Path) -> bool:
        """The C++ compiler writes in place, under a lock."""
        if path.suffix in (".so", ".o"):
            with (
                suppress(FileNotFoundError),
                (self.folder / f"locks/{path.name.split('.')[0]}.lock").open() as lock,
            ):
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
        return path.is_file() and path.suffix != ".tmp"


@dataclass
class GraphCache(Cache):
    """This cache holds the engine's compiled graphs.

    vLLM loads these with guards off, so they are right only for the very model that was traced.
    """

    used: list[Path] = field(default_factory=list)
    """This rank's directories."""

    def entries(self) -> list[Path]:
        return [path for path in dict.fromkeys(self.used) if path.is_relative_to(self.folder)]

    def files_of(self, entry: Path) -> list[Path]:
        return [
            p
            for p in super().files_of(entry)
            if p.name not in _NOT_GRAPHS and p.suffix not in (".tmp", ".lock")
        ]


@dataclass(frozen=True)
class GraphStamp:
    """A stamp lies beside an ahead-of-time artifact, and holds a digest of all that it was compiled for.

    vLLM's key has gaps.
    """

    artifact: Path

    def read(self) -> str | None:
        """Return the stamp's digest, or None if there is none or the artifact has been replaced since."""
        with suppress(OSError, ValueError):
            compiled_for, digest = self._path.read_text().split()
            return compiled_for if digest == self._digest() else None
        return None

    def write(self, compiled_for: str) -> None:
        """Stamp the artifact with this digest. A read-only directory keeps what it has."""
        if self.read() != compiled_for:
            with suppress(OSError):
                self._path.write_text(f"{compiled_for} {self._digest()}\n")

    @property
    def _path(self) -> Path:
        return self.artifact.with_name("rfork-stamp-v1")

    def _digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.artifact.read_bytes())
