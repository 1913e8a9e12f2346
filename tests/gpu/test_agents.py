"""The transfer cases on device memory."""

import pytest

from rfork.transfer.types import MemoryType
from testbed.transfer import cases
from testbed.transfer.harness import PATHS, rigged


@pytest.fixture(scope="module", params=PATHS)
def path(request):
    return request.param


@pytest.fixture(scope="module")
def peer(path):
    with rigged(path, MemoryType.VRAM) as rig:
        yield rig.peer()


@pytest.fixture
def rig(path):
    with rigged(path, MemoryType.VRAM) as rig:
        yield rig


class TestTransfers(cases.Transfers):
    pass


class TestFailures(cases.Failures):
    pass
