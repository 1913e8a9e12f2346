"""The NIXL back end, on UCX: RDMA where there is a device, a direct copy on one host, else TCP."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from rfork.errors import ForkError, Reason, SettingsError
from rfork.transfer import cuda
from rfork.transfer.backends import rdma_devices
from rfork.transfer.base import TransferAgent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.nixl.engine import Batch, Engine, Rows
from rfork.transfer.nixl.lanes import Lanes
from rfork.transfer.nixl.metadata import decode, encode
from rfork.transfer.ranges import RangeSet, engine_regions
from rfork.transfer.status import PolledStatus, TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferRequest,
)

# NIXL says only whether a whole request is done, so progress is seen one batch at a time.
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 256
_BATCHES_IN_FLIGHT = 16
# Below this, UCX's estimate is mostly latency, and says nothing of the path.
_MIN_PROBE_BYTES = 256 << 10


class _Regions:
    """Disjoint registered regions. NIXL wants each range inside one, and under that region's device."""

    def __init__(self, regions: list[MemoryDesc]) -> None:
        self.all = sorted(regions)
        self.largest = max(regions, key=lambda region: region.len, default=MemoryDesc(0, 0))
        self._starts = [region.addr for region in self.all]

    def overlap(self) -> bool:
        return any(low.addr + low.len > high.addr for low, high in pairwise(self.all))

    def locate(self, address: int) -> tuple[int, int]:
        """The bytes from `address` to the end of its region, and the region's device."""
        if index := bisect_right(self._starts, address):
            start, length, device = self.all[index - 1]
            if address < start + length:
                return start + length - address, device
        raise TransferError("a range is not registered")


_NO_REGIONS = _Regions([])


@dataclass
class _Remote:
    lanes: Lanes
    regions: dict[MemoryType, _Regions]
    segment_bytes: int
    outruns_tcp: bool | None = None
    forgotten: bool = False


def _batches(
    request: TransferRequest, own: _Regions, theirs: _Regions, max_bytes: int, max_rows: int
) -> Iterator[Batch]:
    local_type, remote_type = request.src_descs.type, request.dst_descs.type
    here: Rows = []
    there: Rows = []
    room = max_bytes
    for (local, left, _), (far, _, _) in zip(request.src_descs.descs, request.dst_descs.descs, strict=True):
        while left:
            (local_room, local_device), (far_room, far_device) = own.locate(local), theirs.locate(far)
            step = min(left, room, local_room, far_room)
            here.append((local, step, local_device))
            there.append((far, step, far_device))
            local, far, left, room = local + step, far + step, left - step, room - step
            if not room or len(here) == max_rows:
                yield Batch(request.op, local_type, here, remote_type, there)
                here, there, room = [], [], max_bytes
    if here:
        yield Batch(request.op, local_type, here, remote_type, there)


def _on_device(descs: MemoryDescs) -> AbstractContextManager[None]:
    """UCX calls CUDA from the calling thread, which may have no context."""
    if descs.type is MemoryType.VRAM and descs.descs:
        return cuda.on_device(descs.descs[0].device_id)
    return nullcontext()


class _Window:
    """A transfer that the peer's software takes no part in, so many batches may be in flight."""

    def __init__(self, engine: Engine, remote: _Remote, batches: Iterator[Batch]) -> None:
        self._engine = engine
        self._remote = remote
        self._waiting = deque(batches)
        self._handles: deque[int] = deque()

    def advance(self) -> int:
        if self._remote.forgotten:
            raise TransferError("the transfer was cancelled")
        while self._handles and self._engine.is_done(self._handles[0]):
            self._handles.popleft()
        while self._waiting and len(self._handles) < _BATCHES_IN_FLIGHT:
            handle = self._engine.start(self._waiting.popleft(), self._remote.lanes.names[0])
            if handle is not None:
                self._handles.append(handle)
        return len(self._handles) + len(self._waiting)


class _Status(PolledStatus):
    def __init__(
        self, timeout: float, local: MemoryDescs, advance: Callable[[], int], on_success: Callable[[], None]
    ) -> None:
        super().__init__(timeout, on_success)
        self._local = local
        self._step = advance
        self.wait(0)

    def _advance(self) -> int:
        with _on_device(self._local):
            return self._step()


