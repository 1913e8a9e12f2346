"""Digests notice the accidents that a transfer can have, and failing to take one is no crash."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rfork
from rfork.payload import Chunks
from rfork.weights import digests as module
from rfork.weights import inventory
from rfork.weights.digests import digest_chunks, digest_tensor
from rfork.weights.extent import Extent
from testbed.swarm import models
from testbed.swarm.checks import refusal

ROW = 4096
algorithms = pytest.mark.parametrize("algorithm", ["xxh3", "prime_sums"])


def noise(count):
    return torch.tensor(np.random.default_rng(0).integers(0, 256, count, np.uint8))


def digests(data, algorithm, chunk_size=4 * ROW):
    chunks = Chunks([len(data)], chunk_size)
    extent = Extent(data.untyped_storage(), data.storage_offset(), len(data))
    return digest_chunks([extent], chunks, np.arange(len(chunks)), algorithm)


@algorithms
@pytest.mark.parametrize("size", [1, 7, ROW, ROW + 1, 9 * ROW + 13])
def test_a_flipped_bit_changes_its_chunks_digest_and_no_other(algorithm, size):
    data = noise(size)
    before = digests(data, algorithm)
    for place in {0, size - 1, *np.random.default_rng(1).integers(0, size, 20).tolist()}:
        for bit in (1, 128):
            data[place] ^= bit
            assert np.flatnonzero(digests(data, algorithm) != before).tolist() == [place // (4 * ROW)]
            data[place] ^= bit


@algorithms
@pytest.mark.parametrize("width", [8, ROW], ids=["words", "pages"])
def test_swapped_pieces_change_the_digest(algorithm, width):
    data = noise(4 * ROW)
    swapped = torch.cat([data[width : 2 * width], data[:width], data[2 * width :]])
    assert digests(swapped, algorithm) != digests(data, algorithm)


@algorithms
def test_alignment_does_not_change_the_digest(algorithm):
    data = noise(5 * ROW + 3)
    assert digests(data[3:], algorithm).tolist() == digests(data[3:].clone(), algorithm).tolist()


@algorithms
@pytest.mark.parametrize(("offset", "chunk_size"), [(0, 4 * ROW), (3, 4 * ROW), (0, 4 * ROW + 4), (8, ROW)])
def test_chunks_have_the_same_digests_together_as_alone(algorithm, offset, chunk_size):
    sizes = [5 * chunk_size + 13, 2 * chunk_size, 100, 3 * chunk_size]
    extents = [Extent(noise(offset + size + 1).flip(0).untyped_storage(), offset, size) for size in sizes]
    chunks = Chunks(sizes, chunk_size)
    alone = [digest_chunks(extents, chunks, np.array([chunk]), algorithm)[0] for chunk in range(len(chunks))]
    for ids in (range(len(chunks)), [0, 2, 3, 7, 9, 11], [4, 3, 3], []):
        together = digest_chunks(extents, chunks, np.array(ids, np.int64), algorithm)
        assert together.tolist() == [alone[chunk] for chunk in ids]


def test_a_request_costs_one_wait_for_the_device_and_kernels_by_the_tensor():
    calls = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **kwargs or {})

    extents = [Extent(noise(64 * ROW).untyped_storage(), 0, 64 * ROW) for _ in range(2)]
    with Recording():
        digest_chunks(extents, Chunks([64 * ROW] * 2, 4 * ROW), np.arange(32), ON_A_DEVICE)
    assert (calls.count("cpu"), calls.count("sum")) == (1, 6)


def test_a_tensors_digest_goes_by_values_shape_and_dtype():
    tensor = torch.arange(6, dtype=torch.int32).view(2, 3)
    assert digest_tensor(tensor.t().contiguous().t()) == digest_tensor(tensor)
    others = (tensor, tensor + 1, tensor.view(3, 2), tensor.view(torch.float32))
    assert len(set(map(digest_tensor, others))) == 4


ON_A_DEVICE = module.algorithm_for([type("OnADevice", (), {"device_index": 0})])
DTYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.int8,
    torch.int32,
]


def test_negating_two_columns_changes_the_digest():
    tensor = torch.randn((512, 4096), generator=torch.Generator().manual_seed(0)).bfloat16()
    changed = tensor.clone()
    changed[:, [3, 7]] *= -1
    before, after = (digests(t.view(-1).view(torch.uint8), ON_A_DEVICE, 1 << 20) for t in (tensor, changed))
    assert (before != after).all()
    assert digest_tensor(tensor) != digest_tensor(changed)


def some_lines(size, pick):
    """One, a pair, a run or all of the rows or columns. Pairs are often a power of two apart."""
    start = pick.randrange(size)
    other = (start + pick.choice([1 << pick.randrange(12), pick.randrange(size)])) % size
    run = range(start, min(size, start + (1 << pick.randrange(7))))
    return np.array(pick.choice([[start], sorted({start, other}), sorted({start, other}), run, range(size)]))


def damaged(bits, pick):
    """`bits` are a matrix's elements as unsigned integers."""
    bits, width = bits.copy(), 8 * bits.itemsize
    rows, columns = (some_lines(size, pick) for size in bits.shape)
    here, axis = np.ix_(rows, columns), pick.randrange(2)
    kind = pick.choice(["flip", "sign", "negate", "swap", "shift", "move"])
    if kind in ("flip", "sign"):
        bits[here] ^= bits.dtype.type(1 << (pick.randrange(width) if kind == "flip" else width - 1))
    elif kind == "negate":
        bits[here] = -bits[here]
    elif kind == "swap":
        bits[here] = np.flip(bits[here], axis)
    elif kind == "shift":
        bits[here] = np.roll(bits[here], 1 << pick.randrange(10), pick.choice([axis, None]))
    else:
        lines = [rows, columns]
        lines[axis] = (lines[axis] + (1 << pick.randrange(10))) % bits.shape[axis]
        there = np.ix_(*lines)
        bits[here], bits[there] = bits[there], bits[here]
    return bits


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_flip_swap_negation_or_shift_is_missed(dtype):
    pick, generator = random.Random(str(dtype)), torch.Generator().manual_seed(0)
    tried = 0
    for shape in [(32, 2048), (256, 128), (97, 333)]:
        values = torch.randn(shape, generator=generator) * 20
        for data in (values, torch.ones(shape), torch.zeros(shape), values * (values > 45)):
            original = data.to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}")

            def digest(bits):
                return digests(torch.from_numpy(bits.view(np.uint8)).view(-1), ON_A_DEVICE, 1 << 20)[0]

            before = digest(original)
            for _ in range(60):
                changed = damaged(original, pick)
                if pick.random() < 0.3:
                    changed = damaged(changed, pick)
                if not np.array_equal(changed, original):
                    tried += 1
                    assert digest(changed) != before, np.argwhere(changed != original)[:8]
    assert tried > 300


