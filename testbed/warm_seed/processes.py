"""Real rfork-seed processes, as context managers."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import REPORTS_ROUTE, STATUS_ROUTE, Status
from rfork.report import RecentReports
from testbed.processes import Process, clean_environment

SEED_COMMAND = [sys.executable, "-m", "seed_server.seed.main"]


def memory_of(pid, counter="VmRSS"):
    """Bytes. VmHWM is the peak."""
    return int(re.search(rf"{counter}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


class SeedProcess(Process):
    def __init__(self, security):
        super().__init__()
        self._client = Client(security, 10)

    @property
    def url(self):
        return self.wait_for(r"listening on (\S+)\n")[1]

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
        return memory_of(self.pid, counter)


@contextmanager
def running_seed(*arguments, env=None, ready=True, security=None, prefix=()):
    """`rfork-seed ARGUMENTS`, killed on the way out. Same-host peers must share its TMPDIR.

    It sees no RFORK_ variable but those in `env`. `security` is for our own requests to it.
    """
    with SeedProcess(security or Security()) as seed:
        seed.spawn([*prefix, *SEED_COMMAND, *arguments], env=clean_environment(env))
        yield seed.wait_until_ready() if ready else seed
