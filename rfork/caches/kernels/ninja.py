"""Asking ninja about a build folder, and writing its two logs. It has no command that moves a build."""

import json
import os
import re
import struct
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

BUILD_FILE = "build.ninja"
BUILD_LOG = ".ninja_log"
_DEPS_LOG = ".ninja_deps"
_DEPS_HEADER = b"# ninjadeps\n" + struct.pack("=i", 4)
_IS_DEPS = 1 << 31
_MASK = (1 << 64) - 1
_TIMEOUT_SECONDS = 30


def is_up_to_date(folder: Path) -> bool:
    """Whether the build is complete. Raises OSError if ninja cannot tell."""
    return _ask(folder, "-n").endswith(b"no work to do.\n")


def commands(folder: Path) -> dict[str, str]:
    """The command of each output. Raises OSError."""
    edges = json.loads(_ask(folder, "-t", "compdb").decode(errors="replace"), strict=False)
    return {edge["output"]: edge["command"] for edge in edges}


def dependencies(folder: Path) -> list[str]:
    """Each path that the compilers have read or written. Raises OSError."""
    return [_path_in(record) for is_deps, record in _deps_records(folder) if not is_deps]


def log_version(log: bytes) -> int:
    """That of a build log. Raises OSError for one that cannot be written here."""
    header = re.match(rb"# ninja log v(\d+)\n", log)
    if not header or int(header[1]) not in _HASHES:
        raise OSError("unknown version of ninja's build log")
    return int(header[1])


def write_build_log(folder: Path, version: int, commands: Mapping[str, str], mtime_ns: int) -> None:
    """Record that these commands made their outputs at that time."""
    lines = (
        f"0\t0\t{mtime_ns}\t{output}\t{_HASHES[version](os.fsencode(command)):x}\n"
        for output, command in commands.items()
    )
    (folder / BUILD_LOG).write_bytes(os.fsencode(f"# ninja log v{version}\n{''.join(lines)}"))


def move_deps_log(folder: Path, move: Callable[[str], str], mtime_ns: int) -> None:
    """Give each path its new name, and each output that time."""
    log = bytearray(_DEPS_HEADER)
    for is_deps, record in _deps_records(folder):
        if is_deps:  # The output's number, its mtime, and the inputs' numbers.
            log += struct.pack("=I4sq", len(record) | _IS_DEPS, record[:4], mtime_ns) + record[12:]
        else:  # A path, padded to four bytes, and a checksum of its number.
            path = os.fsencode(move(_path_in(record)))
            path += bytes(-len(path) % 4)
            log += struct.pack("=I", len(path) + 4) + path + record[-4:]
    (folder / _DEPS_LOG).write_bytes(log)


def _ask(folder: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(
            ["ninja", *arguments], cwd=folder, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from error
    return done.stdout


def _deps_records(folder: Path) -> Iterator[tuple[bool, bytes]]:
    log, start = (folder / _DEPS_LOG).read_bytes(), len(_DEPS_HEADER)
    if not log.startswith(_DEPS_HEADER):
        raise OSError("unknown version of ninja's dependency log")
    while start + 4 <= len(log):
        (word,) = struct.unpack_from("=I", log, start)
        yield word >= _IS_DEPS, log[start + 4 : (start := start + 4 + word % _IS_DEPS)]


def _path_in(record: bytes) -> str:
    return os.fsdecode(record[:-4].rstrip(b"\0"))


def _murmur64a(data: bytes) -> int:
    factor, whole = 0xC6A4A7935BD1E995, len(data) & ~7
    state = 0xDECAFBADDECAFBAD ^ (len(data) * factor & _MASK)
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * factor & _MASK
        state = (state ^ ((word ^ word >> 47) * factor & _MASK)) * factor & _MASK
    if tail := data[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * factor & _MASK
    state = (state ^ state >> 47) * factor & _MASK
    return state ^ state >> 47


def _rapidhash(data: bytes) -> int:
    """Its first version, for more than 16 bytes. A shorter command could at worst be run again."""
    secret = (0x2D358DCCAA6C78A5, 0x8BB84B93962EACC9, 0x4B33A62ED433D4A3)

    def word(at: int) -> int:
        return int.from_bytes(data[at : at + 8], "little")

    def mix(a: int, b: int) -> int:
        return (a * b & _MASK) ^ (a * b >> 64)

    size, seed = len(data), 0xBDD89AA982704029
    lanes = [seed ^ mix(seed ^ secret[0], secret[1]) ^ size] * 3
    rest = size - size % 48 if size > 48 else 0
    for at in range(0, rest, 16):
        lane = at // 16 % 3
        lanes[lane] = mix(word(at) ^ secret[lane], word(at + 8) ^ lanes[lane])
    state = lanes[0] ^ lanes[1] ^ lanes[2]
    if size - rest > 16:
        state = mix(word(rest) ^ secret[2], word(rest + 8) ^ state ^ secret[1])
    if size - rest > 32:
        state = mix(word(rest + 16) ^ secret[2], word(rest + 24) ^ state)
    product = (word(size - 16) ^ secret[1]) * (word(size - 8) ^ state)
    return mix(product & _MASK ^ secret[0] ^ size, product >> 64 ^ secret[1])


# How a command is hashed, by the log's version. ninja 1.13 writes version 7.
_HASHES = {5: _murmur64a, 6: _murmur64a, 7: _rapidhash}
