"""The reports of recent loads, which outlast the processes that made them."""

import asyncio
import json
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from fastapi import HTTPException

from rfork.protocol.planner import MAX_REPORT_BYTES, KeptReport, ReportQuery
from seed_server.planner.store import PlannerStore

KEPT_SECONDS = 7 * 86400
_SCAN_PAGE = 32
_SCAN_PAUSE = 0.002
# A search that finds little still answers soon, and says where to go on.
_PAGES_AN_ANSWER = 32


class Reports:
    """`Reports` keeps one report for each recent load. When the store is full, the oldest go."""

    def __init__(self, store: PlannerStore) -> None:
        self._store = store

    async def keep(self, kept: KeptReport) -> None:
        """Keep a report in place of that load's last one. It raises ValidationError or HTTPException."""
        record = kept.model_dump_json()
        if len(record.encode()) > MAX_REPORT_BYTES:  # With its defaults filled in.
            raise HTTPException(413, f"the report is over the limit of {MAX_REPORT_BYTES} bytes")
        KeptReport.model_validate_json(record)  # NaN comes out as null, and would spoil every answer.
        await self._store.keep_report(kept.id, record, KEPT_SECONDS)

    async def page(self, query: ReportQuery) -> str:
        """Return a `ReportPage` as JSON. The records go out as they are, with any fields that a newer planner kept."""
        found: list[str] = []
        before = query.before
        for _ in range(_PAGES_AN_ANSWER):
            page = await self._store.reports(before, _SCAN_PAGE)
            for before, record in page:
                if _matches(record, query.of):
                    found.append(record)
                if len(found) == query.limit:
                    return _as_page(found, before)
            if len(page) < _SCAN_PAGE:
                return _as_page(found, None)
            await asyncio.sleep(_SCAN_PAUSE)  # Look-ups go first.
        return _as_page(found, before)


def _matches(record: str, pattern: str) -> bool:
    kept = json.loads(record)
    if kept["version"] != 1:
        return False
    report, url = kept["report"], urlsplit(kept["url"] or "")
    names = (
        report["host"],
        report["model"],
        report["model_version"],
        url.geturl(),
        url.netloc,
        url.hostname or "",
    )
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _as_page(records: list[str], before: int | None) -> str:
    return f'{{"reports":[{",".join(records)}],"before":{json.dumps(before)}}}'
