"""A kind of payload that needs no torch: one buffer of bytes."""

from dataclasses import dataclass

import numpy as np

from rfork.loading.load import Sink
from rfork.loading.search import LoadRequest
from rfork.payload import HOST, Manifest, Payload
from rfork.payload.chunks import as_hex
from rfork.payload.manifest import Storages
from rfork.protocol.identity import Identity

CHUNK, CHUNKS = 1 << 16, 8
IDENTITY = Identity(content="plain bytes")


@dataclass
class Buffer:
    values: np.ndarray
    device_index = HOST
    padding = 0

    @property
    def address(self):
        return self.values.ctypes.data

    @property
    def nbytes(self):
        return self.values.nbytes


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, CHUNK * CHUNKS, np.uint8)


def manifest_without_digests(chunk_size=CHUNK):
    storages = Storages.on_host([CHUNK * CHUNKS])
    return Manifest(
        identity=IDENTITY,
        layout="module",
        algorithm="xxh3",
        chunk_size=chunk_size,
        storages=storages,
    )


def describe(buffer):
    """A payload of the buffer, with no chunk verified yet."""
    return Payload(manifest_without_digests(), [buffer], filled=False)


def verify(payload, ids):
    """As a reader of storage does: the bytes that it has read decide their digests."""
    payload.manifest.digests.learn(ids, as_hex(payload.digests_of(ids)))
    payload.accept(ids)
    return payload


class PlainBytes(Sink):
    """The smallest sink. `read_storage` is its origin."""

    kind = Manifest

    def __init__(self):
        self.buffer = Buffer(np.zeros(CHUNK * CHUNKS, np.uint8))

    def request(self):
        return LoadRequest(IDENTITY)

    def allocate(self, manifest):
        return [self.buffer]

    def read_storage(self, load):
        self.buffer.values[:] = noise(1)

    def describe(self):
        return verify(describe(self.buffer), np.arange(CHUNKS))
