"""The `stream` backend: ranged reads over sockets. Read-only, authenticated and cancellable."""

import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Mapping
from concurrent.futures import Future, wait

import numpy as np

from rfork.net.pacing import Pacer
from rfork.transfer.base import TransferAgent
from rfork.transfer.channel import Channel, Code, socket_failures_named
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.status import TransferStatus
from rfork.transfer.stream import staging
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    Rows,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
)
from rfork.util import threads
from rfork.util.memory import HostRanges, host_view

_RANGE = np.dtype([("address", ">i8"), ("length", ">i8"), ("device", ">i4")])
_MAX_RANGES = 4096
_ALL_ADDRESSES = (0, (1 << 62) - 1)
_PACED_STEP_SECONDS = 0.01
# About what a core's own cache keeps of the bytes that it has just received.
_CACHED_BYTES = 512 << 10


def _packed(rows: Rows) -> bytes:
    records = np.empty(len(rows), _RANGE)
    records["address"], records["length"], records["device"] = rows.T
    return records.tobytes()


def _unpacked(ranges: bytes) -> Rows:
    records = np.frombuffer(ranges, _RANGE)
    return np.stack([records["address"], records["length"], records["device"]], axis=1)


class _Status(TransferStatus):
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self, timeout_ms: float | None = None) -> TransferState:
        if not wait([self._future], None if timeout_ms is None else timeout_ms / 1000).done:
            return TransferState.IN_PROGRESS
        try:
            self._future.result()
        except TransferError as error:
            self.error = error
            return TransferState.FAILURE
        return TransferState.SUCCESS


