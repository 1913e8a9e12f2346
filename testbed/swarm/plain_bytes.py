"""A kind of payload that needs no torch: one buffer, which its origin offers while it is still filling it."""

import threading
from dataclasses import dataclass

import numpy as np

from rfork.loading.destination import Destination
from rfork.loading.search import Wanted
from rfork.payload import HOST, Manifest, Payload
from rfork.payload.manifest import Storage
from rfork.protocol.identity import Identity
from testbed.processes import PATIENCE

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
    storages = [Storage(CHUNK * CHUNKS, False, "")]
    return Manifest(
        version=2,
        identity=IDENTITY,
        layout="module",
        algorithm="xxh3",
        chunk_size=chunk_size,
        storages=storages,
    )


class PlainBytes(Destination):
    """Its origin, `fill`, fills half of the buffer, and the rest once `go_on` is set."""

    kind = Manifest

    def __init__(self):
        self.buffer = Buffer(np.zeros(CHUNK * CHUNKS, np.uint8))
        self.half_read, self.go_on = threading.Event(), threading.Event()

    def wanted(self):
        return Wanted(IDENTITY)

    def place(self, manifest):
        return [self.buffer]

    def fill(self, relay):
        payload = Payload(manifest_without_digests(), [self.buffer], filled=False)
        relay(payload)
        for ids in np.split(np.arange(CHUNKS), 2):
            part = slice(ids[0] * CHUNK, (ids[-1] + 1) * CHUNK)
            self.buffer.values[part] = noise(1)[part]
            payload.vouch_for(ids)
            self.half_read.set()
            assert self.go_on.wait(PATIENCE)
