"""The journal, which collects a load's report while the load runs, and the stopwatch that times its phases."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rfork.errors import ForkError, Reason, printable
from rfork.report import Attempt, Occasion, Report
from rfork.report.progress import Loading
from rfork.report.timeline import Timeline
from rfork.util.files import write_atomically
from rfork.util.log import logger


class Stopwatch:
    """A stopwatch divides time among activities that nest and overlap, so that the parts add up.

    Each moment counts once: for the activity begun last, on any thread, or else for the background.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._background: str | None = None
        self._running: dict[object, str] = {}
        self._counted_until = time.monotonic()
        self._lock = threading.Lock()

    def switch(self, background: str) -> None:
        """From now on, time in which no activity runs counts for this one."""
        with self._lock:
            self._count()
            self._background = background

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Run an activity."""
        with self._lock:
            self._count()
            self._running[token := object()] = name
        try:
            yield
        finally:
            with self._lock:
                self._count()
                del self._running[token]

    def read(self) -> dict[str, float]:
        """Return the seconds of each activity so far, in the order in which they first ran."""
        with self._lock:
            self._count()
            return dict(self._seconds)

    def current(self) -> str | None:
        """Return the activity for which this moment counts."""
        with self._lock:
            return self._current()

    def _current(self) -> str | None:
        return next(reversed(self._running.values()), self._background)

    def _count(self) -> None:
        now = time.monotonic()
        if (name := self._current()) is not None:
            self._seconds[name] = self._seconds.get(name, 0) + now - self._counted_until
        self._counted_until = now


# Seeds stop, sleep and hold other models, and weights are updated, in a cluster where all is well.
_ROUTINE = (
    *(Reason.NO_SEED, Reason.IDENTITY_MISMATCH, Reason.DISCOVERY_FAILED, Reason.UNREACHABLE),
    *(Reason.WITHDRAWN, Reason.INCOMPLETE),
)


class Journal:
    """`Journal` writes one load's report, from all of its threads. No decision reads that back."""

    is_kept = True
    """Whether the report is stored, and counted as a load."""
    origin_work = "reads storage"

    def __init__(self, model: str, rank: int = 0, occasion: Occasion = "start") -> None:
        self.model, self.rank = model, rank
        self.report = Report(
            source="peer",
            occasion=occasion,
            model=model,
            rank=rank,
            host=socket.gethostname(),
            started_at=time.time(),
        )
        self.timeline_of: Callable[[Report], Timeline | None] = lambda _: None
        """Gives the whole start so far, if this load is a part of one."""
        self.on_change: Callable[[str, Report], None] = lambda *_: None
        """Given the load's id and a copy of its report, whenever there is news. It must not block."""
        self._id = uuid.uuid4().hex
        self._expected_bytes = 0
        self._started = time.monotonic()
        self._lock = threading.RLock()
        self._stopwatch = Stopwatch()
        self._path: Path | None = None
        self._finished = False

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Return a context whose time counts for this phase.

        While phases nest, or overlap on several threads, time counts for the one begun last.
        """
        return self._stopwatch.timing(name)

    def seeks(self, identity: dict[str, str | None], model_version: str = "") -> None:
        """Record the fields that a seed must match."""
        self.report.identity, self.report.model_version = identity, model_version

    def expects(self, nbytes: int) -> None:
        """Record how much is about to come from peers."""
        self._expected_bytes = nbytes

    def progress(self) -> Loading:
        """Return how far the load has come."""
        with self._lock:
            report, total = self.report, self.report.bytes or self._expected_bytes
            return Loading(
                model=self.model[:4096],
                model_version=report.model_version,
                rank=self.rank,
                phase=self._stopwatch.current() or "other",
                seconds=self.elapsed,
                bytes=min(sum(report.seeds.values()) + report.storage_bytes, total),
                total_bytes=total,
            )

    def share_unfinished(self) -> None:
        """Tell `on_change` what has happened so far."""
        with self._lock:
            if not self._finished:
                phases, now = self._stopwatch.read(), self.progress()
                so_far = {"phases": phases, "seconds": now.seconds, "unfinished": now.phase}
                so_far["timeline"] = self.timeline_of(self.report.model_copy(update=so_far))
                self.on_change(self._id, self.report.model_copy(update=so_far, deep=True))

    def passed_over(self, source: str, error: ForkError, seconds: float = 0) -> None:
        """Record a source that was of no use."""
        with self._lock:
            if self._finished:
                return
            self.report.attempts.append(_attempt(source, error, seconds))
        expected = logger.info if self.is_kept and error.reason is not Reason.NO_SEED else logger.debug
        level = expected if error.reason in _ROUTINE else logger.warning
        level("rfork: passed over %s: %s", source, error)

    def received(self, seed: str, transport: str, count: int, path: str = "tcp") -> None:
        """Record bytes that a seed supplied."""
        with self._lock:
            self.report.seeds[seed] = self.report.seeds.get(seed, 0) + count
            paths = self.report.paths
            paths.setdefault(transport, {})[path] = paths.get(transport, {}).get(path, 0) + count
            self.report.transport = most = max(paths, key=lambda name: sum(paths[name].values()))
            self.report.path = max(paths[most], key=paths[most].__getitem__)

    def loaded(self, layout: str, nbytes: int, *, verified: bool = True) -> None:
        """Record what was taken from peers."""
        self.report.layout, self.report.bytes, self.report.verified = layout, nbytes, verified

    def absorb(self, parts: Iterable[Report], layout: str, nbytes: int, model_version: str) -> None:
        """Record a load that other loads have carried out."""
        report = self.report
        report.layout, report.bytes, report.model_version = layout, nbytes, model_version
        for part in parts:
            report.seeds |= part.seeds
            report.storage_bytes += part.storage_bytes
            report.attempts += part.attempts
            if part.seeds:
                report.transport, report.path, report.paths = part.transport, part.path, part.paths
            if part.source == "storage":
                report.source, report.reason, report.detail = part.source, part.reason, part.detail

    def offered(self, layout: str, nbytes: int, retained_bytes: int) -> None:
        """Record what is now on offer."""
        self.report.retained_bytes, self.report.not_seeding = retained_bytes, None
        if self.report.source == "storage":
            self.report.layout, self.report.bytes = layout, nbytes
        self._save()

    def took_from_storage(self, count: int) -> None:
        """Record bytes that this rank read from storage."""
        with self._lock:
            self.report.storage_bytes += count

    def wasted(self, count: int) -> None:
        """Record bytes that failed or did not verify."""
        with self._lock:
            self.report.wasted_bytes += count

    def read_storage(self, why: ForkError) -> None:
        """Record that the origin supplies the payload, and why."""
        self.report.source, self._expected_bytes = "storage", 0
        self._give_reason(why)
        if self.is_kept:
            logger.info("rfork: %s reads storage: %s", printable(self.report.model), why)

    def failed(self, error: BaseException) -> None:
        """Record what ended the load."""
        self.report.failed = True
        if isinstance(error, ForkError):
            self._give_reason(error)
        else:
            self.report.detail = f"{self.report.detail}; then {error!r}".removeprefix("; ")

    def _give_reason(self, why: ForkError) -> None:
        self.report.reason, self.report.detail, self.report.remedy = why.reason.value, why.detail, why.remedy

    def not_seeding(self, why: ForkError) -> None:
        """Record why the payload is not on offer."""
        self.report.not_seeding = _attempt("this replica", why, 0)
        was_asked_for = why.reason is Reason.WITHDRAWN or (
            self._finished and why.reason is Reason.WEIGHTS_CHANGED
        )
        level = logger.info if was_asked_for else logger.warning
        level("rfork: %s is not offered to peers: %s", printable(self.report.model), why)
        self._save()

    def withdrawn(self, detail: str) -> None:
        """Record that the payload is no longer on offer. Whoever withdraws it logs that."""
        self.report.not_seeding = _attempt("this replica", ForkError(Reason.WITHDRAWN, detail), 0)
        self._save()

    def finish(self, report_dir: Path | None, seconds: float | None = None) -> Report:
        """Log the report's line and write its file."""
        with self._lock:
            self._finished = True
        phases = self._stopwatch.read()
        self.report.seconds = max(self.elapsed if seconds is None else seconds, sum(phases.values()))
        self.report.phases = phases | {"other": self.report.seconds - sum(phases.values())}
        if not self.is_kept:
            return self.report
        expected = self.report.reason in (None, Reason.NO_SEED) and not self.report.failed
        (logger.info if expected else logger.warning)("rfork: %s", self.report.summary())
        if report_dir is not None:
            self._path = self._path or report_dir / _file_name(self.report)
        self.save_timeline()
        return self.report

    def save_timeline(self) -> None:
        """Bring the timeline up to date, and with it the file."""
        self.report.timeline = self.timeline_of(self.report)
        self._save()

    def _save(self) -> None:
        """A load has one file, which is replaced whole."""
        with self._lock:
            if self._finished:
                self.on_change(self._id, self.report.model_copy(deep=True))
        if self._path is None:
            return
        try:
            with self._lock:
                write_atomically(self._path, self.report.to_json())
        except OSError as error:
            directory = self._path.parent
            logger.warning(
                "rfork: cannot write the report into `report_dir` %s: %s", directory, error.strerror
            )

    @property
    def elapsed(self) -> float:
        """Return the seconds since the load began."""
        return time.monotonic() - self._started


class CacheJournal(Journal):
    """This journal is for a set of files, whose outcome is a part of its model's report."""

    is_kept = False
    origin_work = "compiles"


def _attempt(source: str, error: ForkError, seconds: float) -> Attempt:
    return Attempt(
        source=source,
        reason=error.reason.value,
        detail=printable(error.detail),
        seconds=seconds,
        differences=error.differences,
        remedy=error.remedy,
    )


def _file_name(report: Report) -> str:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(report.started_at))
    return f"{stamp}-{os.getpid()}-rank{report.rank}-{uuid.uuid4().hex[:8]}.json"
