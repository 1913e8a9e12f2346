"""`rfork update`."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict

from rfork.cli.census import ACCESS_SETTINGS
from rfork.cli.terminal import say, table
from rfork.errors import printable
from rfork.flags import add_settings, resolve_settings
from rfork.log import format_bytes
from rfork.protocol.updates import Progress
from rfork.updates.rollout import Rollout, UpdateResult

SUMMARY = "Move running replicas to a folder, a hub revision or a published version, with no restart."

_EVERY_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork update`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder or URI that the replicas see, OWNER/NAME[@REVISION] or NAME@VERSION",
    )
    parser.add_argument(
        "--at-a-time", type=_count, metavar="N", help="update N replicas at a time, and stop at a failure"
    )
    # Never from the environment: in a replica's container, that names the weights which it started with.
    parser.add_argument(
        "--weights-version", metavar="LABEL", help="the label to seed a stored checkpoint under"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_settings(parser, "seeds", "planner", *ACCESS_SETTINGS, "stall_timeout", "wait_timeout")


def run(arguments: argparse.Namespace) -> int:
    """Update the replicas, print each one's result, and give the exit status."""
    settings = resolve_settings(arguments, weights_version=arguments.weights_version)
    label = settings.weights_version if arguments.weights_version else None
    results = Rollout(arguments.model, settings, label, _ProgressLines()).run(arguments.at_a_time)
    if arguments.json:
        print(json.dumps({"version": 1, "replicas": list(map(asdict, results))}, indent=1))
    else:
        _show(results)
    return 0 if all(result.ok for result in results) else 1


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError("expected a number of replicas, from 1")
    return int(text)


class _ProgressLines:
    """One on standard error when a replica moves on, and now and then while bytes move."""

    def __init__(self) -> None:
        self._states: Counter[str] = Counter()
        self._shown_at = 0.0

    def __call__(self, replicas: Mapping[str, Progress]) -> None:
        states = Counter[str](progress.state for progress in replicas.values())
        if states == self._states and time.monotonic() - self._shown_at < _EVERY_SECONDS:
            return
        self._states, self._shown_at = states, time.monotonic()
        line = ", ".join(f"{count} {state}" for state, count in states.items())
        staging = [progress for progress in replicas.values() if progress.state == "staging"]
        if total := sum(progress.total_bytes for progress in staging):
            line += f" ({100 * sum(progress.ready_bytes for progress in staging) // total}% of the bytes)"
        print(printable(line), file=sys.stderr)


def _show(results: list[UpdateResult]) -> None:
    table(("REPLICA", "RESULT", "SIZE", "FROM PEERS", "FROM STORAGE", "DRAIN", "PAUSE"), map(_row, results))
    for result in results:
        if result.state == "failed":
            say(f"{result.url}: {Progress(state='failed', reason=result.reason, detail=result.detail).error}")
        elif result.streamed:
            say(f"{result.url}: streamed during the pause: {result.detail}")


def _row(result: UpdateResult) -> tuple[object, ...]:
    if result.state in ("failed", "skipped"):
        return result.url, f"{result.state}: {result.reason}"
    sizes = map(format_bytes, (result.total_bytes, result.peer_bytes, result.storage_bytes))
    return result.url, result.state, *sizes, f"{result.drain_seconds:.2f} s", f"{result.pause_seconds:.2f} s"
