"""The tensors in a checkpoint's files, in the order of vLLM's default loader."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rfork.checkpoint.ranges import DiskFile, StoredFile
from rfork.checkpoint.safetensors_file import DTYPES, CheckpointError, Entry, parse_header
from rfork.checkpoint.selection import natural_order
from rfork.checkpoint.stamps import READERS, Stamp, open_regular
from rfork.errors import SettingsError
from rfork.protocol.messages import MAX_STORAGES
from rfork.util import threads

_FORMATS = ("auto", "hf", "safetensors", "mistral", "fastsafetensors", "instanttensor")
# What a manifest can describe.
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 44
_MAX_NAME_LENGTH = 4096


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One tensor, and where in which file it lies."""

    name: str
    dtype: str
    """As torch spells it."""
    shape: tuple[int, ...]
    file: StoredFile
    start: int
    nbytes: int


def check_storage_format(storage_format: str) -> None:
    """Raises SettingsError unless the format reads safetensors as the default loader does."""
    if storage_format not in _FORMATS:
        raise SettingsError(
            f"rfork-seed cannot read `storage_format` {storage_format}: use one of {', '.join(_FORMATS)}"
        )


def list_tensors(files: Mapping[str, StoredFile]) -> list[StoredTensor]:
    """File by file, and by name within a file. Only the headers are read."""
    ordered = [files[name] for name in sorted(files, key=natural_order)]
    tensors: dict[str, StoredTensor] = {}
    for file, entries in zip(
        ordered, threads.map_parallel("header", _entries, ordered, READERS), strict=True
    ):
        for entry in sorted(entries, key=lambda entry: entry.name):
            tensors.pop(entry.name, None)  # vLLM would load both, the later over the earlier.
            tensors[entry.name] = _checked(entry, file)
    if not 0 < sum(tensor.nbytes > 0 for tensor in tensors.values()) <= MAX_STORAGES:
        where = posixpath.dirname(ordered[0].name)
        raise CheckpointError(
            f"{where} has {len(tensors)} tensors, and a seed holds 1 to {MAX_STORAGES} that are not empty"
        )
    return list(tensors.values())


def list_local_tensors(paths: list[Path]) -> list[StoredTensor]:
    """Of files that are at hand, as they are now."""
    files = {}
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which is missing: mount that too, or download it again"
            )
        with open_regular(path) as file:
            files[path.name] = DiskFile(path, Stamp.of(file))
    return list_tensors(files)


def _entries(file: StoredFile) -> list[Entry]:
    return parse_header(file.read, file.size, file.name)


def _checked(entry: Entry, file: StoredFile) -> StoredTensor:
    (dtype, bits), shape = DTYPES[entry.dtype], entry.shape
    if not dtype or (bits == 4 and shape[-1] % 2):
        raise CheckpointError(f"{file.name}: torch cannot hold {entry}: convert the checkpoint")
    if (
        len(shape) > _MAX_DIMENSIONS
        or math.prod(size or 1 for size in shape) >= _MAX_ELEMENTS
        or len(entry.name) > _MAX_NAME_LENGTH
    ):
        raise CheckpointError(
            f"{file.name}: {entry} is past the limits of {_MAX_DIMENSIONS} dimensions, 2^44 elements and "
            f"a name of {_MAX_NAME_LENGTH} characters: download it again, or save it without that tensor"
        )
    if bits == 4:
        shape = (*shape[:-1], shape[-1] // 2)  # Torch counts pairs.
    return StoredTensor(entry.name, dtype, shape, file, entry.start, entry.nbytes)
