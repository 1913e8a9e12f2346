"""Writing to a terminal: styles, tables, and timelines as bars."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from rfork.errors import printable
from rfork.report.timeline import Timeline

GOOD, BUSY, BAD = "green", "yellow", "red"

_MAX_LINE = 4000
_MAX_CELL = 120
_BAR_WIDTH = 20
# As in kubectl, a row is never cut or folded, so that a URL can be copied and grep finds a whole row.
_ANY_WIDTH = 100_000


def say(line: str = "") -> None:
    """Print one line to standard output."""
    print(printable(line, _MAX_LINE))


def complain(line: str) -> None:
    """Print one line to standard error."""
    print(f"rfork: {printable(line, _MAX_LINE)}", file=sys.stderr)


def styled(text: object, style: str = "", limit: int = _MAX_CELL) -> Text:
    """Return a table's cell, in a style. Neither the terminal nor rich finds a command in it."""
    return Text(printable(str(text), limit), style)


def sentence(text: str = "", style: str = "") -> Text:
    """Return a line between tables."""
    return styled(text, style, _MAX_LINE)


def bar(done: float, total: float) -> ProgressBar:
    """Return a cell that shows progress."""
    return ProgressBar(max(total, 1), done, _BAR_WIDTH, complete_style=BUSY, finished_style=GOOD)


def grid(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table for `show` or `live`. A cell is a `bar`, `styled`, or any value. A row may be short."""
    columns = (Column(styled(title), no_wrap=True) for title in heading)
    drawn = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text | ProgressBar) else styled(cell) for cell in row))
    return drawn


def show(*parts: RenderableType) -> None:
    """Print grids and sentences, in colour on a terminal."""
    console = _console(_ANY_WIDTH)
    with console.capture() as captured:
        console.print(*parts, sep="\n")
    for line in captured.get().splitlines():
        print(line.rstrip())


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print a `grid`."""
    show(Padding.indent(grid(heading, rows), len(indent)))


def can_redraw() -> bool:
    """Return whether standard output is a terminal on which `live` shows anything."""
    return _console().is_interactive


@contextmanager
def live() -> Iterator[Callable[[RenderableType], None]]:
    """Give a function that draws in place of what it drew before. The last stays. A pipe gets nothing."""
    if not can_redraw():
        yield lambda _: None
        return
    with Live(console=_console(), auto_refresh=False) as display:
        yield lambda drawing: display.update(_Cropped(drawing), refresh=True)


@dataclass
class _Cropped:
    """Loses its right edge on a narrow terminal, where a table would lose a part of every column."""

    drawing: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in console.render_lines(self.drawing, options.update_width(_ANY_WIDTH), pad=False):
            yield from Segment.adjust_line_length(line, options.max_width, pad=False)
            yield Segment.line()


def format_time(seconds: float) -> str:
    """Format a Unix time in ISO 8601, in UTC."""
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, ValueError, OSError):
        return "an unknown time"


def _console(width: int | None = None) -> Console:
    # With a height too, or rich takes a dumb terminal to be 80 wide whatever it is told.
    return Console(width=width, height=width, markup=False, emoji=False, highlight=False)


_ALL_BARS_WIDTH = 48


def draw(columns: Sequence[tuple[str, Timeline]], indent: str = "") -> None:
    """Draw timelines as bars, side by side.

    Each column has a title. All share one scale, and each bar begins where the one above it ends.
    """
    longest = max(sum(timeline.stages.values()) for _, timeline in columns)
    cells_a_second = max(_ALL_BARS_WIDTH // len(columns), 8) / max(longest, 1e-3)
    bars = [_bars(timeline, cells_a_second) for _, timeline in columns]
    names = _merged([list(timeline.stages) for _, timeline in columns])
    rows = [(name, *(column.get(name, "") for column in bars)) for name in names]
    totals = (f"{t.seconds:6.1f} s{'' if t.ready else ' so far, and not ready'}" for _, t in columns)
    table(("STAGE", *(title for title, _ in columns)), [*rows, ("total", *totals)], indent)


def _bars(timeline: Timeline, cells_a_second: float) -> dict[str, str]:
    block = "█" if "utf" in sys.stdout.encoding.lower() else "#"
    bars, elapsed = {}, 0.0
    for name, seconds in timeline.stages.items():
        first, last = round(elapsed * cells_a_second), round((elapsed + seconds) * cells_a_second)
        bars[name] = f"{seconds:6.1f} s {' ' * first}{block * (last - first)}"
        elapsed += seconds
    return bars


def _merged(orders: list[list[str]]) -> list[str]:
    """A start that compiled nothing lacks a stage, so the fullest list gives the order."""
    return list(dict.fromkeys(name for order in sorted(orders, key=len, reverse=True) for name in order))
