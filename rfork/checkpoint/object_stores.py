"""The objects of a model in S3, Google Cloud Storage or Azure.

An ETag tells the versions of one URL apart, at best: it need not be a hash, and other objects may have the same.
So a version is named by its endpoint, bucket and key, and by its size, modification time and ETag.
"""

import hashlib
import re
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from rfork.checkpoint.files import File, Files
from rfork.checkpoint.locations import Location
from rfork.checkpoint.ranges import Outage, RemoteFile, first_line
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.samples import sample_object
from rfork.checkpoint.stamps import CLOCK_SKEW, READERS, SECOND, unreadable_named
from rfork.errors import ForkError, printable
from rfork.protocol.identity import digest_of
from rfork.util import threads

if TYPE_CHECKING:
    from obstore import GetOptions

    from rfork.checkpoint.buckets import Bucket
    from rfork.checkpoint.listings import ListedObject

OBJECT_STORE_SCHEMES = ("s3://", "gs://", "az://")
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}
_BUCKET_NAME = re.compile(r"[\w$][\w.-]*", re.ASCII)
_MAX_OBJECTS = 100_000
_MAX_SMALL_FILE_BYTES = 256 << 20
# Finding credentials may take a few requests of its own.
_LISTING_TIMEOUTS = 2
_TICK_SECONDS = 1
# An MD5, or that of a multipart upload. MinIO gives zeros for a file that was put on its disk directly.
_LIKE_A_HASH = re.compile(r"(?!0{8})[0-9a-f]{32}(-\d+)?", re.IGNORECASE)
_CONFIGS = ("config.json", "params.json")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def is_object_uri(name: str) -> bool:
    """Return whether it names a place in an object store."""
    return name.lower().startswith(OBJECT_STORE_SCHEMES)


class ObjectFolder(Location):
    """`ObjectFolder` is all objects under a URI, as they were when it was made. Failures are CheckpointErrors."""

    def __init__(self, uri: str, timeout: float) -> None:
        self.uri = uri.rstrip("/")
        self._timeout = timeout
        scheme, _, rest = uri.partition("://")
        bucket, _, prefix = rest.partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):  # Not echoed, as it may hold a password.
            raise CheckpointError(f"the URI names no bucket: write {scheme}://BUCKET/FOLDER")
        try:
            self._objects = threads.within(
                timeout * _LISTING_TIMEOUTS,
                lambda _: self._list(scheme.lower(), bucket, f"{prefix.strip('/')}/".lstrip("/")),
            )
        except ImportError as error:
            extra = _EXTRAS[scheme.lower()]
            raise CheckpointError(f"cannot list {uri} ({error}): pip install 'rfork[{extra}]'") from error
        except Exception as error:  # noqa: BLE001 - each cloud's library has a tree of its own
            why = error.detail if isinstance(error, ForkError) else _without_secrets(error)
            raise CheckpointError(
                f"cannot list {uri} ({why}): check the name, the endpoint and the credentials"
            ) from None

    def names(self) -> list[str]:
        """Return the objects' names, less those that are no plain relative paths, such as `a//b` or `../c`."""
        return list(filter(_is_plain, self.all_keys()))

    def all_keys(self) -> list[str]:
        """Return the keys of all objects, relative to the URI. Each can be described."""
        return sorted(self._objects)

    def weight_files(self) -> list[str]:
        """Return what vLLM reads of a bucket, in its order: every safetensors file, whatever an index says."""
        return [key for key in self.all_keys() if key.endswith(".safetensors") and "/" not in key]

    def describe(self, names: Collection[str]) -> Files:
        objects = [self._objects[name] for name in names]
        doubted = {file for file in objects if not self._has_hash(file)}
        # An overwrite in the second of the last one may leave a name as it is, so that second must end first.
        # Where the ETag cannot be relied on at all, allow for a store whose clock is behind.
        if any(
            time.time() - file.listed.modified < (CLOCK_SKEW / SECOND if file in doubted else _TICK_SECONDS)
            for file in objects
        ):
            time.sleep(_TICK_SECONDS)
        readable = [file for file in doubted if _is_plain(file.listed.key)]
        samples = dict(
            zip(readable, threads.map_parallel("sample", sample_object, readable, READERS), strict=True)
        )
        return {
            name: File(file.size, f"objects:{digest_of([file.version, samples.get(file)])}", remote=file)
            for name, file in zip(names, objects, strict=True)
        }

    def _has_hash(self, file: "_Object") -> bool:
        return bool(_LIKE_A_HASH.fullmatch(file.listed.etag)) and self._store_hashes

    @cached_property
    def _store_hashes(self) -> bool:
        """Whether the ETag of the model's configuration is its MD5. A made-up one can look like a hash."""
        for name in filter(self._objects.__contains__, _CONFIGS):
            with suppress(CheckpointError):
                md5 = hashlib.md5(self.locate(name).read_bytes(), usedforsecurity=False)
                return md5.hexdigest() == self._objects[name].listed.etag.lower()
        return False

    def locate(self, name: str) -> Path:
        # Each has a directory of its own, since a bucket can hold both `a` and `a/b`.
        file, path = self._objects[name], Path(self._scratch.name, digest_of(name), PurePath(name).name)
        if file.size > _MAX_SMALL_FILE_BYTES:
            raise CheckpointError(f"{file.name} has {file.size} bytes, too many for a file of its kind")
        with unreadable_named(path):
            if not path.is_file():
                content = file.read(0, file.size)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        return path

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="rfork-objects-")

    def _list(self, scheme: str, name: str, prefix: str) -> dict[str, "_Object"]:
        from rfork.checkpoint.buckets import connect

        bucket, objects = connect(scheme, name, prefix, self._timeout), {}
        for count, listed in enumerate(bucket.list(prefix)):
            if count >= _MAX_OBJECTS:
                raise ValueError(f"it holds over {_MAX_OBJECTS} objects, so it is not one model's directory")
            if listed.key.startswith(prefix) and not listed.key.endswith("/"):  # Not a directory marker.
                relative = listed.key.removeprefix(prefix)
                objects[relative] = _Object(
                    f"{self.uri}/{printable(relative)}", bucket, listed, self._timeout
                )
        return objects


