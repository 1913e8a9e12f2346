"""The report of one load: where its bytes came from, why, and how long each step took."""

import builtins
import json
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rfork.errors import printable
from rfork.report.progress import Bytes
from rfork.report.timeline import Timeline
from rfork.util.log import format_bytes

MAX_RECENT_REPORTS = 16

Occasion = Literal["start", "wake", "reload"]


class Attempt(BaseModel):
    """`Attempt` is a source that was passed over."""

    model_config = ConfigDict(frozen=True)

    source: str
    reason: str
    detail: str
    seconds: float = 0
    differences: dict[str, tuple[str | None, str | None]] = {}
    remedy: str = ""


class CacheOutcome(BaseModel):
    """`CacheOutcome` says where one set of files came from: compile caches, or a model's small files."""

    source: Literal["peer", "local", "origin", "off"]
    """`origin` means that this replica compiled or downloaded them."""
    reason: str | None = None
    detail: str = ""
    differences: dict[str, tuple[str | None, str | None]] = {}
    """The factors in which a peer's differ, each with this replica's value and then the peer's."""
    seconds: float = 0
    """For which the start was held up, waiting for a peer included."""
    bytes: Bytes = 0
    seeds: dict[str, Bytes] = {}
    entries: dict[str, int] = {}
    """How many were installed, for each cache."""


class Report(BaseModel):
    """`Report` says where one rank's weights came from, why, and how long each phase took."""

    version: Literal[1] = 1
    occasion: Occasion = "start"
    source: Literal["peer", "storage"]
    reason: str | None = None
    detail: str = ""
    remedy: str = ""
    transport: str | None = None
    path: str | None = None
    """What carried the most bytes of `transport`: `tcp`, `rdma`, `shared_memory` or `cuda_ipc`."""
    paths: dict[str, dict[str, int]] = {}
    """The bytes from peers, by transport and then by path."""
    layout: str | None = None
    bytes: Bytes = 0
    seconds: float = 0
    seeds: dict[str, Bytes] = {}
    phases: dict[str, float] = {}
    model: str = ""
    model_version: str = ""
    """Its `weights_version`, else its commit, else the start of a digest of its files."""
    rank: int = 0
    host: str = ""
    started_at: float = 0
    identity: dict[str, str | None] = {}
    attempts: list[Attempt] = []
    verified: bool = True
    storage_bytes: Bytes = 0
    """What this rank read from storage itself. Ranks that share the reading each read a part."""
    wasted_bytes: Bytes = 0
    retained_bytes: Bytes = 0
    not_seeding: Attempt | None = None
    failed: bool = False
    caches: dict[str, CacheOutcome] = {}
    timeline: Timeline | None = None
    unfinished: str | None = None
    """The phase that the load was in. Only a planner has reports of loads that have not ended."""

    def summary(self) -> str:
        """Return the log line."""
        subject = f"{printable(self.model)} rank {self.rank}"
        if self.occasion != "start":
            subject += f" on {self.occasion}"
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
        """Return the report as it is stored in `report_dir`."""
        return json.dumps(self.model_dump(mode="json"), indent=1).encode()


class RecentReports(BaseModel):
    """`RecentReports` is a seed's answer when it is asked for its loads."""

    reports: list[Report]
