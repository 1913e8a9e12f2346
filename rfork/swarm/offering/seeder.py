"""All that one process offers and intends, and its announcement."""

import errno
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from pydantic import ValidationError

from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason, RforkError, first_problem, printable
from rfork.payload import Payload
from rfork.protocol.messages import MAX_FAILED_KEYS, MAX_LOADS, MAX_OFFERS, Intent, ReplicaState, Status
from rfork.report import MAX_RECENT_REPORTS, Report
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.offering.activity import Activity
from rfork.swarm.offering.metrics import Totals
from rfork.swarm.offering.publication import Publication, Readers
from rfork.swarm.transports import Transports
from rfork.transfer.stream import StreamAgent
from rfork.util.log import format_bytes, logger


@contextmanager
def seeding_failures_named() -> Iterator[None]:
    """Give any other exception a reason."""
    try:
        yield
    except RforkError:
        raise
    except ValidationError as error:
        detail = f"it cannot be described to peers: {first_problem(error)}"
        raise ForkError(Reason.UNSUPPORTED_MODEL, detail) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise ForkError(Reason.OUT_OF_DESCRIPTORS, "this process can open no more files") from error
        logger.warning("rfork: seeding failed", exc_info=True)
        reason = Reason.OUT_OF_MEMORY if isinstance(error, MemoryError) else Reason.SEEDING_FAILED
        raise ForkError(reason, repr(error)) from error


# A replica that is still loading has no inference to protect.
_MIN_READERS_OF_A_RELAY = 32
_STOPPED = "the seed was drained or stopped"
_TAKEN_BACK = "the weights were put to sleep, updated or dropped"