class NixlAgent(TransferAgent):
    """A transfer agent on NIXL's UCX back end."""

    backend = "nixl"

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self._engine = Engine(config)
        self._regions: dict[MemoryDescs, list[MemoryDesc]] = {}
        self._own: dict[MemoryType, _Regions] = {}
        # By the descriptor's identity: one peer may be loaded under two names.
        self._remotes: dict[int, _Remote] = {}
        try:
            super().__init__(config, registrar)
        except (ForkError, SettingsError):
            self._engine.stop()
            raise

    def _register(self, descs: MemoryDescs) -> None:
        regions = engine_regions(descs)
        if not regions:
            return
        own = _Regions([*self._own.get(descs.type, _NO_REGIONS).all, *regions])
        if own.overlap():
            raise TransferError("NIXL cannot register memory that overlaps an earlier registration")
        with _on_device(descs):
            self._engine.register(descs.type, regions)
        self._regions[descs], self._own[descs.type] = regions, own

    def _deregister(self, descs: MemoryDescs) -> None:
        regions = self._regions.pop(descs, [])
        leaving = RangeSet.of([MemoryDescs(descs.type, regions)])
        # UCX holds the registration of an unfinished transfer, so that one stays until the agent closes.
        if not regions or any(
            leaving.covers(MemoryDescs(batch.local_type, [row]))
            for batch in self._engine.unfinished()
            for row in batch.local
        ):
            return
        self._own[descs.type] = _Regions(list(set(self._own[descs.type].all) - set(regions)))
        with _on_device(descs):
            self._engine.deregister(descs.type, regions)

    def _describe_engine(self) -> str:
        return encode(self._engine.describe(), self._engine.segment_bytes)

    def _connect(self, peer: Descriptor) -> None:
        metadata, segment_bytes = decode(peer.engine)
        regions = {kind: _Regions(found) for kind, found in metadata.regions.items()}
        if any(found.overlap() for found in regions.values()):
            raise TransferError("malformed NIXL metadata: regions overlap", Reason.BAD_RESPONSE)
        # Opening a peer's device memory on this host takes a context too.
        with _on_device(MemoryDescs(MemoryType.VRAM, self._own.get(MemoryType.VRAM, _NO_REGIONS).all[:1])):
            lanes = Lanes(self._engine, metadata)
        self._remotes[id(peer)] = _Remote(lanes, regions, min(segment_bytes, self._engine.segment_bytes))

    def _disconnect(self, peer: Descriptor) -> None:
        remote = self._remotes.pop(id(peer))
        remote.forgotten = True
        remote.lanes.close()

    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus:
        if (remote := self._remotes.get(id(peer))) is None:
            raise TransferError(f"agent {request.remote_name!r} was invalidated")
        own = self._own.get(request.src_descs.type, _NO_REGIONS)
        theirs = remote.regions.get(request.dst_descs.type, _NO_REGIONS)
        advance: Callable[[], int]
        if self._is_one_sided(request, remote, own.largest, theirs.largest):
            batches = _batches(request, own, theirs, _BATCH_BYTES, _BATCH_ROWS)
            advance = _Window(self._engine, remote, batches).advance
        else:
            ticket = remote.lanes.add(_batches(request, own, theirs, remote.segment_bytes, 1))
            advance = partial(remote.lanes.advance, ticket)
        return _Status(self.config.timeout, request.src_descs, advance, lambda: self._confirm(request))

    def _is_one_sided(
        self, request: TransferRequest, remote: _Remote, own: MemoryDesc, far: MemoryDesc
    ) -> bool:
        """False when in doubt: the lanes are safe on every path."""
        local_type, remote_type = request.src_descs.type, request.dst_descs.type
        if local_type is not remote_type and not rdma_devices():
            return False
        if remote.outruns_tcp is None and (length := min(own.len, far.len)) >= _MIN_PROBE_BYTES:
            here, there = (own.addr, length, own.device_id), (far.addr, length, far.device_id)
            # Another thread may have deregistered the range. A dead peer fails the transfer itself.
            with suppress(TransferError):
                remote.outruns_tcp = self._engine.outruns_tcp(
                    Batch(request.op, local_type, [here], remote_type, [there]), remote.lanes.names[0]
                )
        return bool(remote.outruns_tcp)

    def _stop(self) -> None:
        self._engine.stop()
