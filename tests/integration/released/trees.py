"""A source tree, the release's or today's, and processes that run its code alone."""

import json
import os
import subprocess
import sys
import tomllib
from multiprocessing import Pipe
from pathlib import Path

import pytest

from rfork.transfer import MOONCAKE_AVAILABLE, NIXL_AVAILABLE
from testbed.processes import clean_environment, eventually

RELEASE = "65d21f9"
ROOT = Path(__file__).resolve().parents[3]
PATIENCE = 120
_INSIDE = Path(__file__).resolve().with_name("inside")

needs_mooncake = pytest.mark.skipif(not MOONCAKE_AVAILABLE, reason="Mooncake is not installed")
needs_nixl = pytest.mark.skipif(not NIXL_AVAILABLE, reason="NIXL is not installed")
TRANSPORTS = [
    "stream",
    pytest.param("mooncake", marks=[needs_mooncake, pytest.mark.slow]),
    pytest.param("nixl", marks=[needs_nixl, pytest.mark.slow]),
]


def check_out_release(folder):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, timeout=PATIENCE)
    if archive.returncode:
        pytest.fail(
            f"these tests need commit {RELEASE}, the release, and {ROOT} lacks it: use a full clone, "
            f"or run `git fetch --unshallow`. git said: {archive.stderr.decode()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True, timeout=PATIENCE)
    return folder.resolve()


class Tree:
    """Any Python process with `env` imports rfork from `root`, and finds that tree's commands on its PATH."""

    def __init__(self, root, scratch):
        self.root = root
        self.project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
        for name, entry_point in self.project["scripts"].items():
            call = f"sys.exit(pkgutil.resolve_name({entry_point!r})())"
            (scratch / name).write_text(f"#!{sys.executable}\nimport pkgutil, sys\n{call}\n")
            (scratch / name).chmod(0o755)
        self.env = {
            "TREE_UNDER_TEST": str(root),
            "PYTHONPATH": f"{_INSIDE}{os.pathsep}{root}",
            "PYTHONSAFEPATH": "1",  # Or the working folder would come first.
            "PATH": f"{scratch}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        }
        self._log = scratch / "worker.log"
        self._connection, theirs = Pipe()
        with theirs, self._log.open("w") as log:
            self._worker = subprocess.Popen(
                [sys.executable, "-m", "worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=clean_environment(self.env),
                stdout=log,
                stderr=log,
            )

    def run(self, *command, env=None, status=0):
        """The output of a command, which must end with `status`."""
        done = subprocess.run(
            list(map(str, command)),
            env=clean_environment(self.env | (env or {})),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == status, f"status {done.returncode}:\n{done.stdout}"
        return done.stdout

    def call(self, function, /, *args, **keywords):
        """Run "module:function" of the folder `inside` in this tree's one worker, with this test's TMPDIR."""
        try:
            self._connection.send((os.environ["TMPDIR"], function, args, keywords))
            if not self._connection.poll(PATIENCE):
                self.close()  # A late reply would be taken for the answer to the next call.
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            failure = f"the worker died or hung:\n{self._log.read_text()}"
        assert failure is None, f"{function}{args} in {self.root}: {failure}"
        return json.loads(result)

    def close(self):
        self._connection.close()
        self._worker.kill()
        self._worker.wait(PATIENCE)


def assert_forked(replica, seed, url=None):
    assert "report" in replica, replica
    report = replica["report"]
    assert (report["source"], report["verified"], [*report["seeds"]]) == ("peer", True, [url or seed["url"]])
    assert replica["digest"] == seed["digest"]


def wait_until_listed(http, planner, seed):
    lookup = {"key": seed["key"]}
    route = f"{planner.url}/rfork/v1/planner/lookup"
    eventually(lambda: seed["url"] in http.post(route, json=lookup, timeout=30).json()["complete"])
