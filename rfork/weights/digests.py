"""Chunk digests, taken where the bytes lie. They guard against accidents, not attackers.

xxh3: the 64-bit XXH3 of the chunk.
sums: the XXH3 of the row sums, the column sums and the remainder of the chunk viewed as rows of 512 int64.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_64_intdigest

from rfork.memory import host_view
from rfork.regions import Integers
from rfork.weights.chunks import Chunks
from rfork.weights.extent import HOST, Extent
from rfork.weights.manifest import Algorithm

Digests = npt.NDArray[np.uint64]
Extents = Sequence[Extent] | Mapping[int, Extent]

_COLUMNS = 512
_CHUNKS_A_BATCH = 128


def worker_count() -> int:
    return max(2, min(8, len(os.sched_getaffinity(0))))


def algorithm_for(extents: Sequence[Extent]) -> Algorithm:
    return "xxh3" if all(extent.device_index == HOST for extent in extents) else "sums"


def digest_chunks(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    pieces = zip(
        [extents[storage] for storage in chunks.storage[ids].tolist()],
        (chunks.position[ids] * chunks.size).tolist(),
        chunks.length[ids].tolist(),
        strict=True,
    )
    if algorithm == "xxh3":
        return np.array([_xxh3(*piece) for piece in pieces], np.uint64)
    sums = [_sums(extent.as_bytes()[start : start + length]) for extent, start, length in pieces]
    return np.array([xxh3_64_intdigest(summed.numpy().data) for summed in _to_host(sums)], np.uint64)


def digest_in_parallel(extents: Extents, chunks: Chunks, ids: Integers, algorithm: Algorithm) -> Digests:
    batches = [ids[start : start + _CHUNKS_A_BATCH] for start in range(0, len(ids), _CHUNKS_A_BATCH)]
    with ThreadPoolExecutor(worker_count(), "rfork-digest") as pool:
        parts = list(pool.map(lambda batch: digest_chunks(extents, chunks, batch, algorithm), batches))
    return np.concatenate([np.empty(0, np.uint64), *parts])


def digest_tensor(tensor: torch.Tensor) -> str:
    """A digest of one tensor's dtype, shape and values, whatever its strides."""
    values = (
        tensor.detach().clone(memory_format=torch.contiguous_format) if not tensor.is_contiguous() else tensor
    )
    nbytes = values.numel() * values.element_size()
    extent = Extent(values.untyped_storage(), int(values.storage_offset()) * values.element_size(), nbytes)
    digest = 0
    if nbytes and extent.device_index == HOST:
        digest = _xxh3(extent, 0, nbytes)
    elif nbytes:
        digest = xxh3_64_intdigest(_sums(extent.as_bytes()).cpu().numpy().data)
    return f"{tensor.dtype}{list(tensor.shape)}:{digest:016x}"


def _xxh3(extent: Extent, start: int, length: int) -> int:
    if extent.device_index == HOST:
        return xxh3_64_intdigest(host_view(extent.address + start, length))
    # A host seed chose this algorithm, so a device replica has to bring the bytes back.
    return xxh3_64_intdigest(extent.as_bytes()[start : start + length].cpu().numpy().data)


def _sums(chunk: torch.Tensor) -> torch.Tensor:
    whole = len(chunk) - len(chunk) % (8 * _COLUMNS)
    if whole == 0:
        return chunk
    if chunk.storage_offset() % 8 or chunk.data_ptr() % 8:
        chunk = chunk.clone()
    table = chunk[:whole].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8), chunk[whole:]])


def _to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """With one wait for the device, where they all lie on one."""
    if len({tensor.device for tensor in tensors}) == 1:
        return list(torch.cat(tensors).cpu().split([len(tensor) for tensor in tensors]))
    return [tensor.cpu() for tensor in tensors]
