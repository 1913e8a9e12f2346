"""The Mooncake backend: RDMA where there is a device, else TCP."""

import uuid
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from rfork.errors import ForkError, SettingsError
from rfork.transfer.base import TransferAgent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.mooncake.engine import MooncakeEngine
from rfork.transfer.ranges import RangeSet, RegionTable
from rfork.transfer.status import PolledStatus, TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferPath,
    TransferRequest,
)

_PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 64
# The engine fails a peer's queue beyond 2,048.
_PIECES_IN_FLIGHT_IN_ALL = 1024


_Piece = tuple[MemoryDesc, MemoryDesc]
"""A local range and its remote one."""


def _cut_at_seams(pieces: Iterable[_Piece], own: list[int], theirs: list[int]) -> Iterator[_Piece]:
    """The engine fails a range that spans two regions, on either side."""

    def room(seams: list[int], address: int, length: int) -> int:
        index = bisect_right(seams, address)
        return min(length, seams[index] - address) if index < len(seams) else length

    for (local, left, local_device), (far, _, far_device) in pieces:
        while left:
            step = min(room(own, local, left), room(theirs, far, left))
            yield MemoryDesc(local, step, local_device), MemoryDesc(far, step, far_device)
            local, far, left = local + step, far + step, left - step


class _Status(PolledStatus):
    """Each piece is a batch of its own, because the engine's non-blocking check sees only a first entry."""

    def __init__(
        self,
        agent: "MooncakeAgent",
        request: TransferRequest,
        peer: Descriptor,
        on_success: Callable[[], None],
    ) -> None:
        super().__init__(agent.config.timeout, on_success)
        self._engine = agent.engine
        self._all_in_flight = agent.in_flight
        self._session = peer.engine
        self._start = (
            "batch_transfer_async_read" if request.op is TransferOp.READ else "batch_transfer_async_write"
        )
        pieces = zip(
            request.src_descs.slices(_PIECE_BYTES), request.dst_descs.slices(_PIECE_BYTES), strict=True
        )
        own, theirs = agent.seams, peer.seams
        self._waiting = deque(_cut_at_seams(pieces, own, theirs) if own or theirs else pieces)
        self._batches: deque[int] = deque()
        self.wait(0)

    def _advance(self) -> int:
        with self._engine.in_use():
            while self._batches and (state := self._engine.native.transfer_check_status(self._batches[0])):
                self._all_in_flight.discard(self._batches.popleft())
                if state < 0:
                    raise TransferError(f"the engine at {self._session} failed a transfer")
            while self._waiting and self._has_room():
                local, remote = self._waiting.popleft()
                batch = getattr(self._engine.native, self._start)(
                    self._session, [local.addr], [remote.addr], [local.len]
                )
                if not batch:
                    raise TransferError(f"the engine refused a transfer with {self._session}")
                self._batches.append(batch)
                self._all_in_flight.add(batch)
        return len(self._batches) + len(self._waiting)

    def _has_room(self) -> bool:
        return not self._batches or (
            len(self._batches) < _PIECES_IN_FLIGHT and len(self._all_in_flight) < _PIECES_IN_FLIGHT_IN_ALL
        )


class MooncakeAgent(TransferAgent):
    """`MooncakeAgent` is a transfer agent on the Mooncake Transfer Engine."""

    backend = "mooncake"

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self.engine = MooncakeEngine(config)
        self.in_flight: set[int] = set()
        self.seams: list[int] = []
        self._regions = RegionTable()
        self._dismissals: dict[int, Callable[[], None]] = {}
        """What ends each loaded peer's admission, by the id of its descriptor."""
        try:
            super().__init__(config, registrar)
        except (ForkError, SettingsError):
            self.engine.stop()
            raise

    def holds_deregistered(self) -> bool:
        return self._regions.exceeds(self._registered)

    def _register(self, descs: MemoryDescs) -> None:
        self.engine.check_reaches(descs.type)
        if regions := self._regions.missing(descs, self._registered):
            self.engine.register(descs.type, regions, len(self._regions))
            self._regions.add(descs.type, regions)
            self._find_seams()

    def _deregister(self, descs: MemoryDescs) -> None:
        if regions := self._regions.unused(descs.type, self._registered):
            self._regions.remove(descs.type, regions)
            self._find_seams()
            self.engine.deregister(regions)

    def _find_seams(self) -> None:
        self.seams = sorted(seam for kind in MemoryType for seam in self._regions[kind].seams())

    def _seams(self) -> list[int]:
        return self.seams

    def _path(self, request: TransferRequest, peer: Descriptor) -> TransferPath:
        return self.engine.path

    def _describe_engine(self) -> str:
        return self.engine.session

    def _connect(self, peer: Descriptor) -> None:
        self._dismissals[id(peer)] = self.engine.admit(peer.engine)
        try:
            self.engine.contact(peer.engine, self.config.timeout)
        except TransferError:
            self._disconnect(peer)
            raise

    def _disconnect(self, peer: Descriptor) -> None:
        """The engine has no call for it: its connections go when it stops."""
        self._dismiss(id(peer))

    def _dismiss(self, key: int) -> None:
        if dismiss := self._dismissals.pop(key, None):
            dismiss()

    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus:
        return _Status(self, request, peer, lambda: self._confirm(request))

    def _stop(self) -> None:
        self.engine.stop()
        for key in list(self._dismissals):
            self._dismiss(key)


def describe_stock_engine(session: str, registered: list[MemoryDescs]) -> AgentDesc:
    """Return a descriptor for a Mooncake engine that runs no agent, such as an RFork seed's."""
    descriptor = Descriptor(
        backend=MooncakeAgent.backend,
        agent_id=uuid.uuid4().hex,
        host="localhost",
        port=None,
        tls=False,
        spans=RangeSet.of(registered).spans,
        engine=session,
    )
    return AgentDesc(descriptor.model_dump_json())
