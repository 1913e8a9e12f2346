"""Whether an origin makes progress. It may be anybody's code, so the kernel's counters have to tell.

A slow reader moves bytes or touches new memory, and a compiler uses a core. One that is deadlocked, or hangs on its
volume, does neither, even if it wakes up now and then to poll.
"""

import mmap
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt
import psutil

_SAMPLE_SECONDS = 0.2
# Seconds of CPU time and bytes: the least of either that counts, and what each second without progress adds to that.
_LEAST_WORK = np.array([0.025, 32 << 10])
_LEAST_WORK_A_SECOND = np.array([0.02, 16 << 10])
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
# What these do is talk to peers and planners.
_SWARM_THREADS = tuple(
    f"rfork-{n}"
    for n in ("http", "listen", "upkeep", "peer", "watch", "survey", "planner", "call", "deadline", "reading")
)
_THREADS = Path("/proc/self/task")

_Work = npt.NDArray[np.float64]


class Activity:
    """`Activity` measures the work of the thread that creates it, of threads that start later, and of
    child processes.
    """

    def __init__(self, milestone: Callable[[], object] = lambda: None) -> None:
        """Any change of `milestone()` is progress too, however little work it took."""
        self._milestone = milestone
        self._lock = threading.Lock()
        self._bystanders: set[str] = set()
        with suppress(OSError):
            self._bystanders = {path.name for path in _THREADS.iterdir()} - {str(threading.get_native_id())}
        self._last_milestone, self._counters = milestone(), self._read_counters()
        self._work: _Work = np.zeros(2)
        self._progressed_at = self._sampled_at = time.monotonic()

    def idle_seconds(self) -> float:
        """Return for how long it is known to have made no progress. Nothing is measured while nobody asks."""
        with self._lock:
            if (now := time.monotonic()) - self._sampled_at >= _SAMPLE_SECONDS:
                milestone, counters = self._milestone(), self._read_counters()
                for task, total in counters.items():
                    self._work += (total - self._counters.get(task, 0)).clip(0)
                enough = _LEAST_WORK + _LEAST_WORK_A_SECOND * (now - self._progressed_at)
                if milestone != self._last_milestone or (self._work >= enough).any():
                    self._work, self._progressed_at = np.zeros(2), now
                self._last_milestone, self._counters, self._sampled_at = milestone, counters, now
            return self._sampled_at - self._progressed_at

    def _read_counters(self) -> dict[str, _Work]:
        ours = {str(t.native_id) for t in threading.enumerate() if t.name.startswith(_SWARM_THREADS)}
        ended = os.times()
        counters = {"ended children": np.array([ended.children_user + ended.children_system, 0])}
        tasks: list[Path] = []
        with suppress(OSError, psutil.Error):  # Out of descriptors, say. The status must still be served.
            tasks += (path for path in _THREADS.iterdir() if path.name not in self._bystanders | ours)
            tasks += (Path("/proc", str(child.pid)) for child in psutil.Process().children(recursive=True))
        for task in tasks:
            with suppress(OSError):  # It has ended.
                counters[task.name] = _work_of(task)
        return counters


def _work_of(task: Path) -> _Work:
    """See proc_pid_stat(5) and proc_pid_io(5). psutil has these for processes, but not for threads."""
    stat = (task / "stat").read_bytes().rpartition(b") ")[2].split()
    moved = (int(stat[7]) + int(stat[9])) * mmap.PAGESIZE
    with suppress(OSError):  # Some sandboxes keep no such account.
        io = dict(line.split(": ") for line in (task / "io").read_text().splitlines())
        moved += sum(int(io.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
    return np.array([(int(stat[11]) + int(stat[12])) / _TICKS_A_SECOND, moved])
