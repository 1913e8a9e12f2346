"""The small tensors of a payload, for a stock Mooncake client, which can read only what the engine holds."""

from collections.abc import Sequence
from itertools import accumulate

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Segment
from rfork.payload.segment import HostBuffer
from rfork.swarm.engines import Hold, SharedEngine
from rfork.swarm.exposure import exposed_ranges
from rfork.transfer.stream import staging
from rfork.transfer.types import MemoryDesc
from rfork.util.log import format_bytes
from rfork.util.memory import available_memory, host_view

_BUFFER_TIMEOUT_SECONDS = 10


class PackedCopy:
    """One registered buffer, with a copy of each segment that the engine was not given."""

    def __init__(self, segments: Sequence[Segment], engine: SharedEngine) -> None:
        """Raises ForkError."""
        self.addresses = [segment.address for segment in segments]
        """Where the engine has each segment, or its copy."""
        self._hold: Hold | None = None
        exposed = exposed_ranges(dict(enumerate(segments)))
        if not (left_out := [index for index in range(len(segments)) if index not in exposed]):
            return
        *offsets, total = accumulate((segments[index].nbytes for index in left_out), initial=0)
        if total > available_memory() // 2:
            raise ForkError(Reason.OUT_OF_MEMORY, f"no room to pack {format_bytes(total)} of small tensors")
        buffer = HostBuffer(total)
        for index, offset in zip(left_out, offsets, strict=True):
            _copy(segments[index], buffer.view[offset:])
            self.addresses[index] = buffer.address + offset
        self._hold = engine.hold_segment(buffer)

    def release(self) -> None:
        """Call it once no client can be reading."""
        if self._hold:
            self._hold.release(was_read=True)


def _copy(segment: Segment, target: memoryview) -> None:
    def append(piece: memoryview) -> None:
        nonlocal target
        target[: len(piece)], target = piece, target[len(piece) :]

    if segment.device_index == HOST:
        return append(host_view(segment.address, segment.nbytes))
    whole = MemoryDesc(segment.address, segment.nbytes, segment.device_index)
    staging.download([whole], append, _BUFFER_TIMEOUT_SECONDS, segment.nbytes)
