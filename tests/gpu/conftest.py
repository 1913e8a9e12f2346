"""These tests skip with no card, or for an engine that is not installed. An engine that fails is a failure."""

import pytest
import torch

from rfork.transfer.backends import is_installed


@pytest.fixture(scope="session", autouse=True)
def _a_card():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA card")


@pytest.fixture(scope="module", params=["stream", "mooncake", "nixl"])
def transport(request):
    if not is_installed(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param
