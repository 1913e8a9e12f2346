"""A payload's manifest: its identity, the sizes of its segments, and their digests. It holds no addresses."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, Field, ValidationError, model_validator

from rfork.errors import ForkError, Reason, first_problem
from rfork.payload.chunks import Chunks, Digests, DigestTable
from rfork.payload.regions import Integers
from rfork.payload.segment import Segments, digest_on_host
from rfork.payload.table import Table, check_equally_long
from rfork.protocol.identity import Identity
from rfork.protocol.messages import MAX_CHUNKS, MAX_MANIFEST_BYTES, MAX_STORAGES, Layout
from rfork.util.memory import collector_paused
from rfork.util.parsing import PeerInput, parse_json

Algorithm = Literal["xxh3", "prime_sums"]

_HEX = re.compile("[0-9a-f]*")


class Storage(NamedTuple):
    """`Storage` holds what a manifest says of one segment."""

    nbytes: int
    on_accelerator: bool
    """Where the model keeps it, wherever a seed may hold it."""
    digests: str
    """Sixteen hex digits a chunk, or none if they are to follow."""


@dataclass
class Storages(Table[Storage]):
    """`Storages` holds a manifest's `Storage` for each segment."""

    nbytes: Annotated[list[Annotated[int, Field(gt=0, lt=1 << 44)]], Field(max_length=MAX_STORAGES)]
    on_accelerator: list[bool]
    digests: list[str] | None
    """None if they come with the chunks, so that a payload can be offered before it has been read."""

    def __post_init__(self) -> None:
        check_equally_long(
            self.nbytes, self.on_accelerator, self.nbytes if self.digests is None else self.digests
        )

    @classmethod
    def on_host(cls, sizes: Iterable[int], digests: Iterable[str] | None = None) -> Self:
        """Return storages in host memory."""
        nbytes = list(sizes)
        return cls(nbytes, [False] * len(nbytes), None if digests is None else list(digests))

    def __len__(self) -> int:
        return len(self.nbytes)

    def _make_rows(self) -> Iterable[Storage]:
        return map(Storage, self.nbytes, self.on_accelerator, self.digests or repeat(""))


class Array(NamedTuple):
    """`Array` is a contiguous array in a payload, as RFork's routes list it."""

    name: str
    shape: tuple[int, ...]
    itemsize: int
    storage: int | None
    offset: int


class Manifest(PeerInput):
    """A manifest describes a payload.

    This base class is that of plain bytes in host memory. Each kind of payload is a subclass, which says what they
    mean.
    """

    model_config = ConfigDict(frozen=True)

    version: Literal[1, 3] = 3
    """Each kind of payload fixes its own."""
    identity: Identity
    layout: Layout
    algorithm: Algorithm
    chunk_size: Annotated[int, Field(ge=1 << 12, le=1 << 30)]
    storages: Storages

    @model_validator(mode="after")
    def _check_chunks(self) -> Self:
        counts = -(-np.array(self.storages.nbytes, np.int64) // self.chunk_size)
        if counts.sum() > MAX_CHUNKS:
            raise ValueError(f"more than {MAX_CHUNKS} chunks")
        if (digests := self.storages.digests) is None:
            return self
        if list(map(len, digests)) != (16 * counts).tolist() or not _HEX.fullmatch("".join(digests)):
            raise ValueError("a storage does not have 16 hex digits of digest for each chunk")
        return self

    @property
    def digests_follow(self) -> bool:
        """Return whether a seed sends each chunk's digest once it has that chunk."""
        return self.storages.digests is None

    @classmethod
    @collector_paused()
    def parse(cls, body: bytes, fingerprint: str) -> Self:
        """Validate a peer's manifest, or raise ForkError."""
        if fingerprint_of(body) != fingerprint:
            raise ForkError(
                Reason.BAD_MANIFEST, "the manifest does not match the fingerprint in the seed's offer"
            )
        try:
            manifest = parse_json(cls, body)
        except ValidationError as error:
            raise ForkError(Reason.BAD_MANIFEST, f"malformed manifest: {first_problem(error)}") from None
        vars(manifest).update(body=body, fingerprint=fingerprint)  # Passed on to others byte for byte.
        return manifest

    def replaced(self, **changes: Any) -> Self:
        """Return a copy with other values in these fields, and with a body and a fingerprint of its own."""
        fields: dict[str, Any] = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_construct(**fields | changes)

    @cached_property
    def body(self) -> bytes:
        """Return the manifest as it is sent."""
        body = self.model_dump_json().encode()
        if len(body) > MAX_MANIFEST_BYTES:
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"the manifest is over {MAX_MANIFEST_BYTES >> 20} MiB")
        return body

    @cached_property
    def fingerprint(self) -> str:
        """Return the manifest's digest. Offers that share it hold the same bytes."""
        return fingerprint_of(self.body)

    @cached_property
    def nbytes(self) -> int:
        """Return the size of all segments."""
        return sum(self.storages.nbytes)

    @cached_property
    def chunks(self) -> Chunks:
        """Return how the segments are cut."""
        return Chunks(self.storages.nbytes, self.chunk_size)

    @cached_property
    def digests(self) -> DigestTable:
        """Return the chunks' digests, as far as they are known."""
        table = DigestTable(len(self.chunks))
        if self.storages.digests is not None:
            table.learn(np.arange(len(self.chunks)), "".join(self.storages.digests))
        return table

    def take_digests(self, segments: Segments, ids: Integers) -> Digests:
        """Return the digests of these chunks, as they are now."""
        return np.array([digest_on_host(*piece) for piece in self.chunks.pieces(segments, ids)], np.uint64)

    def wait_for_device(self, segments: Segments) -> None:
        """Wait until no queued work can touch the segments."""

    def name_of(self, storage: int) -> str:
        """Return what an error calls one segment."""
        return f"segment {storage}"

    def arrays(self) -> Iterator[Array]:
        """Return the arrays that a client which knows nothing of manifests can read."""
        return iter(())


def fingerprint_of(body: bytes) -> str:
    """Return the digest by which an offer names its manifest."""
    return hashlib.sha256(body).hexdigest()[:32]
