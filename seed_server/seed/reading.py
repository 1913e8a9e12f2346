"""Copying tensors from their files into memory, in parallel. A mapping would follow later changes to a file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rfork import threads
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import changed, unreadable_named
from rfork.checkpoint.stored.shards import StoredTensor
from rfork.memory import host_view
from rfork.progress import Progress
from rfork.weights.extent import Extent

# More than there are cores: network storage is only fast with many reads in flight.
_THREADS = 16
_BATCH_BYTES = 16 << 20


class _Piece(NamedTuple):
    start: int
    """In the file."""
    target: Extent


def read_tensors(
    name: str, tensors: Sequence[StoredTensor], extents: Sequence[Extent], timeout: float
) -> None:
    """Give up once no batch has arrived for `timeout`."""
    progress = Progress(f"reading {name}", sum(tensor.nbytes for tensor in tensors))
    pool = threads.pool("storage", _THREADS)
    try:
        for reading in [pool.submit(_read, path, batch) for path, batch in _batches(tensors, extents)]:
            progress.add(reading.result(timeout))
    except TimeoutError:
        raise CheckpointError(
            f"reading {name} made no progress in {timeout:g} s: check its volume, or raise `wait_timeout`"
        ) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(
    tensors: Sequence[StoredTensor], extents: Sequence[Extent]
) -> Iterator[tuple[Path, list[_Piece]]]:
    """Runs of one file, in the order of its bytes."""
    path, nbytes = tensors[0].path, 0
    batch: list[_Piece] = []
    for tensor, extent in sorted(zip(tensors, extents, strict=True), key=lambda p: (p[0].path, p[0].start)):
        for offset in range(0, tensor.nbytes, _BATCH_BYTES):
            if tensor.path != path or nbytes >= _BATCH_BYTES:
                yield path, batch
                path, batch, nbytes = tensor.path, [], 0
            length = min(_BATCH_BYTES, tensor.nbytes - offset)
            batch.append(
                _Piece(tensor.start + offset, Extent(extent.storage, extent.offset + offset, length))
            )
            nbytes += length
    yield path, batch


def _read(path: Path, batch: list[_Piece]) -> int:
    with unreadable_named(path), path.open("rb", buffering=0) as file:
        for start, target in batch:
            view, done = host_view(target.address, target.nbytes), 0
            while done < target.nbytes:
                count = os.preadv(file.fileno(), [view[done:]], start + done)
                if not count:
                    raise changed(path)
                done += count
    return sum(piece.target.nbytes for piece in batch)
