"""Fixtures that the unit and the integration tests of rfork-seed share."""

from contextlib import ExitStack

import pytest

from testbed.warm_seed import checkpoints
from testbed.warm_seed.processes import running_seed


@pytest.fixture(autouse=True)
def _no_remembered_hashes(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def seed():
    """`seed(*arguments)`: an rfork-seed that is killed when the test ends."""
    with ExitStack() as stack:

        def start(*arguments, ready=True, **options):
            process = stack.enter_context(running_seed(*arguments, ready=False, **options))
            # pytest shows this only for a test that failed.
            stack.callback(lambda: print(f"--- rfork-seed {arguments} ---\n{process.output}"))
            return process.wait_until_ready() if ready else process

        yield start


@pytest.fixture
def folder(tmp_path):
    return checkpoints.sharded(tmp_path / "model")
