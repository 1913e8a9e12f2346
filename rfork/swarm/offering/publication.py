"""One set of weights on offer: pinned, registered, drained and withdrawn."""

import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from rfork.log import logger
from rfork.net.addresses import is_loopback
from rfork.payload.names import OfferedNames
from rfork.protocol.messages import Offer, Placement
from rfork.settings import Settings
from rfork.swarm.offering.readers import Readers
from rfork.transfer import TransferAgent, TransferError, create_agent
from rfork.transfer.backends import ENGINES, is_installed, rdma_devices
from rfork.transfer.devices import descs_by_type
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest

# A replica that is still loading has no inference to protect.
_MIN_READERS_OF_A_RELAY = 32
_NOTICE_SECONDS = 1


class Publication:
    def __init__(
        self,
        manifest: Manifest,
        extents: Sequence[Extent],
        stream: TransferAgent,
        settings: Settings,
        on_change: Callable[[], None],
        *,
        model: str,
        rank: int,
        complete: bool,
        retained_bytes: int,
        naming: OfferedNames,
    ) -> None:
        self.manifest = manifest
        self.naming = naming
        self.generation = uuid.uuid4().hex
        self.model = model
        self.complete = complete
        self.verified: list[int] = []
        """The chunks that a relay has, in order of arrival."""
        self.draining = False
        self.withdrawn = False
        self.readers = Readers(
            max(settings.max_readers, 0 if complete else _MIN_READERS_OF_A_RELAY), on_change
        )
        self._rank = rank
        self._retained_bytes = retained_bytes
        self._fingerprint = manifest.fingerprint
        self._settings = settings
        self._on_change = on_change
        self._withdrawing = threading.Lock()
        # One-sided reads cannot be seen, so the memory stays referenced until the engine is gone.
        self._pinned = list(extents)
        addresses = [extent.address for extent in extents]
        devices = [extent.device_index for extent in extents]
        self._descs = descs_by_type(zip(addresses, (e.nbytes for e in extents), devices, strict=True))
        with ExitStack() as undo:
            for descs in self._descs:
                undo.enter_context(stream.registered(descs))
            agents = [*map(undo.enter_context, self._start_engine(stream)), stream]
            described = {a.backend: a.get_local_agent_desc().backend_agent_desc.decode() for a in agents}
            self.placement = Placement(addresses=addresses, devices=devices, agents=described)
            self._undo = undo.pop_all()

    def _start_engine(self, stream: TransferAgent) -> Iterable[TransferAgent]:
        transport = self._settings.transport
        backends: list[str] = [] if transport in ("auto", "stream") else [transport]
        if transport == "auto" and rdma_devices() and not is_loopback(self._settings.advertised_host):
            backends = [backend for backend in ENGINES if is_installed(backend)]
        for backend in backends:
            try:
                with ExitStack() as undo:
                    agent = undo.enter_context(
                        create_agent(backend, replace(stream.config, use_listen_thread=False))
                    )
                    for descs in self._descs:
                        agent.register_memory(descs)
                    undo.pop_all()
                    return [agent]
            except TransferError as error:
                if transport != "auto":
                    raise
                logger.warning("rfork: not serving over %s: %s", backend, error)
        return []

    def offer(self) -> Offer:
        return Offer(
            identity=self.manifest.identity,
            content_names=self.naming.names,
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
        )

    def mark_complete(self) -> None:
        self.readers.limit = self._settings.max_readers
        self.complete = True
        self.naming.complete_in_background(self._on_change)
        self._on_change()

    def stop_admitting(self) -> None:
        self.draining = True
        self._on_change()

    def withdraw(self, drain_seconds: float = 0) -> bool:
        """Let readers finish for a while, then stop. Afterwards the memory may change. True if none was cut off."""
        self.stop_admitting()
        drained = self.readers.wait_until_gone(drain_seconds)
        with self._withdrawing:
            if not self.withdrawn:
                self.withdrawn = True
                self.readers.wait_until_gone(_NOTICE_SECONDS)
                self._undo.close()
                self._pinned.clear()
        return drained
