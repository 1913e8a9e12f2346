"""Fixtures for the tests that start real SGLang."""

import functools
from pathlib import Path

import pytest

from testbed.real_sglang.servers import ForkedServer
from testbed.real_vllm.forks import Forks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only `make test-full` installs SGLang."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.full)


@pytest.fixture
def start(_launch):
    """`start(model, **flags)`: a server that is killed when the test ends."""
    return functools.partial(_launch, ForkedServer)


@pytest.fixture
def forks(start, tmp_path):
    return Forks(start, tmp_path / "sglang")


@pytest.fixture(scope="session")
def expected():
    """`expected(model, **flags)`: the answers of SGLang's default loader."""

    @functools.cache
    def answers(model, **options):
        with ForkedServer(model, **options) as server:
            return server.answers()

    return answers
