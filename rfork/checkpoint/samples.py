"""Digests of parts of a file. They can prove that two files differ, but never that they are equal."""

import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from rfork.checkpoint.ranges import StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError, read_entries

_WINDOW_BYTES = 4096
_LEAST_WINDOWS = 4
_MOST_WINDOWS = 256
_BYTES_A_WINDOW = 2 << 20
_WHOLE_UP_TO_BYTES = 1 << 16


def sample_file(file: BinaryIO, size: int) -> str:
    """Evenly spaced windows: at most 0.2% of a large file, however many tensors it has."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    count = min(max(size // _BYTES_A_WINDOW, _LEAST_WINDOWS), _MOST_WINDOWS)
    return xxh3_128(_windows(_reader(file), 0, size, count)).hexdigest()


def sample_object(file: StoredFile) -> str:
    """Return a digest of a few windows of an object. Each window takes a request."""
    return xxh3_128(_windows(file.read, 0, file.size)).hexdigest()


def sample_tensors(file: BinaryIO, path: Path) -> str:
    """Return a digest of windows in every tensor, which is what `content_check=sampled` compares."""
    digest = xxh3_128()
    if path.suffix == ".safetensors":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for entry in read_entries(file, path):
            digest.update(repr((entry.name, entry.dtype, entry.shape)).encode())
            digest.update(_windows(_reader(file), entry.start, entry.nbytes))
    elif zipfile.is_zipfile(file):
        # torch.save writes a member for each storage, with a checksum of all its bytes.
        for member in _zip_members(file, path):
            digest.update(repr((member.filename, member.file_size, member.CRC)).encode())
            digest.update(_windows(_reader(file), member.header_offset, member.compress_size))
    else:
        file.seek(0)
        while block := file.read(_BYTES_A_WINDOW):
            digest.update(block)
    return digest.hexdigest()


def _zip_members(file: BinaryIO, path: Path) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"{path} is damaged ({error}): download it again") from None


def _reader(file: BinaryIO) -> Callable[[int, int], bytes]:
    return lambda offset, nbytes: os.pread(file.fileno(), nbytes, offset)


def _windows(
    read: Callable[[int, int], bytes], start: int, nbytes: int, count: int = _LEAST_WINDOWS
) -> bytes:
    if nbytes <= _WHOLE_UP_TO_BYTES:
        return read(start, nbytes)
    offsets = ((nbytes - _WINDOW_BYTES) * index // (count - 1) for index in range(count))
    return b"".join(read(start + offset, _WINDOW_BYTES) for offset in offsets)
