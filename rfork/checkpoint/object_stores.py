"""The objects of a model in S3, Google Cloud Storage or Azure, named and pinned by their ETags."""

import re
import tempfile
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rfork.checkpoint.files import File, Files
from rfork.checkpoint.locations import Location
from rfork.checkpoint.ranges import first_line
from rfork.checkpoint.remote_file import Outage, RemoteFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import unreadable_named
from rfork.errors import ForkError
from rfork.threads import within

if TYPE_CHECKING:
    from obstore import ObjectMeta

    from rfork.checkpoint.buckets import Bucket

OBJECT_STORE_SCHEMES = ("s3://", "gs://", "az://")
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}
_BUCKET_NAME = re.compile(r"[\w$][\w.-]*", re.ASCII)
_MAX_OBJECTS = 100_000
_MAX_SMALL_FILE_BYTES = 256 << 20
# Finding credentials may take a few requests of its own.
_LISTING_TIMEOUTS = 2


def is_object_uri(name: str) -> bool:
    """Whether it names a place in an object store."""
    return name.lower().startswith(OBJECT_STORE_SCHEMES)


class ObjectFolder(Location):
    """All objects under a URI, as they were when it was made. Failures are CheckpointErrors."""

    def __init__(self, uri: str, timeout: float) -> None:
        self.uri = uri.rstrip("/")
        self._timeout = timeout
        scheme, _, rest = uri.partition("://")
        bucket, _, prefix = rest.partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):  # Not echoed, as it may hold a password.
            raise CheckpointError(f"the URI names no bucket: write {scheme}://BUCKET/FOLDER")
        try:
            self.listing = within(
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
        return sorted(self.listing)

    def weight_files(self) -> list[str]:
        """What vLLM reads of a bucket, in its order: every safetensors file, whatever an index says."""
        return [name for name in self.names() if name.endswith(".safetensors") and "/" not in name]

    def describe(self, names: Collection[str]) -> Files:
        return {name: self.listing[name] for name in names}

    def locate(self, name: str) -> Path:
        file, path = self.listing[name].open(), Path(self._scratch.name, name)
        if file.size > _MAX_SMALL_FILE_BYTES:
            raise CheckpointError(f"{file.name} has {file.size} bytes, too many for a file of its kind")
        with unreadable_named(path):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read(0, file.size))
        return path

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="rfork-objects-")

    def _list(self, scheme: str, name: str, prefix: str) -> Files:
        from rfork.checkpoint.buckets import connect

        bucket = connect(scheme, name, prefix, self._timeout)
        files: Files = {}
        for batch in bucket.list(prefix or None):
            for listed in batch:
                if listed["path"].startswith(prefix):  # Not the marker that a console makes for the folder.
                    relative = listed["path"].removeprefix(prefix)
                    file = _Object(f"{self.uri}/{relative}", bucket, listed, self._timeout)
                    files[relative] = File(file.size, f"etags:{file.etag}/{file.size}", remote=file)
            if len(files) > _MAX_OBJECTS:
                raise ValueError(f"it holds over {_MAX_OBJECTS} objects, so it is not one model's folder")
        return files


class _Object(RemoteFile):
    def __init__(self, name: str, bucket: "Bucket", listed: "ObjectMeta", timeout: float) -> None:
        super().__init__(name, listed["size"], timeout)
        self._bucket = bucket
        self._key = listed["path"]
        self.etag = _etag(listed)
        if not self.etag:
            raise ValueError(f"the store gives {self._key} no ETag")

    def _request(self, start: int, end: int) -> memoryview:
        from obstore import exceptions

        try:
            answer = self._bucket.get(
                self._key, options={"range": (start, end), "if_match": f'"{self.etag}"'}
            )
            self._check_size(answer.meta["size"])
            if _etag(answer.meta) not in (self.etag, ""):  # Some stores ignore the condition.
                raise self._changed("it was overwritten")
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


def _etag(meta: "ObjectMeta") -> str:
    """Azure's listings leave the quotes out."""
    return (meta["e_tag"] or "").strip('"')


def _without_secrets(error: Exception) -> str:
    """A URL's query may hold a signature that grants access."""
    return re.sub(r"(https?://[^\s?]*)\?[^\s)\"']*", r"\1", first_line(error))
