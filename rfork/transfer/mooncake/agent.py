"""The Mooncake back end: RDMA where there is a device, else TCP."""

import uuid
from collections import deque
from collections.abc import Callable, Mapping

from rfork.errors import ForkError, Reason, SettingsError
from rfork.transfer.base import TransferAgent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.mooncake.engine import Engine
from rfork.transfer.ranges import RangeSet, engine_regions
from rfork.transfer.status import PolledStatus, TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferRequest,
)

_PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 64
# The engine fails a peer's queue beyond 2,048.
_PIECES_IN_FLIGHT_IN_ALL = 1024


class _Status(PolledStatus):
    """Each piece is a batch of its own, because the engine's non-blocking check sees only a first entry."""

    def __init__(
        self, agent: "MooncakeAgent", request: TransferRequest, session: str, on_success: Callable[[], None]
    ) -> None:
        super().__init__(agent.config.timeout, on_success)
        self._engine = agent.engine
        self._all_in_flight = agent.in_flight
        self._session = session
        self._start = (
            "batch_transfer_async_read" if request.op is TransferOp.READ else "batch_transfer_async_write"
        )
        self._waiting = deque(
            zip(request.src_descs.slices(_PIECE_BYTES), request.dst_descs.slices(_PIECE_BYTES), strict=True)
        )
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
    """A transfer agent on the Mooncake Transfer Engine."""

    backend = "mooncake"

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self.engine = Engine(config.host, config.bind_host or config.host)
        self.in_flight: set[int] = set()
        self._regions: dict[MemoryDescs, list[int]] = {}
        try:
            super().__init__(config, registrar)
        except (ForkError, SettingsError):
            self.engine.stop()
            raise

    def _register(self, descs: MemoryDescs) -> None:
        if descs.type is MemoryType.VRAM and not self.engine.supports_cuda:
            raise TransferError(
                "this Mooncake wheel cannot reach VRAM: install rfork's extra `mooncake` or `mooncake-cuda13`",
                Reason.TRANSPORT_UNAVAILABLE,
            )
        regions = engine_regions(descs)
        addresses = [region.addr for region in regions]
        with self.engine.in_use():
            if regions and self.engine.native.batch_register_memory(addresses, [r.len for r in regions]):
                raise TransferError(
                    f"Mooncake could not register {len(regions)} regions of {descs.type.name}: they must not "
                    "overlap earlier ones, `ulimit -l` must allow them, and for VRAM, GPUDirect RDMA must "
                    "be on and torch's expandable_segments off",
                    Reason.TRANSPORT_UNAVAILABLE,
                )
        self._regions[descs] = addresses

    def _deregister(self, descs: MemoryDescs) -> None:
        addresses = self._regions.pop(descs, [])
        with self.engine.in_use():
            if addresses and self.engine.native.batch_unregister_memory(addresses):
                raise TransferError("Mooncake could not deregister memory: close the agent before freeing it")

    def _describe_engine(self) -> str:
        return self.engine.session

    def _connect(self, peer: Descriptor) -> None:
        self.engine.contact(peer.engine, self.config.timeout)

    def _disconnect(self, peer: Descriptor) -> None:
        """The engine has no call for it: its connections go when it stops."""

    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus:
        return _Status(self, request, peer.engine, lambda: self._confirm(request))

    def _stop(self) -> None:
        self.engine.stop()


def describe_stock_engine(session: str, registered: list[MemoryDescs]) -> AgentDesc:
    """A descriptor for a Mooncake engine that runs no agent, such as an RFork seed's."""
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
