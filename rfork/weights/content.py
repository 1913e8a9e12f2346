"""What a checkpoint holds, as a short text that copies share and fine-tunes do not."""

import hashlib
import json
import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from rfork.identity import Identity, digest_of
from rfork.settings import Settings
from rfork.weights.safetensors_file import CheckpointError, is_lfs_pointer, read_entries

_WINDOW_BYTES = 4096
_WINDOWS = 4
_WHOLE_UP_TO_BYTES = 1 << 16
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".tensors")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")


def hub_content(commit: str) -> str:
    return f"hub:{commit}"


def folder_content(folder: Path) -> str | None:
    """None if the folder has no weight files. Raises CheckpointError if they cannot be read."""
    try:
        files = weight_files(folder)
        if files and _is_untouched_snapshot(folder, files):
            return hub_content(folder.resolve().name)
        with ThreadPoolExecutor(16, "rfork-content") as pool:
            digests = list(pool.map(_file_digest, files))
        indexes = {path.name: weight_map(path) for path in folder.glob("*.index.json")}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    named = {
        str(path.relative_to(folder)): d for path, d in zip(files, digests, strict=True) if d is not None
    }
    return f"files:{digest_of([named, indexes])}" if named else None


def checkpoint_identity(content: str | None, config_json: bytes | None, settings: Settings) -> Identity:
    """The identity under which rfork-seed offers a checkpoint as it is on disk."""
    traits = {"layout": "checkpoint"}
    if settings.weights_version is not None:
        # A version alone would let two models that both call themselves "v1" be taken for each other.
        try:
            traits["config"] = digest_of(json.loads(config_json or b"null"))
        except ValueError as error:
            raise CheckpointError(f"config.json is not JSON: {error}") from None
    return Identity.of(content, traits, settings)


def weight_files(folder: Path) -> list[Path]:
    """Every file that a storage loader might read weights from."""
    found = [path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()]
    files = {path for path in found if path.suffix == ".safetensors"}
    for index in folder.glob("*.safetensors.index.json"):
        files |= {folder / name for name in weight_map(index).values() if (folder / name).is_file()}
    return sorted(
        files or (p for p in found if p.suffix in _OTHER_WEIGHTS and not p.name.startswith(_TRAINING_STATE))
    )


def weight_map(index: Path) -> dict[str, str]:
    """Each tensor's file, from a sharded checkpoint's index."""
    try:
        return {str(name): str(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged ({error!r}): download it again") from None


def _is_untouched_snapshot(folder: Path, files: list[Path]) -> bool:
    """Offline, vLLM swaps a hub id for its folder in the cache. That must not change the identity."""
    real = folder.resolve()
    return (
        real.parent.name == "snapshots"
        and re.fullmatch("[0-9a-f]{40}", real.name) is not None
        and all(path.is_symlink() and path.readlink().parent.name == "blobs" for path in files)
    )


def _file_digest(path: Path) -> str | None:
    with path.open("rb", buffering=0) as file:
        if is_lfs_pointer(file):
            return None
        digest = xxh3_128()
        if path.suffix == ".safetensors":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for entry in read_entries(file, path):
                digest.update(repr((entry.name, entry.dtype, entry.shape)).encode())
                digest.update(_samples(file, entry.start, entry.nbytes))
        elif zipfile.is_zipfile(file):
            # torch.save writes a member for each storage, with a checksum of all its bytes.
            for member in _zip_members(file, path):
                digest.update(repr((member.filename, member.file_size, member.CRC)).encode())
                digest.update(_samples(file, member.header_offset, member.compress_size))
        else:
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()
        return digest.hexdigest()


def _zip_members(file: BinaryIO, path: Path) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"{path} is damaged ({error}): download it again") from None


def _samples(file: BinaryIO, start: int, nbytes: int) -> bytes:
    if nbytes <= _WHOLE_UP_TO_BYTES:
        return os.pread(file.fileno(), nbytes, start)
    offsets = ((nbytes - _WINDOW_BYTES) * index // (_WINDOWS - 1) for index in range(_WINDOWS))
    return b"".join(os.pread(file.fileno(), _WINDOW_BYTES, start + offset) for offset in offsets)