class StreamAgent(TransferAgent):
    """`StreamAgent` is a transfer agent that reads over TCP or TLS sockets, and needs no native engine."""

    backend = "stream"
    operations = frozenset({TransferOp.READ})
    fails_cleanly = True

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self.sent_bytes = 0
        self._workers = threads.pool("stream", config.num_workers)
        self._pacer = Pacer(config.max_rate)
        self._changed = threading.Condition()
        self._idle: dict[str, list[Channel]] = {}
        self._receiving: dict[Channel, str] = {}
        self._sending: dict[Channel, MemoryDescs] = {}
        super().__init__(config, registrar)

    def get_brief_agent_desc(self) -> AgentDesc:
        """Return a descriptor that lists all addresses, for readers that are told elsewhere which ones to read.

        It stays short however many regions there are. This agent still refuses a read of what is not registered.
        """
        return self._describe({kind: [_ALL_ADDRESSES] for kind in (MemoryType.DRAM, MemoryType.VRAM)})

    def _register(self, descs: MemoryDescs) -> None:
        if descs.type is MemoryType.VRAM:
            for device in {desc.device_id for desc in descs.descs}:
                staging.prepare(device)

    def _deregister(self, descs: MemoryDescs) -> None:
        """Cut off readers of this memory, so that it may be freed."""
        with self._changed:
            cut = [channel for channel, sent in self._sending.items() if not self._registered.covers(sent)]
            for channel in cut:
                channel.abort()
            self._changed.wait_for(lambda: not any(c in self._sending for c in cut), self.config.timeout)

    def _describe_engine(self) -> str:
        return ""

    def _connect(self, peer: Descriptor) -> None:
        if peer.port is None:
            raise TransferError("a stream agent can be read only if it has use_listen_thread")
        with self._changed:
            self._idle.setdefault(peer.agent_id, [])

    def _disconnect(self, peer: Descriptor) -> None:
        if any(other.agent_id == peer.agent_id for other in list(self._peers.values())):
            return
        with self._changed:
            for channel in self._idle.pop(peer.agent_id, []):
                channel.close()
            for channel, agent_id in self._receiving.items():
                if agent_id == peer.agent_id:
                    channel.abort()

    def _stop(self) -> None:
        for name in list(self._peers):
            if peer := self._peers.pop(name, None):
                self._disconnect(peer)
        self._workers.shutdown()

    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus:
        try:
            return _Status(self._workers.submit(self._transfer, request, peer))
        except RuntimeError as error:
            raise TransferError(f"the agent cannot start a transfer: {error}") from error

    def _transfer(self, request: TransferRequest, peer: Descriptor) -> None:
        with socket_failures_named(self.config.timeout):
            for start in range(0, len(request.src_descs), _MAX_RANGES):
                self._read(peer, request, slice(start, start + _MAX_RANGES))
        self._confirm(request)

    def _read(self, peer: Descriptor, request: TransferRequest, part: slice) -> None:
        remote = request.dst_descs
        with self._changed:
            idle = self._idle.get(peer.agent_id)
            reused = idle.pop() if idle else None
        channel = reused or Channel.connect(peer.host, peer.port or 0, peer.tls, self.config)
        succeeded = False
        try:
            with self._changed:
                if peer.agent_id not in self._idle:
                    raise TransferError("the transfer was cancelled")
                self._receiving[channel] = peer.agent_id
            if not reused:
                channel.greet(self.config.security, bytes.fromhex(peer.agent_id))
            channel.send_code(Code.READ, remote.type.value.encode(), _packed(remote.rows[part]))
            channel.expect_ok()
            self._receive(channel, request, part)
            succeeded = True
        except OSError as error:
            if not reused or isinstance(error, TimeoutError):
                raise
        finally:
            with self._changed:
                self._receiving.pop(channel, None)
                if succeeded and peer.agent_id in self._idle:
                    self._idle[peer.agent_id].append(channel)
                else:
                    channel.close()
        if not succeeded:
            self._read(peer, request, part)  # The peer closes channels that idle.

    def _receive(self, channel: Channel, request: TransferRequest, part: slice) -> None:
        local = request.src_descs
        if local.type is MemoryType.VRAM:
            return staging.upload(
                local.descs[part], lambda view: channel.receive_into([view]), self.config.timeout
            )
        addresses, lengths, _ = local.rows[part].T
        ranges = HostRanges(addresses, lengths)
        if request.on_filled is None:
            return channel.receive_into(list(ranges.views()))
        offsets, first = [0, *lengths.cumsum().tolist()], 0
        while first < len(lengths):
            end = min(bisect_left(offsets, offsets[first] + _CACHED_BYTES), len(lengths))
            channel.receive_into(list(ranges.views(slice(first, end))))
            request.on_filled(slice(part.start + first, part.start + end))
            first = end

    def _answer(self, code: int, channel: Channel) -> None:
        if code != Code.READ:
            return super()._answer(code, channel)
        kind, ranges = channel.read_blob(4), channel.read_blob(_MAX_RANGES * _RANGE.itemsize)
        if kind not in (b"DRAM", b"VRAM") or len(ranges) % _RANGE.itemsize:
            raise TransferError("malformed read request")
        wanted = MemoryDescs(MemoryType(kind.decode()), _unpacked(ranges))
        with self._changed:
            if allowed := self._registered.covers(wanted):
                self._sending[channel] = wanted
        try:
            if not allowed:
                return channel.send_code(Code.REFUSED)
            self._send(channel, wanted)
            with self._changed:
                self.sent_bytes += int(wanted.rows[:, 1].sum())
        finally:
            with self._changed:
                self._sending.pop(channel, None)
                self._changed.notify_all()

    def _send(self, channel: Channel, wanted: MemoryDescs) -> None:
        """In few calls, the first of which carries the answer's code: each costs a wait for the GIL."""
        unsent = [memoryview(bytes([Code.OK]))]

        def send(view: memoryview) -> None:
            if delay := self._pacer.delay(len(view)):
                time.sleep(delay)
            channel.send([*unsent, view])
            unsent.clear()

        # Small steps under a low rate, or readers would take the pauses for a stall.
        step = max(1, int(self._pacer.rate * _PACED_STEP_SECONDS)) if self._pacer.rate else sys.maxsize
        if wanted.type is MemoryType.VRAM:
            staging.download(wanted.descs, send, self.config.timeout, step)
        elif self._pacer.rate:
            for address, length, _ in wanted.slices(step):
                send(host_view(address, length))
        else:
            channel.keep_sends_in_cache()
            unsent += HostRanges(wanted.rows[:, 0], wanted.rows[:, 1]).views()
        channel.send(unsent)
