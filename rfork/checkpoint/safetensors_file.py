"""The header of a safetensors file. A file is accepted if, and only if, the safetensors library opens it."""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rfork.checkpoint.json_limits import MAX_JSON_BYTES, check_json_limits
from rfork.errors import RforkError, printable

DTYPES = {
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
    "F6_E2M3": ("", 6),
    "F6_E3M2": ("", 6),
    "F4": ("float4_e2m1fn_x2", 4),
}
"""Each dtype's name in torch, if it has one, and the bits of an element. Checking a file needs no torch."""

_LFS_POINTER = b"version https://git-lfs"
_METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")
_SIZE_LIMIT = 1 << 64
_SHOWN_DIMENSIONS = 8
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ODD_INTEGER = re.compile(r"-0(?!\d)|(?<!\d)\d{309}")


class CheckpointError(RforkError):
    """This error means that weight files are missing or damaged."""


@dataclass(frozen=True, slots=True)
class HeaderEntry:
    """`HeaderEntry` is one tensor, as the header lists it."""

    name: str
    dtype: str
    """As safetensors spells it, such as BF16."""
    shape: tuple[int, ...]
    start: int
    """In bytes from the start of the file."""
    nbytes: int

    def __str__(self) -> str:
        more = ["..."] if len(self.shape) > _SHOWN_DIMENSIONS else []
        shape = ", ".join([*map(str, self.shape[:_SHOWN_DIMENSIONS]), *more])
        return f"{printable(self.name)} ({self.dtype}[{shape}])"


def is_lfs_pointer(file: BinaryIO) -> bool:
    """Return whether Git LFS has left a pointer in place of the file."""
    return os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER


def read_entries(file: BinaryIO, path: Path) -> list[HeaderEntry]:
    """Return the file's tensors, in the order of their bytes. It raises CheckpointError."""
    size = os.fstat(file.fileno()).st_size
    return parse_header(lambda offset, nbytes: os.pread(file.fileno(), nbytes, offset), size, path)


def header_length(start: bytes, size: int, path: Path | str) -> int:
    """Return the length of the JSON header of a file of `size` bytes that begins with `start`.

    It raises CheckpointError.
    """
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not weights: run `git lfs pull` in its directory"
        )
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        raise CheckpointError(
            f"{path} is not a safetensors file, or its header is over {MAX_JSON_BYTES:,} bytes: download it again"
        )
    if size < 8 + length:
        raise CheckpointError(f"{path} is truncated within its header: download it again")
    return length


def parse_header(read: Callable[[int, int], bytes], size: int, path: Path | str) -> list[HeaderEntry]:
    """Do as `read_entries` does, for a file of `size` bytes that is read through `read(offset, nbytes)`."""
    length = header_length(read(0, len(_LFS_POINTER)), size, path)
    text, end = read(8, length), 8 + length
    try:
        entries = sorted(_entries(text, end), key=lambda entry: (entry.start, entry.nbytes, entry.name))
        for entry in entries:
            if entry.start != end:
                problem = "overlaps a tensor" if entry.start < end else "follows a gap"
                raise ValueError(f"{printable(entry.name)} {problem}")
            if _bits(entry) != 8 * entry.nbytes:
                raise ValueError(f"the {entry.nbytes} bytes of {entry} do not fit its shape")
            end += entry.nbytes
    except ValueError as error:
        raise CheckpointError(f"{path} has a damaged header ({error}): download it again") from None
    if size < end:
        raise CheckpointError(f"{path} is truncated, at {size} of {end} bytes: download it again")
    if size > end:
        raise CheckpointError(f"{path} has {size - end} more bytes than its header lists: download it again")
    return entries


def _entries(text: bytes, data_start: int) -> list[HeaderEntry]:
    header = _strict_json(text)
    if not isinstance(header, tuple):
        raise ValueError("it is not a JSON object")
    match [value for name, value in header if name == _METADATA]:
        case [] | [None]:
            pass
        case [tuple(pairs)] if all(isinstance(value, str) for _, value in pairs):
            pass
        case _:
            raise ValueError(f"{_METADATA} must be one object whose values are strings")
    # Of two tensors with one name the later counts, but both must be well formed.
    entries = {name: _entry(name, value, data_start) for name, value in header if name != _METADATA}
    return list(entries.values())


def _entry(name: str, fields: Any, data_start: int) -> HeaderEntry:
    """The library's parser also takes the fields as an array, and a dtype as `{"F32": null}`."""
    if isinstance(fields, tuple):
        known = [pair for pair in fields if pair[0] in _FIELDS]
        fields = [*map(dict(known).get, _FIELDS)] if len(known) == len(_FIELDS) else None
    match fields:
        case [str(dtype) | tuple([(dtype, None)]), list(shape), list([begin, end])] if all(
            type(number) is int and 0 <= number < _SIZE_LIMIT for number in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise ValueError(
                    f"{printable(name)} has the unknown dtype {printable(dtype)}, or needs a newer rfork"
                )
            return HeaderEntry(name, dtype, tuple(shape), data_start + begin, end - begin)
    raise ValueError(f"{printable(name)} does not have one valid dtype, shape and pair of offsets")


def _bits(entry: HeaderEntry) -> int | None:
    """None if the product overflows on the way. Multiplying on would take minutes for a long shape."""
    bits = 1
    for factor in (*entry.shape, DTYPES[entry.dtype][1]):
        if (bits := bits * factor) >= _SIZE_LIMIT:
            return None
    return bits


def _strict_json(encoded: bytes) -> Any:
    """Parses as the library's serde_json does. An object becomes a tuple of pairs, so repeated keys show."""
    check_json_limits(encoded)
    text = encoded.decode()
    value = json.loads(
        text,
        object_pairs_hook=tuple,
        parse_constant=_finite,
        parse_float=_finite,
        parse_int=_integer if _ODD_INTEGER.search(text) else int,  # The hook is slow.
    )
    if _SURROGATE_ESCAPE.search(text):
        json.dumps(value, ensure_ascii=False).encode()  # Raises for half of a surrogate pair.
    return value


def _integer(literal: str) -> int | float:
    return _finite(literal) if _ODD_INTEGER.search(literal) else int(literal)


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError("a number is out of range")
    return number
