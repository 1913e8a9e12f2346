"""`rfork status`."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

from rich.console import Group

from rfork.cli import fleet
from rfork.cli.census import ACCESS_SETTINGS, Census, SeedState, take_census
from rfork.cli.terminal import can_redraw, format_time, live, say, sentence, show
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings, seconds

SUMMARY = "List models and their versions, caches, seeds, who is loading, and recent loads."

_MAX_FORKS_SHOWN, _MAX_FORKS_WATCHED = 20, 8
_LEAST_INTERVAL = 0.1
# Each look waits for the slowest seed.
_WATCH_PATIENCE_SECONDS = 3
_PERCENT_A_LINE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork status`."""
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument(
        "-w",
        "--watch",
        action="store_true",
        help="go on until Ctrl-C. A pipe gets a line for each change, or with --json for each look",
    )
    parser.add_argument(
        "--interval", type=seconds, default=1, metavar="SECONDS", help="between looks (default: %(default)s)"
    )
    add_settings(parser, "seeds", "planner", *ACCESS_SETTINGS, "stall_timeout")


def run(arguments: argparse.Namespace) -> int:
    """Print the models, seeds and loads that can be found, and give the exit status."""
    settings = resolve_settings(arguments)
    if arguments.watch:
        _watch(settings, max(arguments.interval, _LEAST_INTERVAL), arguments.json)
    census = take_census(settings)
    if arguments.json:
        print(json.dumps(_as_json(census), indent=1))
    else:
        tables = (fleet.models, fleet.caches, fleet.loading, fleet.seeds, fleet.versions)
        sections = [*(table(census) for table in tables), fleet.loads(census, _MAX_FORKS_SHOWN)]
        show(*fleet.joined(*sections, fleet.problems(census)))
    return 1 if census.outages else 0


def _as_json(census: Census) -> dict[str, Any]:
    return {
        "version": 1,
        "seeds": [
            seed.status.model_dump(mode="json", exclude={"version"})
            | {"url": url, "reports": [report.model_dump(mode="json") for report in seed.reports]}
            for url, seed in census.seeds.items()
        ],
        "failures": [
            {"source": source, "reason": error.reason, "detail": error.detail}
            for source, error in census.outages.items()
        ],
        "not_listening": sorted(census.absent),
    }


def _watch(settings: Settings, interval: float, as_json: bool) -> NoReturn:
    if "stall_timeout" not in settings.model_fields_set:
        settings = settings.model_copy(update={"stall_timeout": _WATCH_PATIENCE_SECONDS})
    redraws, told = can_redraw() and not as_json, dict[str, str]()
    with live() if redraws else nullcontext() as draw:
        while True:
            census = take_census(settings)
            if draw:
                draw(_frame(census))
            elif as_json:
                print(json.dumps(_as_json(census)))
            else:
                told = _tell_changes(told, dict(_states(census)))
            time.sleep(interval)


def _frame(census: Census) -> Group:
    """What changes fastest comes early, since a short terminal cuts the end off."""
    title = f"{format_time(time.time())}  {len(census.seeds)} seeds  ({', '.join(census.sources)})"
    tables = (fleet.models, fleet.loading, fleet.problems, fleet.caches, fleet.versions)
    sections = [*(table(census) for table in tables), fleet.loads(census, _MAX_FORKS_WATCHED)]
    return Group(*fleet.joined([sentence(title, "bold")], *sections))


def _tell_changes(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    for subject in before | now:
        if (state := now.get(subject)) != before.get(subject):
            say(f"{format_time(time.time())}  {subject}  {state or 'gone'}")
    return now


def _states(census: Census) -> Iterator[tuple[str, str]]:
    """Each seed and discovery method, with what it is doing. Only a change that is news changes the words."""
    for source, found in census.sources.items():
        if isinstance(found, list):
            yield f"({source})", "watching"
    for source, error in census.outages.items():
        yield (
            f"({source})" if source in census.sources and source not in census.silent else source,
            error.reason,
        )
    for url, seed in census.seeds.items():
        yield url, "; ".join(_doings(seed)) or ("drained" if seed.status.draining else "no offer")


def _doings(seed: SeedState) -> Iterator[str]:
    for load in fleet.starts_of(seed):
        percent = 100 * load.bytes // max(load.total_bytes, 1) // _PERCENT_A_LINE * _PERCENT_A_LINE
        # Waiting is looking around again and again.
        phase = "waiting" if load.phase in ("discover", "wait", "other") else load.phase
        yield f"loading {load.model} rank {load.rank}: {phase}{f' {percent}%' if load.total_bytes else ''}"
    for offer in seed.status.offers:
        if offer.complete:
            version = f" version {offer.model_version}" if offer.model_version else ""
            yield f"seeding {offer.model}{version} rank {offer.rank}"
    for report in seed.reports[-1:]:
        yield f"{'failed' if report.failed else f'loaded from {report.source}'} in {report.seconds:.1f} s"
        if report.timeline and report.timeline.ready:
            yield f"ready after {report.timeline.seconds:.0f} s"
