"""`rfork explain`."""

import argparse
import os
import re
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rfork.cli.census import ACCESS_SETTINGS, take_census
from rfork.cli.narrative import compare, narrate
from rfork.cli.report_files import STANDARD_INPUT, NotAReport, read_reports
from rfork.cli.terminal import complain, say
from rfork.discovery.planner.client import Planner
from rfork.discovery.planner.routes import Declined
from rfork.errors import ForkError, SettingsError
from rfork.protocol.planner import MAX_REPORTS_A_PAGE, KeptReport
from rfork.report import Report
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings

SUMMARY = "Say where a replica got its weights and caches, where its start-up time went, and what to do."

_ADDRESS = re.compile(r"\w+://.*|[^/]+:\d+/?")
_LAST_BY_DEFAULT, _LAST_AT_MOST = 16, 1000
_LONGEST_PATTERN = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the arguments of `rfork explain`."""
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="REPORT.json|FOLDER|URL",
        help="a report (- is standard input), a folder of them, or a seed to ask for its recent loads "
        "(default: RFORK_REPORT_DIR, else the seeds on this host). With --planner: a pod or host, "
        "a seed's address, a model or a version, which may hold * and ?",
    )
    parser.add_argument(
        "--planner",
        nargs="?",
        const="",
        metavar="URL",
        help="ask the planner, which keeps the reports of pods that have gone (with no URL: RFORK_PLANNER)",
    )
    parser.add_argument(
        "--last",
        type=_count,
        metavar="N",
        help=f"only the last N loads (default: all, or {_LAST_BY_DEFAULT} for each target at a planner)",
    )
    parser.add_argument("--compare", action="store_true", help="draw the starts' timelines side by side")
    add_settings(parser, *ACCESS_SETTINGS, "stall_timeout")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _LAST_AT_MOST):
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {_LAST_AT_MOST}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    """Tell what happened in each load that the targets report, and give the exit status."""
    found = _from_files_and_seeds(arguments) if arguments.planner is None else _from_planner(arguments)
    found.reports.sort(key=lambda pair: pair[1].started_at)
    del found.reports[: -(arguments.last or len(found.reports))]
    if not arguments.compare:
        for number, (origin, report) in enumerate(found.reports):
            if number:
                say()
            narrate(report, origin)
    elif any(report.timeline for _, report in found.reports):
        compare([report for _, report in found.reports])
    elif found.reports:
        found.problems.append("no report has a timeline, which only an engine's start has: drop --compare")
    for problem in found.problems:
        complain(problem)
    return 1 if found.problems else 0


@dataclass
class _Found:
    reports: list[tuple[str, Report]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add_path(self, path: Path) -> None:
        is_folder = path != STANDARD_INPUT and os.path.isdir(path)  # noqa: PTH112 - Path's raises for a bad name
        for file in sorted(path.glob("*.json")) if is_folder else [path]:
            try:
                self.reports += [(str(file), report) for report in read_reports(file)]
            except NotAReport as error:
                self.problems.append(f"{file}: {error}")

    def add_seeds(self, settings: Settings) -> None:
        census = take_census(settings)
        self.reports += [(url, report) for url, seed in census.seeds.items() for report in seed.reports]
        self.problems += [f"{source}: {error}" for source, error in census.failures.items()]


def _from_files_and_seeds(arguments: argparse.Namespace) -> _Found:
    settings = resolve_settings(arguments)
    targets = arguments.targets or ([str(settings.report_dir)] if settings.report_dir else [])
    urls = [target for target in targets if _ADDRESS.fullmatch(target) and not os.path.lexists(target)]
    found = _Found()
    for target in targets:
        if target not in urls:
            found.add_path(Path(target))
    if urls or not targets:
        # With no URL and no planner, discovery looks on this host.
        found.add_seeds(resolve_settings(arguments, seeds=urls).model_copy(update={"planner": None}))
    if not found.reports and not found.problems:
        where = ", ".join(targets) or "the seeds on this host"
        found.problems.append(
            f"no reports from {where}. A report appears when a load ends; set `report_dir` to keep them, "
            "or ask a planner with --planner"
        )
    return found


def _from_planner(arguments: argparse.Namespace) -> _Found:
    settings = resolve_settings(arguments, planner=arguments.planner)
    if settings.planner is None:
        raise SettingsError("--planner needs a URL, unless RFORK_PLANNER is set")
    if not all(text.isprintable() and 0 < len(text) <= _LONGEST_PATTERN for text in arguments.targets):
        raise SettingsError(f"a target must be one line of 1 to {_LONGEST_PATTERN} characters")
    found, count = _Found(), arguments.last or _LAST_BY_DEFAULT
    by_id: dict[str, KeptReport] = {}
    for pattern in arguments.targets or ["*"]:
        try:
            with closing(Planner(settings)) as planner:
                # They come by their latest news, which for an old load may be that its seed has gone.
                recent = islice(planner.reports(pattern), count + MAX_REPORTS_A_PAGE)
                matches = sorted(recent, key=lambda kept: kept.report.started_at)[-count:]
        except ForkError as error:
            found.problems.append(error.detail if isinstance(error, Declined) else str(error))
            break
        by_id |= {kept.id: kept for kept in matches}
        if not matches:
            found.problems.append(
                f"the planner has no report of {pattern if arguments.targets else 'any load'}. "
                "It keeps those of a week, from replicas that have `planner` set, until its store restarts"
            )
    found.reports = [(f"the planner{f', for {k.url}' if k.url else ''}", k.report) for k in by_id.values()]
    return found
