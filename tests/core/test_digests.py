"""Both digests notice the accidents that a transfer can have."""

import numpy as np
import pytest
import torch

from rfork.weights.chunks import Chunks
from rfork.weights.digests import digest_chunks, digest_tensor
from rfork.weights.extent import Extent

ROW = 4096
algorithms = pytest.mark.parametrize("algorithm", ["xxh3", "sums"])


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


def test_a_tensors_digest_goes_by_values_shape_and_dtype():
    tensor = torch.arange(6, dtype=torch.int32).view(2, 3)
    assert digest_tensor(tensor.t().contiguous().t()) == digest_tensor(tensor)
    others = (tensor, tensor + 1, tensor.view(3, 2), tensor.view(torch.float32))
    assert len(set(map(digest_tensor, others))) == 4
