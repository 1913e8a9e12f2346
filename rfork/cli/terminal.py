"""All that the commands print. Peers and reports supply much of it, so every line is made printable here."""

import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence

from rfork.errors import printable

_MAX_LINE = 4000
_MAX_CELL = 120


def say(line: str = "") -> None:
    """Print one line to standard output."""
    print(printable(line, _MAX_LINE))


def complain(line: str) -> None:
    """Print one line to standard error."""
    print(f"rfork: {printable(line, _MAX_LINE)}", file=sys.stderr)


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """A row may be shorter than the heading."""
    lines = [[printable(str(cell), _MAX_CELL) for cell in row] for row in (heading, *rows)]
    widths = [max(_width(line[i]) for line in lines if i < len(line)) for i in range(len(heading))]
    for line in lines:
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=False))
        say(indent + "  ".join(padded).rstrip())


def format_time(seconds: float) -> str:
    """A Unix time in ISO 8601, in UTC."""
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, ValueError, OSError):
        return "an unknown time"


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
