"""Chunk digests, taken where the bytes lie. They guard against accidents, not attackers.

xxh3: the 64-bit XXH3 of the chunk.
prime_sums: the XXH3 of three sets of wrapping int64 sums and the remainder. It needs only reductions.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from rfork.payload import HOST, Chunks, Digests, Integers
from rfork.payload.manifest import Algorithm
from rfork.payload.segment import digest_on_host
from rfork.util import threads
from rfork.util.threads import worker_count
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting

Extents = Sequence[Extent] | Mapping[int, Extent]
_Piece = tuple[Extent, int, int]

_COLUMNS = 512
_CHUNKS_A_BATCH = 128
_PIECE_BYTES = 16 << 20
_BYTES_A_WAIT = 64 << 20


def algorithm_for(extents: Sequence[Extent]) -> Algorithm:
    """Return xxh3 if all the bytes are in host memory, and else prime_sums."""
    return "xxh3" if all(extent.device_index == HOST for extent in extents) else "prime_sums"


@inspecting("taking digests")
def digest_chunks(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    """Return the digests of the chunks `ids`. Like the other two functions, it raises only LocalError."""
    if algorithm == "xxh3":
        return np.fromiter(_xxh3(chunks.pieces(extents, ids)), np.uint64, len(ids))
    sums = _to_host([_prime_sums(run) for run in _runs(chunks.pieces(extents, ids))])
    return np.array([xxh3_64_intdigest(row.data) for table in sums for row in table], np.uint64)


@inspecting("taking digests")
def digest_in_parallel(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    """Run `digest_chunks` on several threads."""
    batches = [ids[start : start + _CHUNKS_A_BATCH] for start in range(0, len(ids), _CHUNKS_A_BATCH)]
    digest = functools.partial(digest_chunks, extents, chunks, algorithm=algorithm)
    parts = threads.map_parallel("digest", digest, batches, worker_count())
    return np.concatenate([np.empty(0, np.uint64), *parts])


@inspecting("taking digests")
def digest_tensor(tensor: torch.Tensor) -> str:
    """Return a digest of one tensor's dtype, shape and values, whatever its strides and device."""
    digest = xxh3_64()
    for piece in _pieces(tensor.detach()) if tensor.numel() else ():
        values = piece.contiguous()
        start = int(values.storage_offset()) * values.element_size()
        chunk = Extent(values.untyped_storage(), start, values.nbytes).as_bytes()
        digest.update(_prime_sums(chunk[None]).cpu().numpy().data)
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


def _xxh3(pieces: Iterable[_Piece]) -> Iterator[int]:
    for on_host, group in itertools.groupby(pieces, lambda piece: piece[0].device_index == HOST):
        alike = list(group)
        yield from itertools.starmap(digest_on_host, alike) if on_host else _xxh3_from_device(alike)


def _xxh3_from_device(pieces: list[_Piece]) -> Iterator[int]:
    """A host seed chose this algorithm, so a device replica has to bring the bytes back, a batch at a time."""
    count = max(1, _BYTES_A_WAIT // max(length for _, _, length in pieces))
    for first in range(0, len(pieces), count):
        tables = [_table(*piece, 1) for piece in pieces[first : first + count]]
        copies = [table.to("cpu", non_blocking=True) for table in tables]
        for device in {table.device for table in tables}:
            torch.cuda.current_stream(device).synchronize()
        yield from (xxh3_64_intdigest(copy.numpy().data) for copy in copies)


def _runs(pieces: Iterable[_Piece]) -> Iterator[torch.Tensor]:
    """Tables with a chunk in each row. Equal chunks that follow each other share one, and so share kernels."""
    run: tuple[Extent, int, int] | None = None
    count = 0
    for extent, start, length in pieces:
        follows = run is not None and run[0] is extent and run[1:] == (start - count * length, length)
        # One that is not aligned will be copied, so it stays small.
        if follows and (extent.offset + start) % 8 == (extent.address + start) % 8 == length % 8 == 0:
            count += 1
            continue
        if run:
            yield _table(*run, count)
        run, count = (extent, start, length), 1
    if run:
        yield _table(*run, count)


def _table(extent: Extent, start: int, length: int, count: int) -> torch.Tensor:
    return extent.as_tensor(torch.uint8, start, (count, length), (length, 1))


def _prime_sums(chunks: torch.Tensor) -> torch.Tensor:
    """Each word is added into three sums, and no two words share more than one.

    A change hides only if every changed word is cancelled in all three, which takes at least six words,
    spaced by multiples of both primes. No tensor's rows, columns or blocks are. Weighting the words would
    not do instead: modulo 2**64, any two flips of the top bit cancel under odd weights.
    """
    count = chunks.shape[1] // 8
    row, first, second = _widths(max(math.isqrt(count), _COLUMNS))
    if count < second:
        return chunks
    sums = _sum_words(chunks, ((row, 2), (first, 1), (second, 1)))
    return torch.cat([*sums, chunks[:, 8 * (count - max(count % row, count % first, count % second)) :]], 1)


@functools.cache
def _widths(least: int) -> tuple[int, int, int]:
    """The largest power of two up to `least`, and the first two primes above it."""
    primes = (n for n in itertools.count(least + 1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return 1 << (least.bit_length() - 1), next(primes), next(primes)


def _sum_words(chunks: torch.Tensor, ways: Iterable[tuple[int, int]]) -> list[torch.Tensor]:
    """Each way is a width at which to cut a chunk's int64 words, and 2 to sum its rows or 1 its columns."""
    data, count = chunks.view(-1), chunks.shape[1] // 8
    if data.storage_offset() % 8 or data.data_ptr() % 8:
        data = data.clone()
    words = data[: 8 * count * len(chunks)].view(torch.int64)
    return [
        words.as_strided((len(chunks), count // width, width), (count, width, 1)).sum(dim).view(torch.uint8)
        for width, dim in ways
    ]


def _to_host(tables: list[torch.Tensor]) -> list[npt.NDArray[np.uint8]]:
    """With one wait for each device."""
    on_host: dict[int, npt.NDArray[np.uint8]] = {}
    for device in {table.device for table in tables}:
        own = {index: table for index, table in enumerate(tables) if table.device == device}
        data, start = torch.cat([table.view(-1) for table in own.values()]).cpu().numpy(), 0
        for index, table in own.items():
            on_host[index] = data[start : (start := start + table.numel())].reshape(table.shape)
    return [on_host[index] for index in range(len(tables))]