class Seeder:
    """A seeder holds all that one process offers and intends, which its routes serve."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        discovery: Mapping[str, Discovery],
        transports: Transports,
        stream: StreamAgent,
    ) -> None:
        self.url = url
        self.settings = settings
        self.publications: list[Publication] = []
        self.siblings: list[str | None] = []
        self.reports: deque[Report] = deque(maxlen=MAX_RECENT_REPORTS)
        self.totals = Totals()
        self.loads: list[Journal] = []
        """Those that have not ended."""
        self.origins: dict[str, Activity] = {}
        """Those in use, by identity key."""
        self.failed_keys: deque[str] = deque(maxlen=MAX_FAILED_KEYS)
        self.draining = False
        self.mirror = False
        self.takes_models = False
        self.no_updates: str | None = None
        self._replica: Callable[[], ReplicaState | None] = lambda: None
        self.drain_secret = uuid.uuid4().hex
        self.ready_when: Callable[[], bool] = lambda: any(p.complete for p in self.offered())
        self.on_introduction: Callable[[str], None] | None = None
        """Told the URL of a peer that offers files. It must not block."""
        self.admissions = transports.admissions
        self._discovery = discovery
        self._intents: dict[str, Intent] = {}
        self._is_announced = False
        self._lock = threading.RLock()
        self._transports = transports
        self._stream = stream

    @seeding_failures_named()
    def publish(self, payload: Payload, model: str, rank: int = 0, *, complete: bool = True) -> Publication:
        """Offer a payload, or, unless it is `complete`, its chunks as they arrive. It raises ForkError."""
        if complete and payload.missing.any():
            raise ForkError(Reason.INCOMPLETE, "some chunks were never filled")
        with self._lock:
            if self.draining:
                raise ForkError(Reason.WITHDRAWN, "this seed has been drained")
        limit = max(self.settings.max_readers, 0 if complete else _MIN_READERS_OF_A_RELAY)
        publication = Publication(payload, model, rank, Readers(limit, self._announce), self._announce)
        publication.open(payload, self._stream, self._transports)
        publication.complete = complete
        with self._lock:
            self.publications = [*(p for p in self.publications if not p.withdrawn), publication]
            drained_meanwhile = self.draining
        if drained_meanwhile:
            publication.withdraw()
        try:
            self._announce()
            if complete:
                payload.names.complete_in_background(self._announce)
        except Exception:
            publication.withdraw()  # The caller will take the memory to be its own.
            raise
        if complete:
            logger.info(
                "rfork: %s %s rank %d at %s over %s (%s, %s of it retained in host memory)",
                "offering" if publication.holds_files else "seeding",
                printable(model),
                rank,
                self.url,
                " and ".join(publication.placement.agents),
                format_bytes(payload.manifest.nbytes),
                format_bytes(payload.retained_bytes),
            )
        return publication

    def complete(self, publication: Publication) -> None:
        """Make a publication complete, now that all its chunks have arrived."""
        publication.readers.limit, publication.complete = self.settings.max_readers, True
        publication.names.complete_in_background(self._announce)
        self._announce()

    def offered(self, *, files: bool = False) -> list[Publication]:
        """Return the publications of weights, or those of `files`, that admit readers."""
        return [p for p in self.publications if not p.draining and p.holds_files == files]

    def is_ready(self) -> bool:
        """Return what `/readyz` says."""
        return not self.draining and self.ready_when()

    @property
    def sent_bytes(self) -> int:
        """Return the bytes that were sent over `stream`. An engine's reads cannot be seen."""
        return self._stream.sent_bytes

    def status(self) -> Status:
        """Return what peers are told."""
        # Intents first: a claim ends after its offer begins, so one of the two is always seen.
        intents = dict(self._intents)
        return Status(
            url=self.url,
            offers=[publication.offer() for publication in self.offered()],
            file_offers=[publication.offer() for publication in self.offered(files=True)[-MAX_OFFERS:]],
            siblings=self.siblings,
            intents=intents,
            idle_seconds={key: origin.idle_seconds() for key, origin in dict(self.origins).items()},
            failed=list(self.failed_keys),
            draining=self.draining,
            mirror=self.mirror,
            takes_models=self.takes_models,
            host=socket.gethostname(),
            loads=[journal.progress() for journal in self.loads[:MAX_LOADS]],
            replica=self._replica(),
            no_updates=self.no_updates,
        )

    def set_intent(self, key: str, intent: Intent | None) -> None:
        """Show this process's part in the election for an identity key."""
        before = self._intents.get(key)
        if intent is None:
            self._intents.pop(key, None)
        else:
            self._intents[key] = intent
        # A planner that comes back from an outage must learn who reads storage.
        if (before == "reading") != (intent == "reading"):
            self._announce()

    def show_replica(self, state: Callable[[], ReplicaState]) -> None:
        """Show this process as a replica's first rank, and be listed by the planner whatever it offers."""
        self._replica = state
        self._announce()

    def begin_load(self, journal: Journal) -> None:
        """Show a load in the status, and be listed by the planner although there may be nothing on offer."""
        self.loads.append(journal)
        self._announce()

    def report_on(self, publication: Publication, journal: Journal) -> None:
        """Have a load's report say that its payload is on offer, and later that it no longer is."""
        offer = publication.offer()
        journal.report.model_version = offer.model_version
        journal.offered(offer.layout, offer.bytes, offer.retained_bytes)
        publication.on_withdrawal = lambda: journal.withdrawn(_STOPPED if self.draining else _TAKEN_BACK)
        if publication.draining:
            publication.on_withdrawal()

    def record(self, report: Report) -> None:
        """Keep a finished load's report, for the commands and the metrics."""
        self.reports.append(report)
        self.totals.add(report)

    def withdraw_all(self, drain_seconds: float = 0) -> bool:
        """Withdraw every publication. It returns True if no reader was cut off."""
        deadline = time.monotonic() + drain_seconds
        publications = list(self.publications)
        for publication in publications:
            publication.stop_admitting()
        drained = [p.withdraw(max(0, deadline - time.monotonic())) for p in publications]
        self._transports.stop_idle_engines()
        return all(drained)

    def drain(self, timeout: float) -> bool:
        """Withdraw everything for good, once the present readers have finished or `timeout` has passed."""
        with self._lock:
            self.draining = True
            if self._is_announced:
                self._announce()
        return self.withdraw_all(timeout)

    def flush_announcements(self) -> None:
        """Wait until the planner has been told, or cannot be."""
        for method in self._discovery.values():
            method.flush()

    def _announce(self) -> None:
        with self._lock:  # Or an older status could overtake a newer one.
            status, self._is_announced = self.status(), True
            for method in self._discovery.values():
                method.announce(status)
