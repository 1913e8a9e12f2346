"""A cache, which is a directory of files that one replica makes and another can use."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cache:
    """A cache is a directory of files that one replica makes and another can use.

    As it is, each item in the directory is an entry, and none holds an absolute path.
    """

    name: str
    """Equal on both sides, wherever the directory lies."""
    folder: Path

    def entries(self) -> Iterable[Path]:
        """Return the files and directories to offer. Each is installed whole, and in this order."""
        return sorted(self.folder.glob("*"))

    def files_of(self, entry: Path) -> list[Path]:
        """Return an entry's files, or none if it is not to be offered.

        An entry that holds a link would not work without it.
        """
        parents = [self.folder / parent for parent in entry.relative_to(self.folder).parents[:-1]]
        paths = [entry, *sorted(entry.rglob("*"))]
        if any(path.is_symlink() for path in (*parents, *paths)):
            return []
        return [path for path in paths if path.is_file()]

    def export(self, path: Path, content: bytes) -> bytes:
        """Return what to offer for this file. An OSError leaves its entry out."""
        return content

    def relocate(self, name: str, content: bytes, packed_in: Path) -> bytes:
        """Return the file `name` as it must be in this directory, given its content in the directory `packed_in`."""
        return content

    def adopt(self, staged: Path) -> bool:
        """Finish an entry that was written aside, once those before it are in place. False leaves it out."""
        return True


@dataclass
class NamedFiles(Cache):
    """This cache has only the named entries of its directory."""

    names: list[str]

    def entries(self) -> list[Path]:
        return [self.folder / name for name in self.names]


@dataclass
class KernelCache(Cache):
    """`KernelCache` is a cache that many models share and nothing prunes, so only its newest entries are offered."""

    pattern: str = "*"
    """Matches the entries."""
    max_bytes: int = 256 << 20

    def entries(self) -> Iterable[Path]:
        found = []
        for entry in self.folder.glob(self.pattern):
            with suppress(OSError):  # Removed meanwhile.
                if stats := [path.stat() for path in self.files_of(entry)]:
                    found.append((max(s.st_mtime_ns for s in stats), sum(s.st_size for s in stats), entry))
                elif entry.is_dir():
                    yield entry  # It has no files to offer yet, and is worth watching.
        room = self.max_bytes
        for _, size, entry in sorted(found, reverse=True):
            if size <= room:
                room -= size
                yield entry

    def files_of(self, entry: Path) -> list[Path]:
        # Each library drafts under a hidden name, or one that ends in a suffix of these.
        if entry.suffix in (".lock", ".tmp") or any(
            part.startswith(".") for part in entry.relative_to(self.folder).parts
        ):
            return []
        return self.select(entry, super().files_of(entry))

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        """Return those of an entry's files that a hit needs. None, if the entry is not complete."""
        return files


class WeaklyKeyedCache(KernelCache):
    """This cache's keys miss some of what an entry depends on, so an entry that an earlier process left is
    not offered.
    """

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        started = psutil.Process().create_time()
        # An installed file has its peer's mtime, and its own ctime.
        return files if all(path.stat().st_ctime >= started for path in files) else []
