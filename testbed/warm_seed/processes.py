"""Real rfork-seed processes, as context managers."""

import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import REPORTS_ROUTE, STATUS_ROUTE, Status
from rfork.report import RecentReports
from testbed import ROOT
from testbed.processes import clean_environment, eventually

SEED_COMMAND = [sys.executable, "-m", "seed_server.seed.main"]
_START_SECONDS = 120


def memory_of(pid, counter="VmRSS"):
    """Bytes. VmHWM is the peak."""
    return int(re.search(rf"{counter}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


class SeedProcess:
    def __init__(self, process, log, security):
        self.process = process
        self._log = log
        self._client = Client(security, 10)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        return self.wait_for(r"listening on (\S+)\n")[1]

    def wait_for(self, pattern, seconds=_START_SECONDS):
        """The first match of `pattern` in the log."""
        try:
            eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None, seconds)
        except AssertionError:
            raise AssertionError(f"no {pattern!r} within {seconds} s:\n{self.log}") from None
        if not (match := re.search(pattern, self.log)):
            raise AssertionError(f"the seed exited with no {pattern!r}:\n{self.log}")
        return match

    def wait_until_ready(self):
        self.wait_for("ready at ")
        return self

    def get(self, route):
        return self._client.request("GET", self.url, route)

    def offers(self):
        """The complete ones."""
        return [offer for offer in self.get(STATUS_ROUTE).parsed(Status).offers if offer.complete]

    def file_offers(self):
        """The complete ones."""
        return [offer for offer in self.get(STATUS_ROUTE).parsed(Status).file_offers if offer.complete]

    def reports(self):
        return self.get(REPORTS_ROUTE).parsed(RecentReports).reports

    def memory(self, counter="VmRSS"):
        return memory_of(self.process.pid, counter)

    def stop(self, number=signal.SIGTERM, seconds=30):
        """The exit status."""
        self.process.send_signal(number)
        return self.process.wait(seconds)


@contextmanager
def running_seed(*arguments, env=None, ready=True, security=None, prefix=()):
    """`rfork-seed ARGUMENTS`, killed on the way out. Same-host peers must share its TMPDIR.

    It sees no RFORK_ variable but those in `env`. `security` is for our own requests to it.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*prefix, *SEED_COMMAND, *map(str, arguments)],
                cwd=ROOT,
                env=clean_environment(env),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            seed = SeedProcess(process, log, security or Security())
            yield seed.wait_until_ready() if ready else seed
        finally:
            process.kill()
            process.wait(30)
