"""A process's presence among its peers: two ports, its publications, and their announcement."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from rfork.discovery import Discovery
from rfork.discovery.local import Record, Registration
from rfork.errors import ForkError, Reason, SettingsError, printable
from rfork.log import format_bytes, logger
from rfork.net.addresses import join_host_port, listen
from rfork.net.server import HttpServer
from rfork.payload.identity import ContentNames
from rfork.payload.names import OfferedNames
from rfork.protocol.messages import Intent, Status
from rfork.report import MAX_RECENT_REPORTS, Report
from rfork.settings import Settings
from rfork.swarm.offering.metrics import Totals
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.routes import create_app
from rfork.transfer import AgentConfig
from rfork.transfer.stream import StreamAgent
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest

PORTS_A_RANK = 2


class Seeder:
    def __init__(self, settings: Settings, discovery: Mapping[str, Discovery], port_slot: int = 0) -> None:
        """With `listen_port` set, HTTP takes `listen_port + 2 * port_slot` and stream the next port."""
        self.settings = settings
        self.publications: list[Publication] = []
        self.siblings: list[str | None] = []
        self.reports: deque[Report] = deque(maxlen=MAX_RECENT_REPORTS)
        self.totals = Totals()
        self.draining = False
        self.mirror = False
        self.drain_secret = uuid.uuid4().hex
        self.ready_when: Callable[[], bool] = lambda: any(p.complete for p in self.offered())
        self._discovery = discovery
        self._intents: dict[str, Intent] = {}
        self._lock = threading.RLock()
        host, security = settings.checked_bind_host(), settings.security
        port = settings.listen_port and settings.listen_port + PORTS_A_RANK * port_slot
        if port + PORTS_A_RANK > 1 << 16:
            raise SettingsError(
                f"`listen_port` {settings.listen_port} leaves no room for this instance's ranks"
            )
        with ExitStack() as undo:
            try:
                listener = undo.enter_context(listen(host, port))
            except OSError as error:
                raise ForkError(
                    Reason.CANNOT_LISTEN, f"cannot listen on {host} port {port}: {error}"
                ) from error
            self.url = (
                f"{security.scheme}://{join_host_port(settings.advertised_host, listener.getsockname()[1])}"
            )
            config = AgentConfig(
                name=self.url,
                use_listen_thread=True,
                host=settings.advertised_host,
                bind_host=host,
                port=port and port + 1,
                timeout=settings.stall_timeout,
                max_rate=settings.max_rate,
                security=security,
            )
            self._stream = undo.enter_context(StreamAgent(config))
            undo.callback(HttpServer(create_app(self), listener, security).close)
            try:
                undo.callback(Registration(Record(url=self.url, drain_secret=self.drain_secret)).close)
            except ForkError as error:
                logger.warning(
                    "rfork: peers and commands on this host will not find this seed: %s", error.detail
                )
            self._undo = undo.pop_all()

    def publish(
        self,
        manifest: Manifest,
        extents: Sequence[Extent],
        *,
        model: str,
        rank: int = 0,
        complete: bool = True,
        retained_bytes: int = 0,
        naming: OfferedNames | None = None,
    ) -> Publication:
        with self._lock:
            if self.draining:
                raise ForkError(Reason.WITHDRAWN, "this seed has been drained")
        publication = Publication(
            manifest,
            extents,
            self._stream,
            self.settings,
            self._announce,
            model=model,
            rank=rank,
            complete=complete,
            retained_bytes=retained_bytes,
            naming=naming or OfferedNames(ContentNames()),
        )
        with self._lock:
            self.publications = [*(p for p in self.publications if not p.withdrawn), publication]
            drained_meanwhile = self.draining
        if drained_meanwhile:
            publication.withdraw()
        self._announce()
        if complete:
            publication.naming.complete_in_background(self._announce)
            logger.info(
                "rfork: seeding %s rank %d at %s over %s (%s, %s of it retained in host memory)",
                printable(model),
                rank,
                self.url,
                " and ".join(publication.placement.agents),
                format_bytes(manifest.nbytes),
                format_bytes(retained_bytes),
            )
        return publication

    def offered(self) -> list[Publication]:
        return [publication for publication in self.publications if not publication.draining]

    def is_ready(self) -> bool:
        return not self.draining and self.ready_when()

    @property
    def sent_bytes(self) -> int:
        return self._stream.sent_bytes

    def status(self) -> Status:
        # Intents first: a claim ends after its offer begins, so one of the two is always seen.
        intents = dict(self._intents)
        offers = [publication.offer() for publication in self.offered()]
        return Status(
            url=self.url,
            offers=offers,
            siblings=self.siblings,
            intents=intents,
            draining=self.draining,
            mirror=self.mirror,
        )

    def set_intent(self, key: str, intent: Intent | None) -> None:
        before = self._intents.get(key)
        if intent is None:
            self._intents.pop(key, None)
        else:
            self._intents[key] = intent
        # A planner that comes back from an outage must learn who reads storage.
        if (before == "reading") != (intent == "reading"):
            self._announce()

    def record(self, report: Report) -> None:
        self.reports.append(report)
        self.totals.add(report)

    def withdraw_all(self, drain_seconds: float = 0) -> bool:
        """True if no reader was cut off."""
        deadline = time.monotonic() + drain_seconds
        publications = self.publications
        for publication in publications:
            publication.stop_admitting()
        return all([p.withdraw(max(0, deadline - time.monotonic())) for p in publications])  # noqa: C419

    def drain(self, timeout: float) -> bool:
        """Withdraw everything for good, once the present readers have finished or `timeout` has passed."""
        with self._lock:
            self.draining = True
        return self.withdraw_all(timeout)

    def close(self, drain_seconds: float = 0) -> None:
        self.drain(drain_seconds)
        self._undo.close()

    def flush_announcements(self) -> None:
        for way in self._discovery.values():
            way.flush()

    def _announce(self) -> None:
        with self._lock:  # Or an older status could overtake a newer one.
            status = self.status()
            for way in self._discovery.values():
                way.announce(status)
