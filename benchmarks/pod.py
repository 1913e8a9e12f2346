"""`vllm serve` as a pod runs it: compiled, with a `HOME` and a `TMPDIR` of its own."""

import mmap
import time

from benchmarks.weights import GIB
from rfork.report import Report
from testbed.real_vllm.servers import Server

_START_SECONDS = 900
_MADV_POPULATE_WRITE = 23
# The memory that a start goes on to take once vLLM has said each of these.
_TAKEN_AFTER = {"": GIB, "Initializing a V1 LLM engine": GIB, "Starting to load model": 3 * GIB}


def _touched(nbytes):
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.madvise(_MADV_POPULATE_WRITE)
    return memory


class Pod:
    """Its folders outlast its servers, so a second `serve` is a restart on warm caches."""

    def __init__(self, folder, touch=False):
        """A virtual machine gives idle pages back to its host, and pays seconds a GiB to get them again.

        With `touch`, that is paid before the stopwatch starts, and the pages are freed as vLLM needs them.
        """
        self._taken_after = _TAKEN_AFTER if touch else {}
        self.home, self.tmp, self._reports = folder / "home", folder / "tmp", folder / "reports"
        for path in (self.home, self.tmp):
            path.mkdir(parents=True)

    def serve(self, model, env=None, **options):
        """Returns at once."""
        for file in self._reports.glob("*.json"):
            file.unlink()
        own = {
            "HOME": self.home,
            "XDG_CACHE_HOME": self.home / ".cache",
            "HF_HOME": self.home / ".cache/huggingface",
            "TMPDIR": self.tmp,
            "TORCH_COMPILE_DISABLE": 0,
            "RFORK_REPORT_DIR": self._reports,
        }
        self._held = {line: _touched(nbytes) for line, nbytes in self._taken_after.items()}
        self._started = time.perf_counter()
        self.server = Server(str(model), env=own | (env or {}), enforce_eager=False, **options)
        return self.server

    def first_token(self):
        """The seconds from `serve`."""
        for line, memory in self._held.items():
            self.server.wait_output(line, _START_SECONDS)
            memory.close()
        self.server.wait_ready(_START_SECONDS).first_token()
        return time.perf_counter() - self._started

    def reports(self):
        return [Report.model_validate_json(file.read_bytes()) for file in self._reports.glob("*.json")]
