"""Whether storage is slow enough for sharing its reading to pay."""

import time
from collections.abc import Collection
from random import SystemRandom  # Ranks that read the same place would find it in the page cache.

from rfork.checkpoint.ranges import DiskFile, StoredFile

_PROBES = 3
_PROBE_BYTES = 1 << 20
_FAST_SECONDS = 0.002


def is_slow(files: Collection[StoredFile]) -> bool:
    """True of all but a volume that gives 500 MB/s to a single read, as the page cache does. Raises StorageError."""
    if not all(isinstance(file, DiskFile) for file in files):
        return True
    random, buffer = SystemRandom(), memoryview(bytearray(b"\1") * _PROBE_BYTES)
    for file in random.choices(list(files), [file.size + 1 for file in files], k=_PROBES):
        piece, started = buffer[: file.size], time.perf_counter()
        file.read_into(random.randint(0, file.size - len(piece)), piece)
        if time.perf_counter() - started < _FAST_SECONDS:
            return False
    return True
