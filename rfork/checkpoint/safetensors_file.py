"""The header of a safetensors file."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rfork.errors import RforkError

_MAX_HEADER_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"


class CheckpointError(RforkError):
    """Weight files are missing or damaged."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor, as the header lists it."""

    name: str
    dtype: str
    """As safetensors spells it, such as BF16."""
    shape: tuple[int, ...]
    start: int
    """In bytes from the start of the file."""
    nbytes: int

    @property
    def numel(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)


def is_lfs_pointer(file: BinaryIO) -> bool:
    """Whether Git LFS has left a pointer in place of the file."""
    return os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER


def read_entries(file: BinaryIO, path: Path) -> list[Entry]:
    """The file's tensors, in the order of their bytes."""
    size = os.fstat(file.fileno()).st_size
    return parse_header(lambda offset, nbytes: os.pread(file.fileno(), nbytes, offset), size, path)


def parse_header(read: Callable[[int, int], bytes], size: int, path: Path | str) -> list[Entry]:
    """The same, through `read(offset, nbytes)`, such as a StoredFile's."""
    first = read(0, len(_LFS_POINTER))
    if first == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull` in its folder")
    length = int.from_bytes(first[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is not a safetensors file: download it again")
    if size < 8 + length:
        raise CheckpointError(f"{path} is truncated within its header: download it again")
    try:
        header = json.loads(read(8, length))
        entries = [
            _entry(name, fields, 8 + length) for name, fields in header.items() if name != "__metadata__"
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r}): download it again") from None
    needed = max((entry.start + entry.nbytes for entry in entries), default=0)
    if size < needed:
        raise CheckpointError(f"{path} is truncated, at {size} of {needed} bytes: download it again")
    return sorted(entries, key=lambda entry: (entry.start, entry.name))


def _entry(name: str, fields: dict[str, list[int]], data_start: int) -> Entry:
    begin, end = fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*fields["shape"], begin, end - begin)):
        raise ValueError(f"bad shape or offsets of {name}")
    return Entry(name, str(fields["dtype"]), tuple(fields["shape"]), data_start + begin, end - begin)
