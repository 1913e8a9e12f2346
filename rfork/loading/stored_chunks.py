"""A checkpoint's files as the origin of its chunks."""

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import NamedTuple

from rfork.checkpoint.content import Content
from rfork.checkpoint.hub.file import CacheWriter, HubFile
from rfork.checkpoint.hub.requests import is_retrying
from rfork.checkpoint.ranges import StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stored import StoredTensor, list_tensors
from rfork.errors import ForkError, Reason
from rfork.payload import Integers
from rfork.payload.chunks import chunk_size_for
from rfork.payload.manifest import Storages
from rfork.protocol.identity import Identity
from rfork.util import threads
from rfork.util.memory import host_view
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import View, Views

# Small tensors that are neighbours in their file, but not in memory, are read at once and then copied apart.
_MOST_SCATTERED_BYTES = 2 << 20


class _Piece(NamedTuple):
    file: StoredFile
    start: int
    address: int
    nbytes: int


class StoredChunks:
    """`StoredChunks` reads a checkpoint's chunks from its files.

    Storage is not touched until it is needed. Failures are ForkErrors or CheckpointErrors.
    """

    def __init__(self, content: Content, timeout: float) -> None:
        self._content = content
        self._timeout = timeout
        self._listing = threading.Lock()
        self._tensors: list[StoredTensor] | ForkError | CheckpointError | None = None
        self._checked: tuple[TensorManifest, list[StoredTensor]] | None = None
        self._writers: dict[StoredFile, tuple[CacheWriter, int]] = {}

    def manifest(self, identity: Identity) -> TensorManifest:
        """Return the checkpoint's manifest, made from the files' headers. Its digests are to follow."""
        tensors = self._list()
        return TensorManifest(
            identity=identity,
            layout="checkpoint",
            algorithm="xxh3",
            chunk_size=chunk_size_for(sum(tensor.nbytes for tensor in tensors)),
            storages=Storages.on_host(tensor.nbytes for tensor in tensors if tensor.nbytes),
            views=views_of(tensors),
        )

    def read(self, manifest: TensorManifest, ids: Integers, addresses: Integers) -> None:
        """Fill these chunks, at these addresses. Any number of threads may call it."""
        pieces = self._pieces(manifest, ids, addresses)
        for run in _runs(sorted(pieces, key=lambda piece: (piece.file.name, piece.start))):
            if len(run) == 1:
                run[0].file.read_into(run[0].start, host_view(run[0].address, run[0].nbytes))
                continue
            together = memoryview(bytearray(sum(piece.nbytes for piece in run)))
            run[0].file.read_into(run[0].start, together)
            for piece in run:
                start = piece.start - run[0].start
                host_view(piece.address, piece.nbytes)[:] = together[start : start + piece.nbytes]

    def begin_caching(self) -> None:
        """Have `keep` fill the Hub's cache with the files that it lacks."""
        data_starts: dict[StoredFile, int] = {}
        for tensor in self._list():
            data_starts[tensor.file] = min(tensor.start, data_starts.get(tensor.file, tensor.start))
        for file, data_start in data_starts.items():
            if isinstance(file, HubFile) and file.cache_entry:
                with suppress(OSError):
                    self._writers[file] = CacheWriter(file.cache_entry), data_start

    def keep(self, manifest: TensorManifest, ids: Integers, addresses: Integers) -> None:
        """Write these verified chunks into the Hub's cache."""
        for piece in self._pieces(manifest, ids, addresses) if self._writers else ():
            if piece.file in self._writers:
                self._writers[piece.file][0].write(piece.start, host_view(piece.address, piece.nbytes))

    def end_caching(self, complete: bool) -> None:
        """If the checkpoint is `complete`, add the headers, and check and install the files."""
        for file, (writer, data_start) in self._writers.items():
            with suppress(CheckpointError):
                writer.write(0, file.read(0, data_start if complete else 0))
            writer.close(complete=complete)

    def _pieces(self, manifest: TensorManifest, ids: Integers, addresses: Integers) -> list[_Piece]:
        if self._checked is None or self._checked[0] is not manifest:
            if manifest.views != views_of(tensors := self._list()):
                raise ForkError(Reason.TENSOR_MISMATCH, "the peers' tensors are not those in storage")
            self._checked = manifest, [tensor for tensor in tensors if tensor.nbytes]
        places = manifest.chunks.pieces(self._checked[1], ids)
        return [
            _Piece(tensor.file, tensor.start + start, address, nbytes)
            for (tensor, start, nbytes), address in zip(places, addresses.tolist(), strict=True)
        ]

    def _list(self) -> list[StoredTensor]:
        with self._listing:
            if self._tensors is None:
                try:
                    self._tensors = self._read_headers()
                except (ForkError, CheckpointError) as error:
                    self._tensors = error
        if isinstance(self._tensors, Exception):
            raise self._tensors
        return self._tensors

    def _read_headers(self) -> list[StoredTensor]:
        tensors = threads.start("call", lambda: list_tensors(self._content.open()), expected=Exception)
        while not wait([tensors], self._timeout).done:
            if not is_retrying():
                raise ForkError(Reason.STALLED, f"no answer within {self._timeout:.3g} s")
        return tensors.result()


def views_of(tensors: Sequence[StoredTensor]) -> Views:
    """Return the views of a checkpoint's tensors. Each tensor that has any bytes is a storage of its own."""
    views, storages = [], 0
    for tensor in tensors:
        shape = tensor.shape
        stride = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
        views.append(
            View(tensor.name, "tensor", tensor.dtype, shape, stride, storages if tensor.nbytes else None, 0)
        )
        storages += tensor.nbytes > 0
    return Views.of(views)


def _runs(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """What one request can read."""
    run = [pieces[0]]
    for piece in pieces[1:]:
        last = run[-1]
        follows = piece.file is last.file and piece.start == last.start + last.nbytes
        if follows and piece.address == last.address + last.nbytes:
            if len(run) == 1 or piece.start + piece.nbytes - run[0].start <= _MOST_SCATTERED_BYTES:
                run[-1] = last._replace(nbytes=last.nbytes + piece.nbytes)
                continue
        elif follows and piece.start + piece.nbytes - run[0].start <= _MOST_SCATTERED_BYTES:
            run.append(piece)
            continue
        yield run
        run = [piece]
    yield run
