"""The transfer cases on device memory."""

import pytest
import torch

from rfork.transfer import AgentConfig, MemoryType, TransferError, create_agent
from tests.transfer import cases
from tests.transfer.buffers import MIB, Buffer
from tests.transfer.harness import PATHS, rigged

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA card")]


@pytest.fixture(scope="module", params=PATHS)
def path(request):
    """Skips an engine whose wheel is missing, does not import, or cannot register device memory here."""
    if request.param != "stream":
        buffer = Buffer(MemoryType.VRAM, MIB)
        with rigged(request.param) as rig:
            try:
                with create_agent(rig.backend, AgentConfig("probe")) as agent:
                    agent.register_memory(buffer.descs)
            except TransferError as error:
                pytest.skip(error.detail)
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
