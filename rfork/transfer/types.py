"""The vocabulary of transfers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from rfork.errors import ForkError, Reason
from rfork.net.security import Security
from rfork.transfer.admissions import Admissions

Rows = npt.NDArray[np.int64]


class TransferError(ForkError):
    """This error means that an agent refused a call, or could not carry it out."""

    def __init__(self, detail: str, reason: Reason = Reason.TRANSFER_FAILED) -> None:
        super().__init__(reason, detail)


class MemoryType(Enum):
    """A memory type says where bytes lie: DRAM is host memory, and VRAM is a device's. The rest are kinds
    of storage.
    """

    DRAM = "DRAM"
    VRAM = "VRAM"
    BLK = "BLK"
    OBJ = "OBJ"
    FILE = "FILE"


class TransferOp(Enum):
    """`TransferOp` is the direction of a transfer, as the agent that submits it sees it."""

    READ = "READ"
    WRITE = "WRITE"


class TransferState(Enum):
    """`TransferState` says how far a transfer has come."""

    IN_PROGRESS = "IN_PROGRESS"
    SUCCESS = "SUCCESS"
    FAILURE = "FAILURE"


class TransferPath(StrEnum):
    """`TransferPath` says what carries a transfer's bytes, whichever backend starts it."""

    TCP = "tcp"
    """Or any other way on which the peer's software sends them."""
    RDMA = "rdma"
    SHARED_MEMORY = "shared_memory"
    CUDA_IPC = "cuda_ipc"
    """From GPU to GPU, over NVLink or PCIe."""


class MemoryDesc(NamedTuple):
    """`MemoryDesc` is one range of memory: its address, its length in bytes, and its device."""

    addr: int
    len: int
    device_id: int = 0


class MemoryDescs:
    """`MemoryDescs` holds ranges of one type of memory."""

    type: MemoryType
    rows: Rows
    """The ranges as an array, with a row of address, length and device for each. It cannot be changed."""

    def __init__(
        self, type: MemoryType, descs: Iterable[MemoryDesc | tuple[int, int, int]] | Rows = ()
    ) -> None:
        self.type, self.rows = type, _as_rows(descs)
        self.rows.flags.writeable = False

    @cached_property
    def descs(self) -> tuple[MemoryDesc, ...]:
        """Return the ranges."""
        return tuple(starmap(MemoryDesc, self.rows.tolist()))

    def __len__(self) -> int:
        return len(self.rows)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MemoryDescs)
            and self.type is other.type
            and np.array_equal(self.rows, other.rows)
        )

    def __hash__(self) -> int:
        return hash((self.type, self.rows.tobytes()))

    def __repr__(self) -> str:
        return f"MemoryDescs(type={self.type}, descs={self.descs})"

    def slices(self, step: int) -> Iterator[MemoryDesc]:
        """Return the same bytes in non-empty pieces of at most `step`."""
        for desc in self.descs:
            address, length, device = desc
            if 0 < length <= step:
                yield desc
                continue
            for offset in range(0, length, step):
                yield MemoryDesc(address + offset, min(step, length - offset), device)


@dataclass(frozen=True, init=False)
class AgentDesc:
    """`AgentDesc` holds what a peer needs to reach an agent and the memory it had registered when this was taken."""

    backend_agent_desc: bytes

    def __init__(self, backend_agent_desc: str | bytes) -> None:
        raw = (
            backend_agent_desc.encode() if isinstance(backend_agent_desc, str) else bytes(backend_agent_desc)
        )
        object.__setattr__(self, "backend_agent_desc", raw)


@dataclass(frozen=True)
class AgentConfig:
    """`AgentConfig` holds an agent's name, and how it listens and transfers."""

    name: str
    use_prog_thread: bool = True
    """Answer peers in the background. Only NIXL can do without."""
    use_listen_thread: bool = False
    """Let peers load this agent by connection, and send it messages."""
    num_workers: int = 1
    """Transfers that `stream` runs at a time, and NIXL's worker count. Mooncake sizes itself."""
    host: str = "127.0.0.1"
    """The address that peers are told."""
    bind_host: str | None = None
    port: int = 0
    """Of the listen thread; 0 picks a free one."""
    timeout: float = 10
    """Seconds without progress after which a transfer, or contacting a peer, fails."""
    max_rate: float | None = None
    """Bytes a second that this agent sends. Only `stream` sees its readers, so only it enforces this."""
    security: Security = field(default_factory=Security)
    nics: tuple[str, ...] = ()
    """The RDMA devices that an engine may use: names or globs, with ^ before those to leave out."""
    direct_only: bool = False
    """Have an engine fail where it would settle for TCP."""
    admissions: Admissions | None = None
    """If given, an engine's ports answer only these addresses and its loaded peers, or it does not start."""


@dataclass(frozen=True)
class TransferRequest:
    """A transfer request names the ranges to move between this agent and a peer.

    `src_descs` is always local and `dst_descs` remote: READ fills the first, WRITE the second.
    """

    op: TransferOp
    src_descs: MemoryDescs
    dst_descs: MemoryDescs
    remote_name: str
    sync_message: str | bytes | None = None
    """Delivered to the remote agent once the transfer has succeeded."""
    on_filled: Callable[[slice], None] | None = None
    """A backend may call it during a READ, with each part of `src_descs` that it has just filled, or filled again."""


def memory_type(device: int) -> MemoryType:
    """Return DRAM for a negative device index, and else VRAM."""
    return MemoryType.DRAM if device < 0 else MemoryType.VRAM


def descs_by_type(ranges: Iterable[tuple[int, int, int]] | Rows) -> list[MemoryDescs]:
    """Group (address, length, device index) ranges by their type of memory."""
    rows = _as_rows(ranges)
    on_host = rows[:, 2] < 0
    rows[on_host, 2] = 0
    masks = {MemoryType.DRAM: on_host, MemoryType.VRAM: ~on_host}
    return [MemoryDescs(kind, rows[mask]) for kind, mask in masks.items() if mask.any()]


def _as_rows(ranges: Iterable[tuple[int, ...]] | Rows) -> Rows:
    """Return a new array. A range without a device is on device 0."""
    listed = (
        ranges if isinstance(ranges, np.ndarray) else [r if len(r) == 3 else MemoryDesc(*r) for r in ranges]
    )
    try:
        return np.array(listed, np.int64).reshape(-1, 3)
    except OverflowError:
        raise TransferError("an address or a length does not fit into 63 bits") from None
