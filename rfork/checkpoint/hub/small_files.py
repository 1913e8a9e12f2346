"""Completing a commit's small files in the cache, and making its record."""

import hashlib
import json
import re
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from rfork.checkpoint.files import File
from rfork.checkpoint.hub.downloads import SHA256
from rfork.checkpoint.hub.record import CommitRecord, ListedFile, header_path
from rfork.checkpoint.hub.requests import Token, is_known_down, patiently, why_failed
from rfork.checkpoint.hub.snapshots import cached_tree, has_cached_weights
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.ranges import StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.side_files import dense_files
from rfork.util import threads
from rfork.util.files import write_atomically
from rfork.util.log import format_bytes

MAX_FILE_BYTES = 128 << 20
MAX_BYTES = 512 << 20

_NOT_SMALL = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|tflite|mlmodel|nemo|pdparams"
    r"|png|jpe?g|gif|webp|mp3|mp4|wav|flac|parquet|arrow|ipynb|zip|tar(\..*)?)$|\.mlpackage/"
)
_OBJECT_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_USUAL_WEIGHTS = {"model.safetensors", "model.safetensors.index.json"}
_MAX_HEADER_BYTES = 100_000_000
_FIRST_RANGE_BYTES = 1 << 18
_AT_ONCE = 8


def small_names(listing: dict[str, File]) -> list[str]:
    """Return the names of all files but weights, media and very large files."""
    return [name for name, file in listing.items() if (file.size or 0) <= MAX_FILE_BYTES and is_small(name)]


def is_small(name: str) -> bool:
    """Return whether a file of this name is neither weights nor media."""
    return not _NOT_SMALL.search(name)


def read_header(file: StoredFile) -> bytes:
    """Return the JSON header of a safetensors file. Most take one read."""
    start = file.read(0, _FIRST_RANGE_BYTES)
    if (length := int.from_bytes(start[:8], "little")) > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{file.name} is not in the safetensors format")
    return (start if 8 + length <= len(start) else file.read(0, 8 + length))[8 : 8 + length]


def complete_record(hub: HubCommit, token: Token, timeout: float) -> CommitRecord:
    """Return the commit's record from the cache, or else make a new one.

    What the cache lacks is downloaded. It raises CheckpointError.
    """
    is_offline = constants.HF_HUB_OFFLINE or is_known_down()
    try:
        record = CommitRecord.read(hub)
        if record and record.is_at_hand(hub) and (record.is_complete or is_offline):
            return record
        if is_offline and not has_cached_weights(hub):
            raise CheckpointError("the hub cannot be asked what the commit holds")
        record = _Recorder(hub, token, timeout).record(is_offline)
        record.write(hub)
    except CheckpointError:
        raise
    except Exception as error:  # noqa: BLE001 - its HTTP library differs from release to release
        raise CheckpointError(why_failed(error)) from None
    return record


class _Recorder:
    def __init__(self, hub: HubCommit, token: Token, timeout: float) -> None:
        self._hub = HubCommit(hub.repository, hub.commit, token=token)
        self._timeout = timeout
        self._blob_ids = {file.path: file.blob_id for file in cached_tree(hub)}
        self._has_links = any(path.is_symlink() for path in hub.snapshot.rglob("*"))

    def record(self, is_offline: bool) -> CommitRecord:
        if not is_offline:
            ask = partial(HubCommit.ask_hub, self._hub.repository, self._hub.commit, token=self._hub.token)
            self._hub = patiently(ask, self._timeout)
        hub = self._hub
        self._blob_ids |= hub.blob_ids
        if is_offline:
            hub.listing = {name: _as_cached(hub.snapshot / name) for name in hub.cached()}
        small = self._take(small_names(hub.listing))
        small |= self._take([stored for _, stored in dense_files(hub) if stored])
        stored = [name for name in hub.listing if fnmatch(name, "*.safetensors")]
        if not _USUAL_WEIGHTS.isdisjoint(hub.listing):  # vLLM then looks into no directory.
            stored = [name for name in stored if "/" not in name]
        threads.map_parallel("headers", self._keep_header, stored, _AT_ONCE)
        files = {name: ListedFile(size=file.size, sha256=file.sha256) for name, file in hub.listing.items()}
        return CommitRecord(is_complete=not is_offline, files=files, small_files=small)

    def _take(self, names: list[str]) -> dict[str, str]:
        if (nbytes := sum(self._hub.listing[name].size or 0 for name in names)) > MAX_BYTES:
            raise CheckpointError(
                f"they take {format_bytes(nbytes)}, and the limit is {format_bytes(MAX_BYTES)}"
            )
        return dict(zip(names, threads.map_parallel("download", self._checked, names, _AT_ONCE), strict=True))

    def _checked(self, name: str) -> str:
        """The SHA-256 of a file that is the Hub's. Users do edit their caches."""
        hub, path = self._hub, self._hub.locate(name)
        content = path.read_bytes()
        sha256 = hashlib.sha256(content).hexdigest()
        blob_id = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
        names = {hub.listing[name].sha256, self._blob_ids.get(name), _etag(path)} - {None}
        was_replaced = self._has_links and not path.is_symlink()
        if names.isdisjoint((sha256, blob_id)) if names else was_replaced:
            raise CheckpointError(f"{path} differs from the hub's file")
        return sha256

    def _keep_header(self, name: str) -> None:
        hub = self._hub
        if (hub.snapshot / name).exists():
            file = hub.describe([name])[name].open()
        else:
            file = hub.remote(name, hub.listing[name].open().size, self._timeout, download=None)
        json.loads(header := read_header(file))
        write_atomically(header_path(hub, name), header)


def _etag(path: Path) -> str | None:
    name = path.readlink().name if path.is_symlink() else ""
    return name if _OBJECT_ID.fullmatch(name) else None


def _as_cached(path: Path) -> File:
    etag = _etag(path) or ""
    return File(path.stat().st_size, sha256=etag if SHA256.fullmatch(etag) else None)
