"""What one load did, and the journal that collects it on the way."""

import builtins
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rfork.errors import ForkError, Reason, printable
from rfork.log import format_bytes, logger
from rfork.stopwatch import Stopwatch
from rfork.timeline import Timeline

MAX_RECENT_REPORTS = 16
_MAX_ATTEMPTS = 64
# Being told that there is nothing for us explains less than a transfer that broke.
_LEAST_TELLING = (Reason.NO_SEED, Reason.IDENTITY_MISMATCH, Reason.DISCOVERY_FAILED, Reason.UNREACHABLE)


class Attempt(BaseModel):
    """A source that was passed over."""

    model_config = ConfigDict(frozen=True)

    source: str
    reason: str
    detail: str
    seconds: float = 0
    differences: dict[str, tuple[str | None, str | None]] = {}


class CacheOutcome(BaseModel):
    """Where one set of files came from: compile caches, or a model's small files."""

    source: Literal["peer", "local", "origin", "off"]
    """`origin` means that this replica compiled or downloaded them."""
    reason: str | None = None
    detail: str = ""
    seconds: float = 0
    """For which the start was held up, waiting for a peer included."""
    bytes: int = 0
    seeds: dict[str, int] = {}
    entries: dict[str, int] = {}
    """How many were installed, for each cache."""


class Report(BaseModel):
    """Where one rank's weights came from, why, and how long each phase took."""

    version: Literal[1] = 1
    source: Literal["peer", "storage"]
    reason: str | None = None
    detail: str = ""
    transport: str | None = None
    path: str | None = None
    """What carried the most bytes of `transport`: `tcp`, `rdma`, `shared_memory` or `cuda_ipc`."""
    paths: dict[str, dict[str, int]] = {}
    """The bytes from peers, by transport and then by path."""
    layout: str | None = None
    bytes: int = 0
    seconds: float = 0
    seeds: dict[str, int] = {}
    phases: dict[str, float] = {}
    model: str = ""
    rank: int = 0
    host: str = ""
    started_at: float = 0
    identity: dict[str, str | None] = {}
    attempts: list[Attempt] = []
    verified: bool = True
    storage_bytes: int = 0
    """What this rank read from storage itself. Ranks that share the reading each read a part."""
    wasted_bytes: int = 0
    retained_bytes: int = 0
    not_seeding: Attempt | None = None
    failed: bool = False
    caches: dict[str, CacheOutcome] = {}
    timeline: Timeline | None = None

    def summary(self) -> str:
        """The log line."""
        subject = f"{printable(self.model)} rank {self.rank}"
        if self.failed:
            return f"{subject} failed: reason={self.reason} ({printable(self.detail)})"
        if self.source == "storage":
            return (
                f"{subject} source=storage reason={self.reason} seconds={self.seconds:.2f} "
                f"({printable(self.detail)})"
            )
        rate = self.bytes / max(self.phases.get("transfer", self.seconds), 1e-9) / (1 << 30)
        return (
            f"{subject} source=peer transport={self.transport} layout={self.layout} bytes={self.bytes} "
            f"seconds={self.seconds:.2f} path={self.path} ({format_bytes(self.bytes)} moved at {rate:.2f} GiB/s "
            f"from {', '.join(self.seeds)})"
        )

    def to_json(self) -> builtins.bytes:
        """As it is stored in `report_dir`."""
        return json.dumps(self.model_dump(mode="json"), indent=1).encode()


class RecentReports(BaseModel):
    """A seed's answer when it is asked for its loads."""

    reports: list[Report]


