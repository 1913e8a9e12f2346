"""NIXL's agent metadata, checked here first: the library trusts its lengths, and crashes on bad ones."""

import base64
import binascii
import struct
import zlib
from dataclasses import dataclass

from rfork.errors import Reason
from rfork.transfer.types import MemoryDesc, MemoryType, TransferError

_HEADER = b"nixlSerDes|"
_SIZE = struct.Struct("<Q")
_REGION = struct.Struct("<QQQ")
_KEY_HEADER = struct.Struct("<QB")
_MEMORY_TYPES = {struct.pack("<I", 0): MemoryType.DRAM, struct.pack("<I", 1): MemoryType.VRAM}
_CHECKSUM_BYTES = 4
_MIN_ADDRESS_BYTES = 10
# A NIC's key has 8 bytes. A copy on one host needs none, or a CUDA IPC handle of this size and more.
_IPC_HANDLE_BYTES = 64


def _malformed(problem: str) -> TransferError:
    return TransferError(f"malformed NIXL metadata: {problem}", Reason.BAD_RESPONSE)


def _checksum(raw: bytes) -> bytes:
    return zlib.crc32(raw).to_bytes(_CHECKSUM_BYTES, "big")


class _Fields:
    """A field is a tag, a length, that many bytes and a bar."""

    def __init__(self, raw: bytes) -> None:
        if not raw.startswith(_HEADER):
            raise _malformed("no header")
        self._raw = raw
        self.offset = len(_HEADER)

    def take(self, tag: bytes) -> bytes:
        start = self.offset + len(tag) + _SIZE.size
        if start <= len(self._raw) and self._raw.startswith(tag, self.offset):
            end = start + _SIZE.unpack_from(self._raw, start - _SIZE.size)[0]
            if self._raw[end : end + 1] == b"|":
                self.offset = end + 1
                return self._raw[start:end]
        raise _malformed(f"no whole field at byte {self.offset}")

    def count(self, tag: bytes) -> int:
        return int.from_bytes(self.expect_length(tag, _SIZE.size), "little")

    def expect_length(self, tag: bytes, length: int) -> bytes:
        if len(value := self.take(tag)) != length:
            raise _malformed(f"field {tag.decode()} has the wrong length")
        return value

    def expect(self, tag: bytes, wanted: bytes) -> None:
        if self.take(tag) != wanted:
            raise _malformed(f"expected {wanted!r} before byte {self.offset}")


def _region(raw: bytes) -> tuple[MemoryDesc, bool]:
    """The range, and whether a NIC has registered it.

    UCX's key follows the range: a bit for each memory domain, and a counted part for each bit.
    """
    offset = _REGION.size + _KEY_HEADER.size
    if len(raw) < offset:
        raise _malformed("a region is cut short")
    domains, _ = _KEY_HEADER.unpack_from(raw, _REGION.size)
    has_nic_key = False
    for _ in range(domains.bit_count()):
        if offset >= len(raw) or offset + 1 + raw[offset] > len(raw):
            raise _malformed("a region's key is cut short")
        has_nic_key |= 0 < raw[offset] < _IPC_HANDLE_BYTES
        offset += 1 + raw[offset]
    region = MemoryDesc(*_REGION.unpack_from(raw))
    if not 0 < region.len < (1 << 64) - region.addr:
        raise _malformed("a region is empty or wraps around")
    return region, has_nic_key


@dataclass(frozen=True)
class Metadata:
    """`Metadata` is a NIXL agent's metadata, parsed: its worker's address and its registered regions."""

    address: bytes
    """Of the UCX worker. Its layout is UCX's secret, so only the checksum guards it."""
    regions: dict[MemoryType, list[MemoryDesc]]
    on_nics: frozenset[MemoryType]
    """The types of memory that RDMA reaches. Without GPUDirect, UCX registers VRAM with no NIC and says nothing."""
    _after_name: bytes

    @classmethod
    def parse(cls, raw: bytes) -> "Metadata":
        """Check and parse what NIXL serialised. It raises TransferError if it is malformed."""
        fields = _Fields(raw)
        fields.take(b"Agent")
        after_name = raw[fields.offset :]
        fields.expect(b"Conns", _SIZE.pack(1))
        fields.expect(b"t", b"UCX")
        if len(address := fields.take(b"c")) < _MIN_ADDRESS_BYTES:
            raise _malformed("the worker's address is cut short")
        fields.expect(b"", b"MemSection")
        regions: dict[MemoryType, list[MemoryDesc]] = {}
        on_nics = set()
        for _ in range(fields.count(b"nixlSecElms")):
            fields.expect(b"bknd", b"UCX")
            fields.expect(b"nixlDList", b"nixlSDList")
            kind = _MEMORY_TYPES.get(fields.take(b"t"))
            if kind is None or kind in regions:
                raise _malformed("a memory type is unknown or repeated")
            listed = [_region(fields.take(b"")) for _ in range(fields.count(b"n"))]
            regions[kind] = [region for region, _ in listed]
            if listed and all(has_nic_key for _, has_nic_key in listed):
                on_nics.add(kind)
        if fields.offset != len(raw):
            raise _malformed("bytes follow the last field")
        return cls(address, regions, frozenset(on_nics), after_name)

    def named(self, name: str) -> bytes:
        """Return what NIXL loads, as the agent `name`."""
        return _HEADER + b"Agent" + _SIZE.pack(len(name)) + name.encode() + b"|" + self._after_name


def encode(raw: bytes, segment_bytes: int) -> str:
    """Return NIXL's metadata and our TCP segment size, as text with a checksum."""
    body = _SIZE.pack(segment_bytes) + raw
    return base64.b64encode(body + _checksum(body)).decode()


def decode(text: str) -> tuple[Metadata, int]:
    """Return the metadata and segment size that `encode` was given. It raises TransferError if they are damaged."""
    try:
        sealed = base64.b64decode(text.encode(), validate=True)
    except binascii.Error:
        raise _malformed("not base64") from None
    body = sealed[:-_CHECKSUM_BYTES]
    if sealed[-_CHECKSUM_BYTES:] != _checksum(body):
        raise _malformed("the checksum differs")
    if not (segment_bytes := int.from_bytes(body[: _SIZE.size], "little")):
        raise _malformed("no segment size")
    return Metadata.parse(body[_SIZE.size :]), segment_bytes
