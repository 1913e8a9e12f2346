"""From addresses and device indexes, where a negative one means host memory, to descriptors."""

from collections.abc import Iterable

from rfork.transfer.types import MemoryDesc, MemoryDescs, MemoryType


def memory_type(device: int) -> MemoryType:
    """DRAM for a negative device index, else VRAM."""
    return MemoryType.DRAM if device < 0 else MemoryType.VRAM


def descs_by_type(ranges: Iterable[tuple[int, int, int]]) -> list[MemoryDescs]:
    """Group (address, length, device index) ranges by their type of memory."""
    grouped: dict[MemoryType, list[MemoryDesc]] = {}
    for address, length, device in ranges:
        grouped.setdefault(memory_type(device), []).append(MemoryDesc(address, length, max(device, 0)))
    return [MemoryDescs(kind, descs) for kind, descs in grouped.items()]
