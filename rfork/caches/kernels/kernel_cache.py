"""What the kernel caches have in common."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rfork.caches.cache import Cache


@dataclass
class KernelCache(Cache):
    """A cache that many models share and nothing prunes, so only its newest entries are offered."""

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
        """Those of an entry's files that a hit needs. None, if the entry is not complete."""
        return files


class WeaklyKeyedCache(KernelCache):
    """Its keys miss some of what an entry depends on, so one that an earlier process left is not offered."""

    def select(self, entry: Path, files: list[Path]) -> list[Path]:
        started = psutil.Process().create_time()
        # An installed file has its peer's mtime, and its own ctime.
        return files if all(path.stat().st_ctime >= started for path in files) else []
