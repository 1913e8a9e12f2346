"""What the swarm moves: an identity, segments of bytes, and a digest for each chunk. No torch."""

from rfork.payload.chunks import Chunks, Digests
from rfork.payload.manifest import Manifest
from rfork.payload.payload import OfferedNames, Payload
from rfork.payload.regions import Integers
from rfork.payload.segment import HOST, Segment, Segments

__all__ = [
    "HOST",
    "Chunks",
    "Digests",
    "Integers",
    "Manifest",
    "OfferedNames",
    "Payload",
    "Segment",
    "Segments",
]
