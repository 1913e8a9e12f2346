"""The manifest of a set of files: their names, sizes and SHA-256, under a signature."""

import hmac
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from rfork.caches.key import CacheKey
from rfork.errors import ForkError, Reason
from rfork.payload import Manifest
from rfork.payload.manifest import Storages
from rfork.protocol.identity import Identity
from rfork.protocol.messages import FILES, Message

MAX_BYTES = 4 << 30
MAX_FILES = 1 << 17
STAGING_PREFIX = ".rfork-staging-"


def _relative(name: str) -> str:
    for part in name.split("/"):
        if part in ("", ".", "..") or part.startswith(STAGING_PREFIX) or not part.isprintable():
            raise ValueError("not a plain path within the folder")
    return name


_Name = Annotated[str, Field(max_length=1024), AfterValidator(_relative)]
_Label = Annotated[str, Field(max_length=4096)]
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class SignedFile(Message):
    """`SignedFile` is one regular file. Its `name` is relative to its cache's directory."""

    name: _Name
    size: Annotated[int, Field(ge=0, le=MAX_BYTES)]
    sha256: _Sha256
    executable: bool = False
    mtime_ns: Annotated[int, Field(ge=0, lt=1 << 63)] = 0


class SetEntry(Message):
    """`SetEntry` is a file or a directory of one cache, which is installed whole or not at all."""

    cache: _Label
    name: _Name
    files: Annotated[list[SignedFile], Field(min_length=1, max_length=MAX_FILES)]

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if not all(f"{file.name}/".startswith(f"{self.name}/") for file in self.files):
            raise ValueError("a file lies outside its entry")
        return self


def _read_segment(value: Any) -> object:
    """Return the columns of a set's storages. They are signed and kept on disk as a list of one object."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        return {name: [item] for name, item in value[0].items()}
    return value


def _write_segment(storages: Storages) -> list[dict[str, Any]]:
    return [storage._asdict() for storage in storages]


class FileManifest(Manifest):
    """A file manifest lists a signed set of files.

    Its one segment holds all files, end to end, and one byte more so that it is never empty.
    """

    version: Literal[1] = 1
    layout: Literal["files"] = FILES
    algorithm: Literal["xxh3"] = "xxh3"
    storages: Annotated[Storages, BeforeValidator(_read_segment), PlainSerializer(_write_segment)]
    files_version: Literal[1] = 1
    folders: Annotated[dict[_Label, _Label], Field(max_length=256)]
    """Where each cache lay when it was packed, for entries that hold absolute paths."""
    labels: Annotated[dict[_Label, _Label], Field(max_length=64)]
    """What else the signer vouches for, such as a commit."""
    entries: Annotated[list[SetEntry], Field(max_length=MAX_FILES)]
    signature: _Sha256

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = [file.size for entry in self.entries for file in entry.files]
        if len(sizes) > MAX_FILES or sum(sizes) > MAX_BYTES:
            raise ValueError(f"more than {MAX_FILES} files or {MAX_BYTES >> 30} GiB")
        if self.storages.nbytes != [sum(sizes) + 1] or self.digests_follow:
            raise ValueError("the files do not fill the segment")
        if not {entry.cache for entry in self.entries} <= self.folders.keys():
            raise ValueError("an entry's cache has no folder")
        return self

    @property
    def written_at(self) -> int:
        """Return the latest `mtime_ns` of its files."""
        return max((file.mtime_ns for entry in self.entries for file in entry.files), default=0)

    def signed(self, key: CacheKey) -> Self:
        """Return a copy with the signature of all its other fields."""
        signature = key.sign(self.model_dump_json(exclude={"signature"}).encode())
        return self.model_copy(update={"signature": signature})

    def signed_anew(self, key: CacheKey) -> Self:
        """Return the same set, as those who have only this key seek it. Check the present signature first."""
        return self.replaced(identity=under_key(self.identity, key.id)).signed(key)

    def check_signature(self, key: CacheKey) -> None:
        """Raise ForkError unless a holder of the key wrote all of this."""
        if not hmac.compare_digest(self.signature, self.signed(key).signature):
            raise ForkError(Reason.BAD_SIGNATURE, "the list of files is not signed with this cache key")

    def contents(self, segment: memoryview) -> Iterator[tuple[SetEntry, list[memoryview]]]:
        """Return each entry, with the bytes of each of its files."""
        end = 0
        for entry in self.entries:
            yield entry, [segment[end : (end := end + file.size)] for file in entry.files]

    def name_of(self, storage: int) -> str:
        return "the files"


def files_identity(
    kind: str, key: CacheKey, content: str | None, traits: Mapping[str, str], family: str | None = None
) -> Identity:
    """Return the identity of a set of files of this `kind`. With no `content`, it matches any set of its `family`."""
    own = {"layout": FILES, "files": kind, "cache_key": key.id}
    return Identity(content=content, weights_version=family, traits={**traits, **own})


def under_key(identity: Identity, key_id: str = "") -> Identity:
    """Return a set's identity under another cache key, or under none."""
    traits = identity.traits | {"cache_key": key_id}
    return Identity(content=identity.content, weights_version=identity.weights_version, traits=traits)
