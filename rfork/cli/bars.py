"""Timelines as bars in the terminal: one, or several side by side."""

import sys
from collections.abc import Sequence

from rfork.cli.terminal import table
from rfork.report.timeline import Timeline

_ALL_BARS_WIDTH = 48


def draw(columns: Sequence[tuple[str, Timeline]], indent: str = "") -> None:
    """Each column has a title. All share one scale, and each bar begins where the one above it ends."""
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
