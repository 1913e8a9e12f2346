"""Completing a commit's small files in the cache, and making its record."""

import hashlib
import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import HfApi, constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils._headers import build_hf_headers

from rfork import threads
from rfork.checkpoint.downloads import SHA256
from rfork.checkpoint.files import File
from rfork.checkpoint.hub_cache.record import Listed, Record, header_path
from rfork.checkpoint.hub_cache.revisions import Token, write_whole
from rfork.checkpoint.hub_cache.snapshots import cached_tree
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.ranges import first_line
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import has_weights
from rfork.checkpoint.side_files import dense_files
from rfork.log import format_bytes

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
    """All but weights, media and very large files."""
    return [
        n for n, file in listing.items() if (file.size or 0) <= MAX_FILE_BYTES and not _NOT_SMALL.search(n)
    ]


def has_cached_weights(hub: HubCommit) -> bool:
    """Whether the snapshot holds any."""
    return hub.snapshot.is_dir() and has_weights(hub.snapshot)


def complete_record(hub: HubCommit, token: Token, timeout: float) -> Record:
    """The cache's, or a new one. What the cache lacks is downloaded. Raises CheckpointError."""
    is_offline = constants.HF_HUB_OFFLINE
    try:
        record = Record.read(hub)
        if record and record.is_at_hand(hub) and (record.is_complete or is_offline):
            return record
        if is_offline and not has_cached_weights(hub):
            raise CheckpointError("the hub cannot be asked what the commit holds")
        record = _Recorder(hub, token, timeout).record(is_offline)
        record.write(hub)
    except CheckpointError:
        raise
    except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
        raise CheckpointError(first_line(error)) from error
    return record


class _Recorder:
    def __init__(self, hub: HubCommit, token: Token, timeout: float) -> None:
        self._hub = HubCommit(hub.repository, hub.commit)
        self._token = token
        self._timeout = timeout
        self._blob_ids = {file.path: file.blob_id for file in cached_tree(hub)}
        self._has_links = any(path.is_symlink() for path in hub.snapshot.rglob("*"))

    def record(self, is_offline: bool) -> Record:
        hub = self._hub
        if is_offline:
            hub.listing = {name: _as_cached(hub.snapshot / name) for name in hub.cached()}
        else:
            self._ask_hub()
        small = self._take(small_names(hub.listing))
        small |= self._take([stored for _, stored in dense_files(hub) if stored])
        stored = [name for name in hub.listing if fnmatch(name, "*.safetensors")]
        if not _USUAL_WEIGHTS.isdisjoint(hub.listing):  # vLLM then looks into no folder.
            stored = [name for name in stored if "/" not in name]
        threads.map_parallel("headers", self._keep_header, stored, _AT_ONCE)
        files = {name: Listed(size=file.size, sha256=file.sha256) for name, file in hub.listing.items()}
        return Record(is_complete=not is_offline, files=files, small_files=small)

    def _ask_hub(self) -> None:
        info = HfApi(token=self._token).model_info(
            self._hub.repository, revision=self._hub.commit, files_metadata=True, timeout=self._timeout
        )
        self._hub.take_listing(info, self._timeout)
        self._blob_ids |= {file.rfilename: file.blob_id for file in info.siblings or () if file.blob_id}

    def _take(self, names: list[str]) -> dict[str, str]:
        if (nbytes := sum(self._hub.listing[name].size or 0 for name in names)) > MAX_BYTES:
            raise CheckpointError(
                f"they take {format_bytes(nbytes)}, and the limit is {format_bytes(MAX_BYTES)}"
            )
        return dict(zip(names, threads.map_parallel("download", self._checked, names, _AT_ONCE), strict=True))

    def _checked(self, name: str) -> str:
        """The SHA-256 of a file that is the hub's. Users do edit their caches."""
        hub, path = self._hub, self._hub.snapshot / name
        if not path.exists():
            hf_hub_download(hub.repository, name, revision=hub.commit, token=self._token)
        content = path.read_bytes()
        sha256 = hashlib.sha256(content).hexdigest()
        blob_id = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
        names = {hub.listing[name].sha256, self._blob_ids.get(name), _etag(path)} - {None}
        was_replaced = self._has_links and not path.is_symlink()
        if names.isdisjoint((sha256, blob_id)) if names else was_replaced:
            raise CheckpointError(f"{path} differs from the hub's file")
        return sha256

    def _keep_header(self, name: str) -> None:
        if (path := self._hub.snapshot / name).exists():
            with path.open("rb") as file:
                header = _read_header(file)
        else:
            length = _header_length(start := self._download(name, _FIRST_RANGE_BYTES))
            header = (start if 8 + length <= len(start) else self._download(name, 8 + length))[8 : 8 + length]
        json.loads(header)
        write_whole(header_path(self._hub, name), header)

    def _download(self, name: str, nbytes: int) -> bytes:
        """The start of a file, and little more even from a mirror that serves no ranges."""
        url = hf_hub_url(self._hub.repository, name, revision=self._hub.commit)
        headers, start = build_hf_headers(token=self._token) | {"Range": f"bytes=0-{nbytes - 1}"}, bytearray()
        with get_session().stream("GET", url, headers=headers, timeout=self._timeout) as answer:
            for piece in answer.raise_for_status().iter_bytes():
                start += piece
                if len(start) >= nbytes:
                    break
        return bytes(start)


def _etag(path: Path) -> str | None:
    name = path.readlink().name if path.is_symlink() else ""
    return name if _OBJECT_ID.fullmatch(name) else None


def _as_cached(path: Path) -> File:
    etag = _etag(path) or ""
    return File(path.stat().st_size, sha256=etag if SHA256.fullmatch(etag) else None)


def _header_length(start: bytes) -> int:
    if (length := int.from_bytes(start[:8], "little")) > _MAX_HEADER_BYTES:
        raise CheckpointError("one of its weight files is not in the safetensors format")
    return length


def _read_header(file: BinaryIO) -> bytes:
    return file.read(_header_length(file.read(8)))
