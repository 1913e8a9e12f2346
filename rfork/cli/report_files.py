"""Reports as people bring them: copied out of a pod, saved by an editor, piped through PowerShell."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rfork.errors import RforkError, first_problem
from rfork.report import Report

STANDARD_INPUT = Path("-")
_MAX_BYTES = 16 << 20


class NotAReport(RforkError):
    """This error means that a file could not be read as a load report."""


def read_reports(path: Path) -> list[Report]:
    """Read a file that holds one report, or a seed's list of recent ones."""
    document = _parse(_read(path))
    listed = document.get("reports") if isinstance(document, dict) else None
    return [_as_report(item) for item in (listed if isinstance(listed, list) else [document])]


def _read(path: Path) -> bytes:
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise NotAReport(f"cannot read it: {error.strerror}") from error
    if len(raw) > _MAX_BYTES:
        raise NotAReport(f"not an rfork report: it is over {_MAX_BYTES >> 20} MiB")
    return raw


def _parse(raw: bytes) -> Any:
    try:
        return json.loads(raw)  # Given bytes, it detects UTF-16 and byte-order marks.
    except json.JSONDecodeError as error:
        raise NotAReport(
            f"not an rfork report: not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        ) from error
    except UnicodeDecodeError as error:
        raise NotAReport("not an rfork report: not UTF-8 or UTF-16 text") from error
    except (ValueError, RecursionError) as error:
        raise NotAReport("not an rfork report: a number is too long, or the nesting too deep") from error


def _as_report(document: Any) -> Report:
    if not isinstance(document, dict) or "source" not in document:
        raise NotAReport("not an rfork report: it has no `source`. Reports are the files in `report_dir`")
    version, newest = document.get("version"), Report.model_fields["version"].default
    if isinstance(version, int) and version > newest:
        raise NotAReport(f"the report has version {version}, and this rfork reads {newest}: upgrade rfork")
    try:
        return Report.model_validate(document)
    except ValidationError as error:
        raise NotAReport(f"not a valid rfork report: {first_problem(error)}") from None
