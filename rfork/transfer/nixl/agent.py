"""The NIXL backend, on UCX: RDMA where there is a device, a direct copy on one host, else TCP."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from rfork.errors import ForkError, Reason, SettingsError
from rfork.transfer import cuda
from rfork.transfer.base import TransferAgent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.hardware import machine_id, rdma_devices
from rfork.transfer.nixl.engine import Batch, NixlEngine, Rows
from rfork.transfer.nixl.lanes import Lanes
from rfork.transfer.nixl.metadata import Metadata, decode, encode
from rfork.transfer.ranges import RangeSet, Regions, RegionTable
from rfork.transfer.status import PolledStatus, TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferPath,
    TransferRequest,
)

# NIXL says only whether a whole request is done, so progress is seen one batch at a time. Each costs a flush.
_BATCH_BYTES = 128 << 20
_BATCH_ROWS = 1 << 14
_BATCHES_IN_FLIGHT = 4
# Below this, UCX's estimate is mostly latency, and says nothing of the path.
_MIN_PROBE_BYTES = 256 << 10


@dataclass
class _Remote:
    lanes: Lanes
    regions: dict[MemoryType, Regions]
    on_nics: frozenset[MemoryType]
    segment_bytes: int
    outruns_tcp: bool | None = None
    forgotten: bool = False


def _batches(
    request: TransferRequest, own: Regions, theirs: Regions, max_bytes: int, max_rows: int
) -> Iterator[Batch]:
    local_type, remote_type = request.src_descs.type, request.dst_descs.type
    here: Rows = []
    there: Rows = []
    room = max_bytes
    for (local, left, _), (far, _, _) in zip(request.src_descs.descs, request.dst_descs.descs, strict=True):
        while left:
            (local_room, local_device), (far_room, far_device) = own.locate(local), theirs.locate(far)
            step = min(left, max_bytes, local_room, far_room)
            # A range is not cut to fill a batch: UCX cannot read a sliver into a GPU.
            if step > room or len(here) == max_rows:
                yield Batch(request.op, local_type, here, remote_type, there)
                here, there, room = [], [], max_bytes
            here.append((local, step, local_device))
            there.append((far, step, far_device))
            local, far, left, room = local + step, far + step, left - step, room - step
    if here:
        yield Batch(request.op, local_type, here, remote_type, there)


def _on_device(descs: MemoryDescs) -> AbstractContextManager[None]:
    """UCX calls CUDA from the calling thread, which may have no context."""
    if descs.type is MemoryType.VRAM and descs.descs:
        return cuda.on_device(descs.descs[0].device_id)
    return nullcontext()


class _Window:
    """A transfer that the peer's software takes no part in, so many batches may be in flight."""

    def __init__(self, engine: NixlEngine, remote: _Remote, batches: Iterator[Batch]) -> None:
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
    """`NixlAgent` is a transfer agent on NIXL's UCX backend."""

    backend = "nixl"
    refuses_deregistered = False
    joins_connections = True

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self._engine = NixlEngine(config)
        self._own = RegionTable()
        self._on_nics: frozenset[MemoryType] = frozenset()
        # By the descriptor's identity: one peer may be loaded under two names.
        self._remotes: dict[int, _Remote] = {}
        try:
            super().__init__(config, registrar)
        except (ForkError, SettingsError):
            self._engine.stop()
            raise

    def holds_deregistered(self) -> bool:
        return self._own.exceeds(self._registered)

    def _register(self, descs: MemoryDescs) -> None:
        if regions := self._own.missing(descs, self._registered):
            with _on_device(descs):
                self._engine.register(descs.type, regions)
            self._own.add(descs.type, regions)
            self._on_nics = Metadata.parse(self._engine.describe()).on_nics if rdma_devices() else frozenset()

    def _deregister(self, descs: MemoryDescs) -> None:
        # UCX holds the registration of an unfinished transfer, so that one stays.
        busy = RangeSet.of(MemoryDescs(batch.local_type, batch.local) for batch in self._engine.unfinished())
        unused = self._own.unused(descs.type, self._registered)
        if regions := [region for region in unused if not busy.touches(descs.type, region)]:
            self._own.remove(descs.type, regions)
            with _on_device(descs):
                self._engine.deregister(descs.type, regions)

    def _describe_engine(self) -> str:
        return encode(self._engine.describe(), self._engine.segment_bytes)

    def _has_tcp(self) -> bool:
        return self._engine.has_tcp

    def _connect(self, peer: Descriptor) -> None:
        # On one host, a peer that has TCP would find no way to answer our greeting, and its UCX would crash.
        if peer.has_tcp != self._has_tcp() and peer.machine in (None, machine_id()) and not rdma_devices():
            raise TransferError(
                "only one of the two NIXL agents has TCP: give both sides the same release and the same `insecure`",
                Reason.TRANSPORT_UNAVAILABLE,
            )
        metadata, segment_bytes = decode(peer.engine)
        regions = {kind: Regions(found) for kind, found in metadata.regions.items()}
        if any(found.overlap() for found in regions.values()):
            raise TransferError("malformed NIXL metadata: regions overlap", Reason.BAD_RESPONSE)
        # Opening a peer's device memory on this host takes a context too.
        with _on_device(MemoryDescs(MemoryType.VRAM, self._own[MemoryType.VRAM].all[:1])):
            lanes = Lanes(self._engine, metadata)
        self._remotes[id(peer)] = _Remote(
            lanes, regions, metadata.on_nics, min(segment_bytes, self._engine.segment_bytes)
        )

    def _disconnect(self, peer: Descriptor) -> None:
        remote = self._remotes.pop(id(peer))
        remote.forgotten = True
        remote.lanes.close()

    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus:
        remote = self._remote(request, peer)
        own, theirs = self._own[request.src_descs.type], remote.regions.get(request.dst_descs.type, Regions())
        advance: Callable[[], int]
        if self._path(request, peer) is not TransferPath.TCP:
            batches = _batches(request, own, theirs, _BATCH_BYTES, _BATCH_ROWS)
            advance = _Window(self._engine, remote, batches).advance
        elif self.config.direct_only:
            raise TransferError(
                f"NIXL has no direct path from the peer's {request.dst_descs.type.name} to this "
                f"{request.src_descs.type.name}, and would use TCP: both sides need RDMA, and for VRAM GPUDirect",
                Reason.TRANSPORT_UNAVAILABLE,
            )
        else:
            ticket = remote.lanes.add(_batches(request, own, theirs, remote.segment_bytes, 1))
            advance = partial(remote.lanes.advance, ticket)
        return _Status(self.config.timeout, request.src_descs, advance, lambda: self._confirm(request))

    def _remote(self, request: TransferRequest, peer: Descriptor) -> _Remote:
        if (remote := self._remotes.get(id(peer))) is None:
            raise TransferError(f"agent {request.remote_name!r} was invalidated")
        return remote

    def _path(self, request: TransferRequest, peer: Descriptor) -> TransferPath:
        """NIXL does not name it, so it is told from the keys. TCP when in doubt: the lanes are safe on every path."""
        local, far, remote = request.src_descs.type, request.dst_descs.type, self._remote(request, peer)
        # With `direct_only`, UCX fails a transfer that it would have had to emulate.
        if not (self.config.direct_only or self._outruns_tcp(request, remote)):
            return TransferPath.TCP
        on_nics = local in self._on_nics and far in remote.on_nics
        is_here = peer.machine == machine_id() if peer.machine else not on_nics
        if is_here and local is far is MemoryType.VRAM:
            return TransferPath.CUDA_IPC
        if on_nics:
            return TransferPath.RDMA
        return TransferPath.SHARED_MEMORY if is_here and local is far else TransferPath.TCP

    def _outruns_tcp(self, request: TransferRequest, remote: _Remote) -> bool:
        local_type, remote_type = request.src_descs.type, request.dst_descs.type
        own, far = self._own[local_type].largest, remote.regions.get(remote_type, Regions()).largest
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
