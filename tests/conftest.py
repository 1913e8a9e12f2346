import functools
import os
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

import rfork
from testbed.swarm import models

pytest.register_assert_rewrite(
    "testbed.transfer.cases",
    "testbed.transfer.harness",
    "testbed.real_vllm.forks",
)

# A shell starts a background job with SIGINT ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _a_host_of_its_own(monkeypatch, tmp_path_factory):
    """Same-host discovery lives in TMPDIR, so no test meets another's seeds, or the user's."""
    # A short name, since sockets are made in it.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("host")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name in [name for name in os.environ if name.startswith("RFORK_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """A seed in the test's own process, for where no signal and no engine is involved."""
    with ExitStack() as stack:

        def start(module=None, name="m", **settings):
            return stack.enter_context(rfork.serve(module or models.weights(), name, **settings))

        yield start


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("llama", seed=1)`: a folder from that generator. Shared: copy it to change it."""

    from testbed.real_vllm import checkpoints

    @functools.cache
    def generate(kind, **options):
        return getattr(checkpoints, kind)(tmp_path_factory.mktemp(kind), **options)

    return generate


@pytest.fixture
def host_tmpdir():
    """The TMPDIR of all that one test starts, so they find each other and no one else's instances."""
    # Not under tmp_path, which is too long for a socket's name.
    with tempfile.TemporaryDirectory(prefix="host-") as folder:
        yield Path(folder)


@pytest.fixture
def _launch(host_tmpdir):
    def finish(process):
        process.close()
        # pytest shows this only for a test that failed.
        print(f"--- output of the engine (pid {process.pid}) ---\n{process.output}")

    with ExitStack() as stack:

        def launch(kind, model, *, env=None, **options):
            process = kind(model, env={"TMPDIR": host_tmpdir} | (env or {}), **options)
            stack.callback(finish, process)
            return process

        yield launch
