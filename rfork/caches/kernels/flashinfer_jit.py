"""The modules that FlashInfer builds with ninja.

FlashInfer runs ninja before it loads one, and ninja rebuilds unless its logs have these very commands and
paths, and the outputs are newer than their inputs. So a module travels with its commands, and gets new logs.
ninja stays the judge: with other flags or another source here, it rebuilds.
"""

import hashlib
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rfork.caches.cache import Cache
from rfork.caches.kernels import ninja
from rfork.caches.platform import installed

# A path in a macro or a linker option is compiled in, so the output is not that of the moved command.
_COMPILED_IN = ("-D", "-Wl,")


class _Build(BaseModel):
    """What is offered in place of a module's build log."""

    version: Literal[1] = 1
    log_version: int
    commands: dict[str, str]
    """By output."""
    sources: dict[str, str]
    """The SHA-256 of each generated source, by its name in the cache."""
    places: dict[str, str]
    """The folders that the commands may name, by role."""


@dataclass
class FlashInferModules(Cache):
    """Each generated source is an entry, and each module's folder is one that follows its sources."""

    cubins: Path

    def entries(self) -> Iterator[Path]:
        if not (flashinfer := installed("flashinfer-python")):
            return
        offered = set[Path]()
        for log in sorted(self.folder.glob(f"{flashinfer.version}/*/cached_ops/*/{ninja.BUILD_LOG}")):
            with suppress(OSError):
                if ninja.is_up_to_date(log.parent):
                    sources = self._sources(log.parent) - offered
                    offered |= sources
                    yield from sorted(sources)
                    yield log.parent

    def files_of(self, entry: Path) -> list[Path]:
        files = [path for path in super().files_of(entry) if path != entry / ninja.BUILD_FILE]
        # The log comes last, so that `export` sees a build that began while the rest was read.
        return sorted(files, key=lambda path: path.name == ninja.BUILD_LOG)

    def export(self, path: Path, content: bytes) -> bytes:
        if path.name != ninja.BUILD_LOG:
            return content
        build = _Build(
            log_version=ninja.log_version(content),
            commands=ninja.commands(path.parent),
            sources={str(s.relative_to(self.folder)): _sha256(s) for s in self._sources(path.parent)},
            places=self._places(),
        )
        if not ninja.is_up_to_date(path.parent):
            raise OSError("it is being built")
        return build.model_dump_json().encode()

    def adopt(self, staged: Path) -> bool:
        os.utime(staged)
        if staged.is_file():
            return True
        # By the volume's own clock, and before the sources are compared: one that changes later is newer.
        now = staged.stat().st_mtime_ns
        try:
            build = _Build.model_validate_json((staged / ninja.BUILD_LOG).read_bytes())
            if any(_sha256(self.folder / name) != digest for name, digest in build.sources.items()):
                return False
        except (ValueError, OSError):  # A later format, or a source that was left out.
            return False
        move = _mover(build.places, self._places())
        commands = {move(output): move(command) for output, command in build.commands.items()}
        ninja.write_build_log(staged, build.log_version, commands, now)
        ninja.move_deps_log(staged, move, now)
        for path in staged.rglob("*"):
            os.utime(path, ns=(now, now))
        return True

    def _sources(self, module: Path) -> set[Path]:
        """The inputs that lie in the workspace, outside the module's own folder."""
        workspace = module.parents[1]
        real = workspace.resolve()
        named = (Path(name).resolve() for name in ninja.dependencies(module) if name.startswith(f"{real}/"))
        # A link there leads to downloaded headers. FlashInfer makes it again, and checks them.
        sources = (workspace / path.relative_to(real) for path in named if path.is_relative_to(real))
        return {path for path in sources if not path.is_relative_to(module) and path.is_file()}

    def _places(self) -> dict[str, str]:
        """As FlashInfer spells them, which is with no links but for Python's headers."""
        places = {"cache": self.folder, "cubins": self.cubins}
        for name in ("flashinfer-python", "apache-tvm-ffi"):
            if distribution := installed(name):
                places[name] = Path(str(distribution.locate_file("")))
        resolved = {role: str(path.resolve()) for role, path in places.items()}
        return resolved | {"python": sysconfig.get_path("include")}


def _mover(theirs: dict[str, str], ours: dict[str, str]) -> Callable[[str], str]:
    """A function that replaces a peer's folders with ours, in a path or a command."""
    new = {old: ours[role] for role, old in theirs.items() if role in ours}
    folder = re.compile(f"({'|'.join(map(re.escape, sorted(new, key=len, reverse=True)))})(?=/|$)")

    def move_word(word: str) -> str:
        return word if word.startswith(_COMPILED_IN) else folder.sub(lambda old: new[old[0]], word, 1)

    return lambda text: " ".join(map(move_word, text.split(" ")))


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