class Journal:
    """Writes one load's report, from all of its threads. No decision reads that back."""

    is_kept = True
    """Whether the report is stored, and counted as a load."""
    origin_work = "reads storage"

    def __init__(self, model: str, rank: int = 0) -> None:
        self.model, self.rank = model, rank
        self.report = Report(
            source="peer", model=model, rank=rank, host=socket.gethostname(), started_at=time.time()
        )
        self.timeline_of: Callable[[Report], Timeline | None] = lambda _: None
        """Gives the whole start so far, if this load is a part of one."""
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._stopwatch = Stopwatch()
        self._path: Path | None = None
        self._failures: dict[tuple[str, Reason], ForkError] = {}
        self._finished = False

    def phase(self, name: str) -> AbstractContextManager[None]:
        """While phases nest, or overlap on several threads, time counts for the one begun last."""
        return self._stopwatch.timing(name)

    def seeks(self, identity: dict[str, str | None]) -> None:
        """Record the fields that a seed must match."""
        self.report.identity = identity

    def passed_over(self, source: str, error: ForkError, seconds: float = 0) -> None:
        """Record a source that was of no use, once for each reason."""
        with self._lock:
            if self._finished or (source, error.reason) in self._failures:
                return
            if len(self._failures) >= _MAX_ATTEMPTS and error.reason in _LEAST_TELLING:
                return
            self._failures[source, error.reason] = error.detached()
            self.report.attempts.append(_attempt(source, error, seconds))
        expected = logger.info if self.is_kept else logger.debug
        level = expected if error.reason in _LEAST_TELLING else logger.warning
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

    def refused(self, error: ForkError) -> None:
        """Record that the bytes which arrived were of no use."""
        self.passed_over(", ".join(self.report.seeds), error)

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

    def main_failure(self) -> ForkError:
        """The failure that best explains why no peer supplied the weights."""
        with self._lock:
            failures = [(source, error) for (source, _), error in self._failures.items()]
        if not failures:
            return ForkError(Reason.NO_SEED, "no seed offers these weights")
        source, error = max(failures, key=lambda failure: _weight(failure[1]))
        return ForkError(error.reason, f"{source}: {error.detail}", error.differences)

    def read_storage(self, why: ForkError) -> None:
        """Record that the origin supplies the payload, and why."""
        self.report.source = "storage"
        self.report.reason, self.report.detail = why.reason.value, why.detail
        if self.is_kept:
            logger.info("rfork: %s reads storage: %s", printable(self.report.model), why)

    def failed(self, error: BaseException) -> None:
        """Record what ended the load."""
        self.report.failed = True
        if isinstance(error, ForkError):
            self.report.reason, self.report.detail = error.reason.value, error.detail
        else:
            self.report.detail = f"{self.report.detail}; then {error!r}".removeprefix("; ")

    def not_seeding(self, why: ForkError) -> None:
        """Record why the payload is not on offer."""
        self.report.not_seeding = _attempt("this replica", why, 0)
        logger.warning("rfork: %s is not offered to peers: %s", printable(self.report.model), why)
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
        if self._path is None:
            return
        folder, unfinished = self._path.parent, self._path.with_suffix(".tmp")
        try:
            with self._lock:
                folder.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(self.report.to_json())
                unfinished.replace(self._path)
        except OSError as error:
            logger.warning("rfork: cannot write the report into `report_dir` %s: %s", folder, error.strerror)

    @property
    def elapsed(self) -> float:
        """Seconds since the load began."""
        return time.monotonic() - self._started


class CacheJournal(Journal):
    """For a set of files, whose outcome is a part of its model's report."""

    is_kept = False
    origin_work = "compiles"

    def miss(self) -> ForkError:
        """Why no peer supplied the set."""
        failure = self.main_failure()
        if failure.reason is Reason.IDENTITY_MISMATCH and "cache_key" in failure.differences:
            return ForkError(Reason.NO_CACHE_KEY, "a peer has them, but signs with another cache key")
        if failure.reason is Reason.NO_SEED or "files" in failure.differences:
            return ForkError(Reason.NO_SEED, "no peer has them")
        return failure


def _weight(error: ForkError) -> tuple[int, int]:
    if error.reason not in _LEAST_TELLING:
        return len(_LEAST_TELLING) + (error.reason is Reason.WAIT_TIMEOUT), 0
    return _LEAST_TELLING.index(error.reason), -len(error.differences)


def _attempt(source: str, error: ForkError, seconds: float) -> Attempt:
    return Attempt(
        source=source,
        reason=error.reason.value,
        detail=printable(error.detail),
        seconds=seconds,
        differences=error.differences,
    )


def _file_name(report: Report) -> str:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(report.started_at))
    return f"{stamp}-{os.getpid()}-rank{report.rank}-{uuid.uuid4().hex[:8]}.json"
