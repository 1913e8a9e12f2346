"""A set of files in host memory: packing it, checking one that a peer has sent, and seeing when caches outgrow it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from rfork.caches.cache import Cache
from rfork.caches.key import CacheKey
from rfork.caches.manifest import MAX_BYTES, MAX_FILES, FileManifest, SetEntry, SignedFile
from rfork.errors import ForkError, Reason
from rfork.payload import Chunks, Payload
from rfork.payload.chunks import as_hex, chunk_size_for
from rfork.payload.manifest import Storages
from rfork.payload.segment import HostBuffer, digest_on_host
from rfork.protocol.identity import Identity
from rfork.util.log import format_bytes, logger


class FileSet:
    """`FileSet` holds a signed manifest, and the memory for its files."""

    def __init__(self, manifest: FileManifest, key: CacheKey, buffer: HostBuffer | None = None) -> None:
        """Raises ForkError, before it takes any memory, unless the key signed the manifest."""
        manifest.check_signature(key)
        self.manifest = manifest
        self.buffer = buffer or HostBuffer(manifest.nbytes)

    @cached_property
    def contents(self) -> list[tuple[SetEntry, list[memoryview]]]:
        """Return each entry with its files' bytes. It raises ForkError unless all are those that were signed."""
        contents = list(self.manifest.contents(self.buffer.view))
        for entry, views in contents:
            for file, view in zip(entry.files, views, strict=True):
                if hashlib.sha256(view).hexdigest() != file.sha256:
                    raise ForkError(Reason.BAD_SIGNATURE, f"{file.name} is not the file that was signed")
        return contents

    def payload(self) -> Payload:
        """Return what a seed offers."""
        return Payload(self.manifest, [self.buffer], retained_bytes=self.buffer.nbytes)


def pack(
    identity: Identity, caches: Iterable[Cache], key: CacheKey, labels: Mapping[str, str] | None = None
) -> FileSet:
    """Read and sign the caches' entries. Those that cannot be read, or pass the limits, are left out."""
    caches, entries, contents, room, left_out = list(caches), [], list[bytes](), MAX_BYTES, 0
    for cache, entry, paths in _entries_of(caches):
        with suppress(OSError, ValidationError):  # Removed meanwhile, or a name that no peer would accept.
            if sum(path.stat().st_size for path in paths) > room or len(contents) + len(paths) > MAX_FILES:
                left_out += 1
                continue
            files, read = zip(*(_read(cache, path) for path in paths), strict=True)
            entries.append(SetEntry(cache=cache.name, name=_name(cache, entry), files=list(files)))
            contents += read
            room -= sum(map(len, read))
    if left_out:
        logger.warning(
            "rfork: %d cache entries are not offered: a set has at most %s", left_out, format_bytes(MAX_BYTES)
        )
    buffer, end = HostBuffer(MAX_BYTES - room + 1), 0
    for content in contents:
        buffer.view[end : (end := end + len(content))] = content
    chunks = Chunks([buffer.nbytes], chunk_size_for(buffer.nbytes))
    digests = [digest_on_host(*piece) for piece in chunks.pieces([buffer], np.arange(len(chunks)))]
    manifest = FileManifest(
        identity=identity,
        chunk_size=chunks.size,
        storages=Storages.on_host([buffer.nbytes], [as_hex(np.array(digests, np.uint64))]),
        folders={cache.name: str(cache.folder) for cache in caches},
        labels=dict(labels or {}),
        entries=entries,
        signature="0" * 64,
    )
    return FileSet(manifest.signed(key), key, buffer)


def _entries_of(caches: list[Cache]) -> Iterator[tuple[Cache, Path, list[Path]]]:
    for cache in caches:
        with suppress(OSError):  # A directory that is not there, or not ours.
            yield from ((cache, e, paths) for e in cache.entries() if (paths := cache.files_of(e)))


def _name(cache: Cache, path: Path) -> str:
    return path.relative_to(cache.folder).as_posix()


def _read(cache: Cache, path: Path) -> tuple[SignedFile, bytes]:
    before, content, after = path.stat(), path.read_bytes(), path.stat()
    if (before.st_size, before.st_mtime_ns) != (len(content), after.st_mtime_ns):
        raise OSError("it is being written")
    content = cache.export(path, content)
    file = SignedFile(
        name=_name(cache, path),
        size=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
        executable=bool(after.st_mode & 0o100),
        mtime_ns=after.st_mtime_ns,
    )
    return file, content


class Growth:
    """`Growth` notices when caches have gained entries.

    It runs in a serving worker, so it looks at directories' times, and lists entries only after a change.
    """

    def __init__(self, caches: Callable[[], Iterable[Cache]], offered: FileManifest | None) -> None:
        self._caches = caches
        self._known = {(entry.cache, entry.name) for entry in offered.entries} if offered else set()
        self._folders: set[Path] = set()
        self._seen: dict[Path, int] | None = None
        self._listed: dict[Path, int] | None = None

    def has_new_entries(self) -> bool:
        """Return True once for each change, when it has come to rest."""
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
                    else:  # Triton makes a kernel's directory first, and fills it seconds later.
                        self._folders.add(entry)
        self._listed = self._times() | self._seen
        return len(self._known) > before

    def _times(self) -> dict[Path, int]:
        times = {}
        for folder in self._folders.union(cache.folder for cache in self._caches()):
            with suppress(OSError):
                times[folder] = folder.stat().st_mtime_ns
        return times
