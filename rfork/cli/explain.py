"""`rfork explain`."""

import argparse
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rfork.cli.census import ACCESS_SETTINGS, take_census
from rfork.cli.narrative import compare, narrate
from rfork.cli.report_files import STANDARD_INPUT, NotAReport, read_reports
from rfork.cli.terminal import complain, say
from rfork.flags import add_settings, resolve_settings
from rfork.report import Report
from rfork.settings import Settings

SUMMARY = "Say where a replica got its weights and caches, where its start-up time went, and what to do."

_ADDRESS = re.compile(r"\w+://.*|[^/]+:\d+/?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the arguments of `rfork explain`."""
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="REPORT.json|FOLDER|URL",
        help="a report (- is standard input), a folder of them, or a seed to ask for its recent loads "
        "(default: RFORK_REPORT_DIR, else the seeds on this host)",
    )
    parser.add_argument("--compare", action="store_true", help="draw the starts' timelines side by side")
    add_settings(parser, *ACCESS_SETTINGS, "stall_timeout")


def run(arguments: argparse.Namespace) -> int:
    """Tell what happened in each load that the targets report, and give the exit status."""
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
    found.reports.sort(key=lambda pair: pair[1].started_at)
    if not arguments.compare:
        for number, (origin, report) in enumerate(found.reports):
            if number:
                say()
            narrate(report, origin)
    elif any(report.timeline for _, report in found.reports):
        compare([report for _, report in found.reports])
    elif found.reports:
        found.problems.append("no report has a timeline, which only a start under vLLM has: drop --compare")
    if not found.reports and not found.problems:
        where = ", ".join(targets) or "the seeds on this host"
        found.problems.append(
            f"no reports from {where}. A report appears when a load ends; set `report_dir` to keep them"
        )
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
