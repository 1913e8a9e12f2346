"""One payload on offer: pinned, registered, read, drained and withdrawn."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate

from rfork.errors import ForkError, Reason, printable
from rfork.payload import HOST, Payload, Segment
from rfork.payload.segment import HostBuffer
from rfork.protocol.messages import FILES, Offer, Placement
from rfork.swarm.engines import Hold, SharedEngine
from rfork.swarm.exposure import exposed_ranges
from rfork.swarm.fetching.schedule import Rings
from rfork.swarm.transports import Transports
from rfork.transfer.stream import StreamAgent, staging
from rfork.transfer.types import MemoryDesc, descs_by_type
from rfork.util import threads
from rfork.util.log import format_bytes, logger
from rfork.util.memory import available_memory, host_view

MAX_READERS_AND_QUEUED = 1024


@dataclass
class Reader:
    """`Reader` is a replica that reads a publication, or queues for it."""

    id: str
    relay_url: str | None
    renewed_at: float | None = None
    """None while queued."""


class Readers:
    """`Readers` admits a publication's readers in the order of their arrival, and queues the rest.

    A reader that stops renewing loses its place, so a frozen one blocks nobody.
    """

    def __init__(self, limit: int, on_change: Callable[[], None]) -> None:
        self.limit = limit
        self.admitted: list[Reader] = []
        self.queued: list[Reader] = []
        self.ever_admitted = False
        self.revision = 0
        self.changed_at = 0.0
        """When a reader last came or went."""
        self._rings = -1, Rings(())
        self._on_change = on_change
        self._changed = threading.Condition()

    def join(self, reader: Reader) -> None:
        """Queue a reader, and admit it if there is room."""
        with self._changed:
            self.queued = [*self.queued, reader]
            self._admit()
        self._on_change()

    def leave(self, reader: Reader) -> None:
        """Free a reader's place."""
        with self._changed:
            self.admitted = [other for other in self.admitted if other is not reader]
            self.queued = [other for other in self.queued if other is not reader]
            self._admit()
        self._on_change()

    def renew(self, reader_id: str) -> bool:
        """Extend a reader's lease. It returns False if it has no place."""
        found = [reader for reader in self.admitted if reader.id == reader_id]
        for reader in found:
            reader.renewed_at = time.monotonic()
        return bool(found)

    def relays(self) -> set[str]:
        """Return the URLs of the readers that pass on what they have."""
        return {reader.relay_url for reader in self.admitted + self.queued if reader.relay_url}

    def rings(self) -> Rings:
        """Return the rings that those relays form."""
        if self._rings[0] != (revision := self.revision):
            self._rings = revision, Rings(self.relays())
        return self._rings[1]

    def wait_until_gone(self, timeout: float) -> bool:
        """Return whether all admitted readers left in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.admitted, timeout)

    def _admit(self) -> None:
        # The lists are replaced, never changed, so that other threads can read them without the lock.
        room = max(0, self.limit - len(self.admitted))
        for reader in self.queued[:room]:
            reader.renewed_at, self.ever_admitted = time.monotonic(), True
        self.admitted, self.queued = self.admitted + self.queued[:room], self.queued[room:]
        self.revision += 1
        self.changed_at = time.monotonic()
        self._changed.notify_all()


_BUFFER_TIMEOUT_SECONDS = 10


class PackedCopy:
    """`PackedCopy` is one registered buffer, with a copy of each segment that the engine was not given."""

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


_NOTICE_SECONDS = 1


class Publication:
    """`Publication` is a payload that peers can read, from `open` until `withdraw`."""

    def __init__(
        self, payload: Payload, model: str, rank: int, readers: Readers, on_change: Callable[[], None]
    ) -> None:
        self.manifest, self.names, self.arrived = payload.manifest, payload.names, payload.arrived
        self.holds_files = payload.manifest.layout == FILES
        self.notice = payload.notice
        self.generation = uuid.uuid4().hex
        self.model = model
        self.readers = readers
        self.complete = self.draining = self.withdrawn = False
        self.has_unseen_readers = False
        """Whether its addresses were given to a client that holds no place here."""
        self.on_withdrawal: Callable[[], None] = lambda: None
        self.hops = 0
        """What `Event.hops` says."""
        self.placement: Placement
        self._rank = rank
        self._retained_bytes = payload.retained_bytes
        self._fingerprint = payload.manifest.fingerprint
        self._on_change = on_change
        self._withdrawing = threading.Lock()
        self._pinned = list(payload.segments.values())
        self._hold: Hold | None = None
        self._packed: PackedCopy | None = None

    def open(self, payload: Payload, stream: StreamAgent, transports: Transports) -> None:
        """Register the payload's memory with `stream`, and with an engine if there is to be one."""
        with ExitStack() as undo:
            for descs in descs_by_type(payload.ranges):
                undo.enter_context(stream.registered(descs))
            self.placement = Placement(
                addresses=payload.ranges[:, 0].tolist(),
                devices=payload.ranges[:, 2].tolist(),
                agents={stream.backend: stream.get_brief_agent_desc().backend_agent_desc.decode()},
                by_chunk=self.notice is not None,
            )
            if not self.holds_files:  # They are small, and an engine would let strangers write to them.
                self._hold = transports.serve(payload, self)
            self._undo = undo.pop_all()

    @property
    def has_readers(self) -> bool:
        """Return whether any reader is admitted."""
        return bool(self.readers.admitted)

    def redirect(self, transport: str, descriptor: str | None) -> None:
        """Replace an engine's descriptor, or with None remove it. The readers are sent the new placement."""
        others = {name: text for name, text in self.placement.agents.items() if name != transport}
        agents = others if descriptor is None else {transport: descriptor} | others
        self.placement = self.placement.model_copy(update={"agents": agents})

    def offer(self) -> Offer:
        """Return the offer, as the seed's status lists it."""
        return Offer(
            identity=self.manifest.identity,
            content_names=self.names.names,
            model=self.model[:4096],
            rank=self._rank,
            layout=self.manifest.layout,
            generation=self.generation,
            fingerprint=self._fingerprint,
            complete=self.complete,
            bytes=self.manifest.nbytes,
            retained_bytes=self._retained_bytes,
            readers=len(self.readers.admitted),
            queued=len(self.readers.queued),
            max_readers=self.readers.limit,
            transports=list(self.placement.agents),
            sharing=self.notice.sharing if self.notice else None,
        )

    @property
    def segments(self) -> list[Segment]:
        """Return its memory. None is left once it is withdrawn."""
        return list(self._pinned)

    def addresses_in_engine(self) -> list[int]:
        """Return the address of each segment, for a client that cannot use `stream`. It raises ForkError."""
        with self._withdrawing:
            if self.withdrawn:
                raise ForkError(Reason.WITHDRAWN, "the weights were withdrawn")
            if self._hold is None or self._hold.engine.transport != "mooncake":
                return self.placement.addresses
            if self._packed is None:
                self._packed = PackedCopy(self._pinned, self._hold.engine)
            return self._packed.addresses

    def check_in_place(self) -> bool:
        """Return whether the memory is still where it was.

        Holding a tensor does not stop `share_memory_` or `resize_` from freeing its memory. If so, withdraw.
        """
        if not self.complete or all(
            s.address == at for s, at in zip(self._pinned, self.placement.addresses, strict=False)
        ):
            return True
        logger.warning(
            "rfork: withdrawing %s: its memory has moved, as `share_memory` makes it do. Serve it after that",
            printable(self.model),
        )
        self.stop_admitting()
        threads.start("withdraw", self.withdraw)
        return False

    def stop_admitting(self) -> None:
        """Leave the status, and send the queued readers away."""
        was_offered, self.draining = not self.draining, True
        self._on_change()
        if was_offered:
            self.on_withdrawal()

    def withdraw(self, drain_seconds: float = 0) -> bool:
        """Let readers finish for a while, then stop.

        Afterwards the memory may change. It returns True if none was cut off.
        """
        self.stop_admitting()
        drained = self.readers.wait_until_gone(drain_seconds)
        with self._withdrawing:
            if not self.withdrawn:
                self.withdrawn = True
                gone = self.readers.wait_until_gone(_NOTICE_SECONDS)
                if self._hold:
                    is_read = self.has_unseen_readers or not gone
                    self._hold.release(was_read=self.readers.ever_admitted, is_read=is_read)
                if self._packed:
                    self._packed.release()
                self._undo.close()
                self._pinned.clear()
        return drained
