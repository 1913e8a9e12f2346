"""A payload's manifest: its identity, the sizes of its segments, and their digests. It holds no addresses."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, Field, ValidationError, model_validator

from rfork.errors import ForkError, Reason, first_problem
from rfork.payload.chunks import Chunks, Digests, DigestTable
from rfork.payload.regions import Integers
from rfork.payload.segment import Segments, digest_on_host
from rfork.payload.table import Table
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
    """Sixteen hex digits a chunk."""


@dataclass
class Storages(Table[Storage]):
    """`Storages` holds a manifest's `Storage` for each segment."""

    nbytes: Annotated[list[Annotated[int, Field(gt=0, lt=1 << 44)]], Field(max_length=MAX_STORAGES)]
    on_accelerator: list[bool]
    digests: list[str]

    @classmethod
    def on_host(cls, sizes: Iterable[int], digests: Iterable[str] | None = None) -> Self:
        """Return storages in host memory. Without `digests`, those are to follow."""
        nbytes = list(sizes)
        return cls(nbytes, [False] * len(nbytes), [""] * len(nbytes) if digests is None else list(digests))

    @classmethod
    def columns_from_json(cls, rows: list[Any]) -> dict[str, Any]:
        return {name: list(map(itemgetter(name), rows)) for name in Storage._fields}

    def as_json(self) -> list[dict[str, Any]]:
        columns = zip(self.nbytes, self.on_accelerator, self.digests, strict=True)
        return [
            {"nbytes": size, "on_accelerator": is_on, "digests": digests} for size, is_on, digests in columns
        ]

    def __len__(self) -> int:
        return len(self.nbytes)

    def _make_rows(self) -> Iterable[Storage]:
        return map(Storage, self.nbytes, self.on_accelerator, self.digests)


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

    version: Literal[1, 2] = 1
    """Version 2 holds no digests: they come with the chunks, so it can be offered before it has been read."""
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
        digits, digests = 0 if self.digests_follow else 16, self.storages.digests
        if list(map(len, digests)) != (digits * counts).tolist() or not _HEX.fullmatch("".join(digests)):
            raise ValueError(f"a storage does not have {digits} hex digits of digest for each chunk")
        return self

    @property
    def digests_follow(self) -> bool:
        """Return whether a seed sends each chunk's digest once it has that chunk."""
        return self.version == 2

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
    @collector_paused()
    def body(self) -> bytes:
        """Return the manifest as it is sent."""
        # Leaving out later fields that are unused keeps the fingerprint that earlier releases give.
        body = self.model_dump_json(exclude={name for name, value in self if value is None}).encode()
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
        if not self.digests_follow:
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
