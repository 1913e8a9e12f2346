"""`vllm serve` as a pod runs it: compiled, with a `HOME` and a `TMPDIR` of its own."""

import time

from rfork.report import Report
from testbed.real_vllm.servers import Server

_START_SECONDS = 900


class Pod:
    """Its folders outlast its servers, so a second `serve` is a restart on warm caches."""

    def __init__(self, folder):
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
        self._started = time.perf_counter()
        self.server = Server(str(model), env=own | (env or {}), enforce_eager=False, **options)
        return self.server

    def first_token(self):
        """The seconds from `serve`."""
        self.server.wait_ready(_START_SECONDS).first_token()
        return time.perf_counter() - self._started

    def reports(self):
        return [Report.model_validate_json(file.read_bytes()) for file in self._reports.glob("*.json")]
