"""The tensors in a checkpoint's files, in the order of vLLM's default loader."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rfork import threads
from rfork.checkpoint.files import READERS
from rfork.checkpoint.ranges import DiskFile, StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError, Entry, parse_header
from rfork.checkpoint.selection import natural_order
from rfork.checkpoint.stamps import Stamp
from rfork.errors import SettingsError
from rfork.protocol.messages import MAX_STORAGES

_FORMATS = ("auto", "hf", "safetensors", "mistral", "fastsafetensors", "instanttensor")
# Safetensors' name to torch's, and the bits of an element. Spelt out, so that checking needs no torch.
_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
}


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
        with path.open("rb", buffering=0) as file:
            files[path.name] = DiskFile(path, Stamp.of(file))
    return list_tensors(files)


def _entries(file: StoredFile) -> list[Entry]:
    path = file.name
    entries = parse_header(file.read, file.size, path)
    end = 0
    for entry in entries:
        if entry.nbytes and entry.start < end:
            raise CheckpointError(f"{path} is damaged, as {entry.name} overlaps a tensor: download it again")
        end = max(end, entry.start + entry.nbytes)
    return entries


def _checked(entry: Entry, file: StoredFile) -> StoredTensor:
    path = file.name
    if entry.dtype not in _DTYPES:
        raise CheckpointError(
            f"{path}: {entry.name} has the unknown dtype {entry.dtype}: upgrade rfork, or download it again"
        )
    dtype, bits = _DTYPES[entry.dtype]
    shape = entry.shape
    if entry.numel * bits != entry.nbytes * 8 or (bits == 4 and shape[-1] % 2):
        raise CheckpointError(
            f"{path}: the {entry.nbytes} bytes of {entry.name} do not fit its shape, "
            f"{entry.dtype}{list(shape)}: download it again"
        )
    describable = len(shape) <= 64 and math.prod(size or 1 for size in shape) < 1 << 44
    if not (describable and len(entry.name) <= 4096 and entry.name.isprintable()):
        raise CheckpointError(f"{path} has a damaged name or shape at {entry.name[:80]}: download it again")
    if bits == 4:
        shape = (*shape[:-1], shape[-1] // 2)  # Torch counts pairs.
    return StoredTensor(entry.name, dtype, shape, file, entry.start, entry.nbytes)