class _Object(RemoteFile):
    def __init__(self, name: str, bucket: "Bucket", listed: "ListedObject", timeout: float) -> None:
        super().__init__(name, listed.size, timeout)
        self.listed = listed
        self.version = [bucket.url, *listed]
        self._bucket = bucket
        self._known_times = {int(listed.modified)}

    def _request(self, start: int, end: int) -> memoryview:
        from obstore import exceptions

        key, etag = self.listed.key, self.listed.etag
        if not _is_plain(key):
            raise self._failed("its key has an empty, `.` or `..` part or a control character: rename it")
        options: GetOptions = {"range": (start, end)}
        if etag and not etag.startswith("W/"):  # A weak one matches nothing.
            options["if_match"] = f'"{etag}"'
        try:
            answer = self._bucket.store.get(key, options=options)
            self._check_size(answer.meta["size"])
            # Some stores ignore the condition.
            if etag and (answer.meta["e_tag"] or etag).strip('"') != etag:
                raise self._changed("it was overwritten")
            self._check_time(int(answer.meta["last_modified"].timestamp()))
            return memoryview(answer.bytes())
        except exceptions.PreconditionError:
            raise self._changed("it was overwritten") from None
        except FileNotFoundError:
            raise self._changed("it was removed") from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
            raise self._failed("access is denied, though the folder can be listed") from None
        except (exceptions.BaseError, OSError) as error:
            if "status code: 416" in str(error):
                raise self._changed("it was truncated") from None
            raise Outage(_without_secrets(error)) from None

    def _check_time(self, modified: int) -> None:
        """Some stores round a time otherwise in a listing, so only a new listing shows that it has changed."""
        if modified not in self._known_times:
            try:
                is_as_listed = self.listed in self._bucket.list(self.listed.key)
            except Exception as error:  # noqa: BLE001 - each cloud's library has a tree of its own
                raise Outage(_without_secrets(error)) from None
            if not is_as_listed:
                raise self._changed("it was overwritten")
            self._known_times.add(modified)


def _is_plain(key: str) -> bool:
    """Whether it is a relative path that stays in its directory. obstore reads no other keys."""
    return not _CONTROL.search(key) and {"", ".", ".."}.isdisjoint(key.split("/"))


def _without_secrets(error: Exception) -> str:
    """A URL's query may hold a signature that grants access."""
    return re.sub(r"(/[^\s?]*)\?[^\s)\"']*", r"\1", first_line(error))
