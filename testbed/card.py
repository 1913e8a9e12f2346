"""The real card, for the GPU tests."""

import pytest
import torch

from rfork.transfer import AgentConfig, MemoryDescs, MemoryType, TransferError, create_agent

DEVICE = "cuda"


def skip_unless_it_reaches_the_card(backend):
    """An engine's wheel may be missing, fail to import, or be unable to register device memory here."""
    if backend == "stream":
        return
    buffer = torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE)
    try:
        with create_agent(backend, AgentConfig("probe")) as agent:
            agent.register_memory(MemoryDescs(MemoryType.VRAM, [(buffer.data_ptr(), buffer.nbytes, 0)]))
    except TransferError as error:
        pytest.skip(error.detail)
