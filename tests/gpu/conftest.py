import pytest
import torch

from testbed.card import skip_unless_it_reaches_the_card


@pytest.fixture(scope="session", autouse=True)
def _a_card():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA card")


@pytest.fixture(scope="module", params=["stream", "mooncake", "nixl"])
def transport(request):
    skip_unless_it_reaches_the_card(request.param)
    return request.param
