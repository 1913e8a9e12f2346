"""Noticing that caches have grown, as they do when the first requests compile what warm-up did not."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from rfork.caches.cache import Cache
from rfork.caches.manifest import FileManifest


class Growth:
    """Runs in a serving worker, so it looks at folders' times, and lists entries only after a change."""

    def __init__(self, caches: Callable[[], Iterable[Cache]], offered: FileManifest | None) -> None:
        self._caches = caches
        self._known = {(entry.cache, entry.name) for entry in offered.entries} if offered else set()
        self._folders: set[Path] = set()
        self._seen: dict[Path, int] | None = None
        self._listed: dict[Path, int] | None = None

    def has_new_entries(self) -> bool:
        """True once for each change, when it has come to rest."""
        previous, self._seen = self._seen, self._times()
        if self._listed is not None and (self._seen != previous or self._seen == self._listed):
            return False
        before = len(self._known)
        for cache in self._caches():
            with suppress(OSError):
                for entry in cache.entries():
                    name = entry.relative_to(cache.folder)
                    self._folders.update(cache.folder / parent for parent in name.parents)
                    if (key := (cache.name, name.as_posix())) in self._known:
                        continue
                    if cache.files_of(entry):
                        self._known.add(key)
                    else:  # Triton makes a kernel's folder first, and fills it seconds later.
                        self._folders.add(entry)
        self._listed = self._times() | self._seen
        return len(self._known) > before

    def _times(self) -> dict[Path, int]:
        times = {}
        for folder in self._folders.union(cache.folder for cache in self._caches()):
            with suppress(OSError):
                times[folder] = folder.stat().st_mtime_ns
        return times