def test_no_rectangle_of_top_bits_is_missed_even_at_the_digests_own_widths():
    words = torch.zeros(1 << 17, dtype=torch.int64)
    before = digests(words.view(torch.uint8), ON_A_DEVICE, 1 << 20)
    for across, down in itertools.combinations([1, 2, 9, 11, 512, 521, 522, 523, 1024, 1042, 1044, 1046], 2):
        corners = [0, across, down, across + down]
        words[corners] = -(1 << 63)
        assert digests(words.view(torch.uint8), ON_A_DEVICE, 1 << 20) != before
        words[corners] = 0


@pytest.mark.parametrize("shape", [(10_000,), (3, 5000), (70, 90), (2, 3, 2000)])
def test_a_large_tensor_is_digested_in_pieces_whatever_its_strides(shape, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 4 * ROW, raising=False)
    tensor = torch.randn((*shape, 2))[..., 0]
    before = digest_tensor(tensor)
    assert before == digest_tensor(tensor.contiguous())
    tensor[(-1,) * len(shape)] += 1
    assert digest_tensor(tensor) != before


def test_the_wire_value_of_a_digest_stays():
    data = (torch.arange(50_003) ** 2 % 251).to(torch.uint8)
    assert digests(data, "prime_sums", 1 << 20).tolist() == [0xCB16E90501F6F41A]


def test_a_fork_verifies_by_the_seeds_algorithm(serve, monkeypatch):
    original, replica = models.weights(), models.weights(variant=0)
    with monkeypatch.context() as patch:
        patch.setattr(inventory, "algorithm_for", lambda _: ON_A_DEVICE)
        url = serve(original).url
    rfork.fork(replica, "m", seeds=url)
    assert models.digest(replica) == models.digest(original)
    original.w1[5] += 1
    assert refusal(seeds=url).reason == "digest_mismatch"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 MiB"), "out_of_memory"),
        (RuntimeError("CUDA error: out of memory"), "out_of_memory"),
        (MemoryError(), "out_of_memory"),
        (RuntimeError("CUDA error: no kernel image is available"), "unsupported_model"),
    ],
    ids=["allocator", "driver", "host", "other"],
)
def test_failing_to_take_a_digest_falls_back_with_the_reason(serve, monkeypatch, error, reason):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(inventory, "algorithm_for", lambda _: ON_A_DEVICE)
        url, replica = serve().url, models.weights(variant=0)
    monkeypatch.setattr(module, "_xxh3", fail)
    monkeypatch.setattr(torch.Tensor, "sum", fail)
    with rfork.load(replica, "m", lambda blank: models.fill(blank, 2), seeds=url) as seed:
        report = seed.report
    assert (report.source, report.reason, report.not_seeding.reason) == ("storage", reason, reason)
    assert models.digest(replica) == models.digest(models.weights(variant=2))
    for digesting in (lambda: rfork.serve(replica, "m"), lambda: digest_tensor(replica.w0)):
        with pytest.raises(rfork.ForkError, match=reason):
            digesting()
