"""Host memory: views of it by address, huge pages for it, how much is left, and pausing the garbage collector."""

import ctypes
import gc
import mmap
import re
import socket
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt

Span = tuple[int, int]
"""Start and end address."""

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23
_BUFFER_WRITABLE = 0x200
_CLAIM = re.compile(rb"@rfork-memory-1/([0-9a-f]{32})/(\d+)$", re.MULTILINE)

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_mincore = ctypes.PyDLL(None).mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def host_view(address: int, length: int) -> memoryview:
    """Return the bytes at an address. The caller keeps their owner alive."""
    view: memoryview = _view_of(address, length, _BUFFER_WRITABLE)
    return view


class HostRanges:
    """`HostRanges` gives the bytes of many ranges of host memory. The caller keeps their owners alive."""

    # Slicing one view is several times as fast as making many. No view can begin at address 0.
    _everything = host_view(1, sys.maxsize)

    def __init__(self, addresses: npt.NDArray[np.int64], lengths: npt.NDArray[np.int64]) -> None:
        self._starts: list[int] = (addresses - 1).tolist()
        self._ends: list[int] = (addresses - 1 + lengths).tolist()

    def views(self, part: slice = slice(None)) -> Iterator[memoryview]:
        """Return a view of each of these ranges."""
        return map(self._everything.__getitem__, map(slice, self._starts[part], self._ends[part]))


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, join those that touch or overlap, and drop the empty."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif end > start:
            merged.append((start, end))
    return merged


def _whole_pages(spans: Iterable[Span]) -> list[Span]:
    mask = -mmap.PAGESIZE
    return merge_spans((start & mask, (end - mask - 1) & mask) for start, end in spans if end > start)


def prefer_huge_pages(spans: Iterable[Span]) -> None:
    """Ask the kernel to back these spans with huge pages.

    Faulting fresh memory in by 4 KiB costs as much as the wire. Only a hint, so errors are ignored.
    """
    for start, end in _whole_pages(spans):
        if end - start >= _HUGE_PAGE:
            _madvise(start, end - start, _MADV_HUGEPAGE)


def fault_in(spans: Iterable[Span]) -> None:
    """Back the spans with pages in one call each, without changing a byte. Only a hint."""
    for start, end in _whole_pages(spans):
        _madvise(start, end - start, _MADV_POPULATE_WRITE)


def is_resident(address: int) -> bool:
    """Return whether a page backs this address already."""
    state = ctypes.create_string_buffer(1)
    return _mincore(address & -mmap.PAGESIZE, 1, state) == 0 and bool(state.raw[0] & 1)


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process may still take: the least that the machine and its cgroups allow."""
    room = [_counters(root / "proc/meminfo")["MemAvailable:"] * 1024]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            top, limit, usage, prefix = root / "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            top = root / "sys/fs/cgroup/memory"
            limit, usage, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            try:
                free = int((top / group / limit).read_text()) - int((top / group / usage).read_text())
                stats = _counters(top / group / "memory.stat")
            except (OSError, ValueError):
                continue  # No limit at this level, or the level is outside the container.
            # The page cache counts as used, but gives way.
            room.append(free + stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0))
    return max(0, min(room))


@contextmanager
def claim_memory(nbytes: int) -> Iterator[int]:
    """Tell other processes that this one is about to take `nbytes`. It returns the sum of their claims.

    A claim is the name of an abstract socket that nothing can connect to. So it needs no shared directory,
    ends with its process, and is seen by the whole host or pod. Of two at once, at least one sees the other.
    """
    own, claims = uuid.uuid4().hex, {}
    with ExitStack() as stack:
        with suppress(OSError):  # A sandbox may forbid either step.
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rfork-memory-1/{own}/{nbytes}")
            claims = dict(_CLAIM.findall(Path("/proc/net/unix").read_bytes()))
        yield sum(int(size) for owner, size in claims.items() if owner.decode() != own)


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


_MANY_OBJECTS = 10_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector around work that makes a few objects for each tensor.

    None of those objects is garbage, and each full collection walks all of torch and vLLM.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This makes them old without a visit. It would also thaw a heap that was frozen on purpose, as vLLM's is.
            if gc.get_count()[0] > _MANY_OBJECTS > gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
