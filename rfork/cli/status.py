"""`rfork status`."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rfork.cli.census import ACCESS_SETTINGS, Census, take_census
from rfork.cli.terminal import format_time, say, table
from rfork.flags import add_settings, resolve_settings
from rfork.log import format_bytes
from rfork.protocol.messages import Offer, Status
from rfork.report import Report

SUMMARY = "List models, seeds, readers and recent loads."

_MAX_FORKS_SHOWN = 20
_KEY_DIGITS = 12  # As in the metrics' `key` label.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork status`."""
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    add_settings(parser, "seeds", "planner", *ACCESS_SETTINGS, "stall_timeout")


def run(arguments: argparse.Namespace) -> int:
    """Print the models, seeds and loads that can be found, and give the exit status."""
    census = take_census(resolve_settings(arguments))
    if arguments.json:
        print(json.dumps(_as_json(census), indent=1))
    else:
        _show_models(census)
        _show_seeds(census)
        _show_versions(census)
        _show_loads(census)
        for source, error in census.failures.items():
            say()
            say(f"{source}: {error}")
    return 1 if census.failures else 0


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
            for source, error in census.failures.items()
        ],
    }


def _name(offer: Offer) -> tuple[str, int, str]:
    return offer.model, offer.rank, offer.identity.key[:_KEY_DIGITS]


def _show_models(census: Census) -> None:
    pools: dict[tuple[object, ...], list[Offer]] = defaultdict(list)
    offers = [offer for seed in census.seeds.values() for offer in seed.status.offers]
    for offer in sorted(offers, key=_name):
        pools[*_name(offer), offer.layout, format_bytes(offer.bytes)].append(offer)
    if pools:
        table(
            ("MODEL", "RANK", "KEY", "LAYOUT", "SIZE", "SEEDS", "LOADING", "READERS"),
            (
                (
                    *pool,
                    sum(offer.complete for offer in members),
                    sum(not offer.complete for offer in members),
                    sum(offer.readers for offer in members),
                )
                for pool, members in pools.items()
            ),
        )
        say()


def _show_seeds(census: Census) -> None:
    rows = [(url, *row) for url, seed in sorted(census.seeds.items()) for row in _seed_rows(seed.status)]
    rows += [(url, error.reason) for url, error in sorted(census.silent.items())]
    if rows:
        table(("SEED", "STATE", "MODEL", "RANK", "KEY", "READERS", "QUEUED", "RETAINED", "TRANSPORTS"), rows)
    else:
        say(f"No seeds found. Asked: {', '.join(census.sources)}.")


def _seed_rows(status: Status) -> Iterator[tuple[object, ...]]:
    for offer in status.offers:
        yield (
            "seeding" if offer.complete else "loading",
            *_name(offer),
            f"{offer.readers}/{offer.max_readers}",
            offer.queued,
            format_bytes(offer.retained_bytes),
            ",".join(offer.transports),
        )
    for key, intent in status.intents.items():
        yield "reading storage" if intent == "reading" else "electing", "-", "-", key[:_KEY_DIGITS]
    if not status.offers and not status.intents:
        yield ("drained" if status.draining else "no offer",)


def _show_versions(census: Census) -> None:
    rows = [
        (url, replica.version, (replica.digest or "-")[:_KEY_DIGITS], replica.updates, replica.failed_updates)
        for url, seed in sorted(census.seeds.items())
        if (replica := seed.status.replica)
    ]
    if rows:
        say()
        table(("REPLICA", "VERSION", "DIGEST", "UPDATES", "FAILED"), rows)


def _is_notable(report: Report) -> bool:
    return report.failed or report.reason is not None or report.not_seeding is not None


def _show_loads(census: Census) -> None:
    loads = [(url, report) for url, seed in census.seeds.items() for report in seed.reports]
    if not loads:
        return
    loads.sort(key=lambda load: load[1].started_at)
    # The one pod that read storage must not scroll away behind a hundred that forked.
    older, newest = loads[:-_MAX_FORKS_SHOWN], loads[-_MAX_FORKS_SHOWN:]
    shown = [load for load in older if _is_notable(load[1])] + newest
    say()
    table(
        ("LOADED AT", "HOST", "SEED", "MODEL", "RANK", "SOURCE", "SECONDS", "REASON"),
        (_load_row(url, report) for url, report in shown),
    )
    if len(shown) < len(loads):
        say(f"{len(loads) - len(shown)} earlier loads from peers are left out; --json has them.")
    if notable := [url for url, report in shown if _is_notable(report)]:
        say(f"For the whole story of a load: rfork explain {notable[-1]}")


def _load_row(url: str, report: Report) -> tuple[object, ...]:
    reasons = [report.reason, f"not seeding: {report.not_seeding.reason}" if report.not_seeding else None]
    return (
        format_time(report.started_at),
        report.host,
        url,
        report.model,
        report.rank,
        "failed" if report.failed else report.source,
        f"{report.seconds:.1f}",
        ", ".join(filter(None, reasons)) or "-",
    )
