"""One payload on offer: pinned, registered, drained and withdrawn."""

import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack

from rfork.errors import ForkError, Reason, printable
from rfork.payload import Payload, Segment
from rfork.protocol.messages import FILES, Offer, Placement
from rfork.swarm.engines import Hold
from rfork.swarm.offering.packed_copy import PackedCopy
from rfork.swarm.offering.readers import Readers
from rfork.swarm.transports import Transports
from rfork.transfer import TransferAgent
from rfork.transfer.devices import descs_by_type
from rfork.util import threads
from rfork.util.log import logger

_NOTICE_SECONDS = 1


class Publication:
    """A payload that peers can read, from `open` until `withdraw`."""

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

    def open(self, payload: Payload, stream: TransferAgent, transports: Transports) -> None:
        """Register the payload's memory with `stream`, and with an engine if there is to be one."""
        with ExitStack() as undo:
            for descs in descs_by_type(payload.ranges):
                undo.enter_context(stream.registered(descs))
            self.placement = Placement(
                addresses=[address for address, _, _ in payload.ranges],
                devices=[device for _, _, device in payload.ranges],
                agents={stream.backend: stream.get_local_agent_desc().backend_agent_desc.decode()},
                by_chunk=self.notice is not None,
            )
            if not self.holds_files:  # They are small, and an engine would let strangers write to them.
                self._hold = transports.serve(payload, self)
            self._undo = undo.pop_all()

    @property
    def has_readers(self) -> bool:
        """Whether any reader is admitted."""
        return bool(self.readers.admitted)

    def redirect(self, transport: str, descriptor: str | None) -> None:
        """Replace an engine's descriptor, or with None remove it. The readers are sent the new placement."""
        others = {name: text for name, text in self.placement.agents.items() if name != transport}
        agents = others if descriptor is None else {transport: descriptor} | others
        self.placement = self.placement.model_copy(update={"agents": agents})

    def offer(self) -> Offer:
        """As the seed's status lists it."""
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
        """Its memory. None is left once it is withdrawn."""
        return list(self._pinned)

    def addresses_in_engine(self) -> list[int]:
        """Of each segment, for a client that cannot use `stream`. Raises ForkError."""
        with self._withdrawing:
            if self.withdrawn:
                raise ForkError(Reason.WITHDRAWN, "the weights were withdrawn")
            if self._hold is None or self._hold.engine.transport != "mooncake":
                return self.placement.addresses
            if self._packed is None:
                self._packed = PackedCopy(self._pinned, self._hold.engine)
            return self._packed.addresses

    def check_in_place(self) -> bool:
        """Holding a tensor does not stop `share_memory_` or `resize_` from freeing its memory. If so, withdraw."""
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
        """Let readers finish for a while, then stop. Afterwards the memory may change. True if none was cut off."""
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
