"""Forks between a CUDA card and the host, over each back end that is installed."""

import threading

import numpy as np
import pytest
import torch

import rfork
from rfork.payload import Chunks
from rfork.weights.digests import digest_chunks, digest_tensor
from rfork.weights.extent import Extent

DEVICE = "cuda"
MIB = 1 << 20


def model(device, seed):
    """Several chunks, odd lengths, a tie and a transposed view."""
    generator, module = torch.Generator().manual_seed(seed), torch.nn.Module()
    for name, shape, dtype in (
        ("embedding", (3001, 1024), torch.bfloat16),
        ("scale", (), torch.float32),
        ("packed", (1025, 1023), torch.float8_e4m3fn),
        ("empty", (0, 4), torch.float32),
    ):
        module.register_buffer(name, torch.randn(shape, generator=generator).to(dtype).to(device))
    module.register_buffer("transposed", torch.randn((300, 500), generator=generator).to(device).t())
    module.register_buffer("head", module.embedding)
    return module


def values(module):
    return {
        name: tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        for name, tensor in module.state_dict().items()
    }


@pytest.mark.parametrize(
    ("theirs", "ours"), [(DEVICE, DEVICE), ("cpu", DEVICE), (DEVICE, "cpu")], ids=["both", "to", "from"]
)
def test_a_fork_fills_the_tensors_in_place(transport, theirs, ours):
    original, replica = model(theirs, 1), model(ours, 2)
    address = replica.embedding.data_ptr()
    with rfork.serve(original, "m", transport=transport) as seed:
        report = rfork.fork(replica, "m", seeds=seed.url, transport=transport)
    assert report.transport == transport
    assert values(replica) == values(original)
    assert replica.embedding.data_ptr() == replica.head.data_ptr() == address


def test_changed_device_memory_is_caught():
    original = model(DEVICE, 1)
    with rfork.serve(original, "m") as seed:
        original.embedding[2000, 7] += 1
        torch.cuda.synchronize()
        with pytest.raises(rfork.ForkError, match="digest_mismatch"):
            rfork.fork(model(DEVICE, 2), "m", seeds=seed.url)


@pytest.mark.parametrize("algorithm", ["prime_sums", "xxh3"])
@pytest.mark.parametrize(("offset", "nbytes"), [(0, 1), (0, 4096), (3, 4097), (8, 3 * MIB + 5)])
def test_device_digests_equal_host_digests(algorithm, offset, nbytes):
    noise = torch.tensor(np.random.default_rng(0).integers(0, 256, offset + nbytes, np.uint8))
    chunks = Chunks([nbytes], MIB)
    on_host, on_device = (
        digest_chunks(
            [Extent(copy.untyped_storage(), offset, nbytes)], chunks, np.arange(len(chunks)), algorithm
        )
        for copy in (noise, noise.to(DEVICE))
    )
    assert on_host.tolist() == on_device.tolist()


def test_a_device_tensors_digest_follows_its_values():
    tensor = torch.arange(4096.0, device=DEVICE).view(64, 64)
    assert digest_tensor(tensor.t()) == digest_tensor(tensor.t().contiguous()) != digest_tensor(tensor)


def test_cancelling_sign_flips_on_the_device_are_caught():
    original = model(DEVICE, 1)
    with rfork.serve(original, "m") as seed:
        original.embedding[:4, [3, 7]] *= -1
        torch.cuda.synchronize()
        with pytest.raises(rfork.ForkError, match="digest_mismatch"):
            rfork.fork(model(DEVICE, 2), "m", seeds=seed.url)


def test_a_large_strided_tensor_is_digested_in_little_memory_and_as_on_the_host():
    tensor = torch.randn((8191, 8193), device=DEVICE).t()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    digest = digest_tensor(tensor)
    assert torch.cuda.max_memory_allocated() - before < 64 * MIB
    assert digest == digest_tensor(tensor.cpu())


def test_serving_holds_no_device_memory():
    original = model(DEVICE, 1)
    before = torch.cuda.memory_allocated()
    with rfork.serve(original, "m") as seed:
        rfork.fork(model("cpu", 2), "m", seeds=seed.url)
        assert torch.cuda.memory_allocated() == before


def test_a_seed_serves_while_another_thread_captures_a_cuda_graph():
    original, replica = model(DEVICE, 1), model("cpu", 2)
    given, graph, reports = torch.ones(8, device=DEVICE), torch.cuda.CUDAGraph(), []
    with rfork.serve(original, "m") as seed:
        reader = threading.Thread(target=lambda: reports.append(rfork.fork(replica, "m", seeds=seed.url)))
        # In this mode, which is vLLM's, an unsafe CUDA call on any thread ends the capture.
        with torch.cuda.graph(graph, capture_error_mode="global"):
            doubled = given * 2
            reader.start()
            reader.join(60)
            result = doubled + 1
    assert [report.source for report in reports] == ["peer"]
    assert values(replica) == values(original)
    given.fill_(3)
    graph.replay()
    assert result.tolist() == [7] * 8
