"""A folder of files that one replica makes and another can use."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cache:
    """As it is, each item in the folder is an entry, and none holds an absolute path."""

    name: str
    """Equal on both sides, wherever the folder lies."""
    folder: Path

    def entries(self) -> Iterable[Path]:
        """The files and folders to offer. Each is installed whole, and in this order."""
        return sorted(self.folder.glob("*"))

    def files_of(self, entry: Path) -> list[Path]:
        """None, if it is not to be offered. An entry that holds a link would not work without it."""
        parents = [self.folder / parent for parent in entry.relative_to(self.folder).parents[:-1]]
        paths = [entry, *sorted(entry.rglob("*"))]
        if any(path.is_symlink() for path in (*parents, *paths)):
            return []
        return [path for path in paths if path.is_file()]

    def export(self, path: Path, content: bytes) -> bytes:
        """What to offer for this file. An OSError leaves its entry out."""
        return content

    def relocate(self, name: str, content: bytes, packed_in: Path) -> bytes:
        """The file `name` as it must be in this folder, given its content in the folder `packed_in`."""
        return content

    def adopt(self, staged: Path) -> bool:
        """Finish an entry that was written aside, once those before it are in place. False leaves it out."""
        return True


@dataclass
class NamedFiles(Cache):
    """Only these entries of the folder."""

    names: list[str]

    def entries(self) -> list[Path]:
        return [self.folder / name for name in self.names]
