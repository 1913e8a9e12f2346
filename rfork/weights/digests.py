"""Chunk digests, taken where the bytes lie. They guard against accidents, not attackers.

xxh3: the 64-bit XXH3 of the chunk.
prime_sums: the XXH3 of three sets of wrapping int64 sums and the remainder. It needs only reductions.
sums: what earlier releases use on a device. It misses some pairs of changes, so it is only ever verified.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from rfork import threads
from rfork.payload import HOST, Chunks, Digests, Integers
from rfork.payload.manifest import Algorithm
from rfork.payload.segment import digest_on_host
from rfork.threads import worker_count
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting

Extents = Sequence[Extent] | Mapping[int, Extent]

_COLUMNS = 512
_CHUNKS_A_BATCH = 128
_PIECE_BYTES = 16 << 20


def algorithm_for(extents: Sequence[Extent]) -> Algorithm:
    """xxh3 if all the bytes are in host memory, else prime_sums."""
    return "xxh3" if all(extent.device_index == HOST for extent in extents) else "prime_sums"


@inspecting("taking digests")
def digest_chunks(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    """The digests of the chunks `ids`. Like the other two functions, it raises only LocalError."""
    pieces = chunks.pieces(extents, ids)
    if algorithm == "xxh3":
        return np.array([_xxh3(*piece) for piece in pieces], np.uint64)
    reduce = _prime_sums if algorithm == "prime_sums" else _sums
    sums = [reduce(extent.as_tensor(torch.uint8, start, (length,), (1,))) for extent, start, length in pieces]
    return np.array([xxh3_64_intdigest(summed.numpy().data) for summed in _to_host(sums)], np.uint64)


@inspecting("taking digests")
def digest_in_parallel(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    """`digest_chunks`, on several threads."""
    batches = [ids[start : start + _CHUNKS_A_BATCH] for start in range(0, len(ids), _CHUNKS_A_BATCH)]
    digest = functools.partial(digest_chunks, extents, chunks, algorithm=algorithm)
    parts = threads.map_parallel("digest", digest, batches, worker_count())
    return np.concatenate([np.empty(0, np.uint64), *parts])


@inspecting("taking digests")
def digest_tensor(tensor: torch.Tensor) -> str:
    """A digest of one tensor's dtype, shape and values, whatever its strides and device."""
    digest = xxh3_64()
    for piece in _pieces(tensor.detach()) if tensor.numel() else ():
        values = piece.contiguous()
        start = int(values.storage_offset()) * values.element_size()
        chunk = Extent(values.untyped_storage(), start, values.nbytes).as_bytes()
        digest.update(_prime_sums(chunk).cpu().numpy().data)
    return f"{tensor.dtype}{list(tensor.shape)}:{digest.hexdigest()}"


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that are small enough to copy. Where they are cut depends on the shape alone."""
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif rows := _PIECE_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)


def _xxh3(extent: Extent, start: int, length: int) -> int:
    if extent.device_index == HOST:
        return digest_on_host(extent, start, length)
    # A host seed chose this algorithm, so a device replica has to bring the bytes back.
    return xxh3_64_intdigest(extent.as_bytes()[start : start + length].cpu().numpy().data)


def _prime_sums(chunk: torch.Tensor) -> torch.Tensor:
    """Each word is added into three sums, and no two words share more than one.

    A change hides only if every changed word is cancelled in all three, which takes at least six words,
    spaced by multiples of both primes. No tensor's rows, columns or blocks are. Weighting the words would
    not do instead: modulo 2**64, any two flips of the top bit cancel under odd weights.
    """
    count = len(chunk) // 8
    row, first, second = _widths(max(math.isqrt(count), _COLUMNS))
    if count < second:
        return chunk
    chunk = _aligned(chunk)
    words = chunk[: 8 * count].view(torch.int64)
    sums = [
        words.as_strided((count // width, width), (width, 1)).sum(dim).view(torch.uint8)
        for width, dim in ((row, 1), (first, 0), (second, 0))
    ]
    return torch.cat([*sums, chunk[8 * (count - max(count % row, count % first, count % second)) :]])


@functools.cache
def _widths(least: int) -> tuple[int, int, int]:
    """The largest power of two up to `least`, and the first two primes above it."""
    primes = (n for n in itertools.count(least + 1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return 1 << (least.bit_length() - 1), next(primes), next(primes)


def _sums(chunk: torch.Tensor) -> torch.Tensor:
    whole = len(chunk) - len(chunk) % (8 * _COLUMNS)
    if whole == 0:
        return chunk
    table = _aligned(chunk)[:whole].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8), chunk[whole:]])


def _aligned(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.clone() if chunk.storage_offset() % 8 or chunk.data_ptr() % 8 else chunk


def _to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """With one wait for the device, where they all lie on one."""
    if len({tensor.device for tensor in tensors}) == 1:
        return list(torch.cat(tensors).cpu().split([len(tensor) for tensor in tensors]))
    return [tensor.cpu() for tensor in tensors]
