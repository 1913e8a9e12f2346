"""`rfork update` and `rfork rollback`."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict

from rfork.cli.census import ACCESS_SETTINGS
from rfork.cli.terminal import say, table
from rfork.errors import Reason, printable
from rfork.protocol.updates import UpdateProgress
from rfork.settings.flags import add_settings, resolve_settings, typed_settings
from rfork.updates.fleet import Aim, Fleet
from rfork.updates.rollout import Rollout, UpdateResult, order_for
from rfork.util.log import format_bytes

SUMMARY = "Move running replicas to a folder, a hub revision or a published version, with no restart."

_EVERY_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork update`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder or URI that the replicas see, OWNER/NAME[@REVISION] or NAME@VERSION",
    )
    parser.add_argument("--count", type=_count, metavar="N", help="update only N replicas, as a canary")
    parser.add_argument(
        "--weights-only",
        action="store_true",
        help="keep the running tokenizer, chat template and generation config, although the version's differ",
    )
    # Never from the environment: in a replica's container, that names the weights which it started with.
    parser.add_argument(
        "--weights-version", metavar="LABEL", help="the label to seed a stored checkpoint under"
    )
    add_aim(parser)


def add_aim(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags that `rfork rollback` has too."""
    parser.add_argument("--served-name", metavar="NAME", help="the replicas that serve this name")
    parser.add_argument(
        "--at-a-time", type=_count, metavar="N", help="update N replicas at a time, and stop at a failure"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would happen, and change nothing")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_settings(parser, "seeds", "planner", *ACCESS_SETTINGS, "stall_timeout", "wait_timeout")


def aim_of(arguments: argparse.Namespace) -> Aim:
    """Return what the flags of `add_aim`, and `--count`, say."""
    names_seeds, count = "seeds" in typed_settings(arguments), getattr(arguments, "count", None)
    return Aim(arguments.served_name, names_seeds, count, arguments.at_a_time, arguments.dry_run)


def run(arguments: argparse.Namespace) -> int:
    """Update the replicas, print each one's result, and give the exit status."""
    settings, aim = resolve_settings(arguments, weights_version=arguments.weights_version), aim_of(arguments)
    label = settings.weights_version if arguments.weights_version else None
    order = order_for(arguments.model, label, None, weights_only=arguments.weights_only)
    rollout = Rollout(Fleet.find(settings, aim), order, aim, ProgressLines())
    return report(rollout.run(rollout.choose()), arguments.json)


def report(results: list[UpdateResult], as_json: bool) -> int:
    """Print the results, and give the exit status."""
    if as_json:
        print(json.dumps({"version": 1, "replicas": list(map(asdict, results))}, indent=1))
    else:
        _show(results)
    is_for_nobody = all(result.state == "skipped" for result in results)
    return 0 if all(result.ok for result in results) and not is_for_nobody else 1


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError("expected a number of replicas, from 1")
    return int(text)


class ProgressLines:
    """`ProgressLines` prints a line on standard error when a replica moves on, and now and then while bytes move."""

    def __init__(self) -> None:
        self._states: Counter[str] = Counter()
        self._shown_at = 0.0

    def __call__(self, replicas: Mapping[str, UpdateProgress]) -> None:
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
    table(
        ("REPLICA", "SERVES", "RESULT", "SIZE", "FROM PEERS", "FROM STORAGE", "DRAIN", "PAUSE"),
        map(_row, results),
    )
    for result in results:
        if result.state == "failed":
            say(
                f"{result.url}: {UpdateProgress(state='failed', reason=result.reason, detail=result.detail).error}"
            )
        elif result.state == "skipped" and result.reason == Reason.CANNOT_UPDATE:
            say(f"{result.url}: skipped: {result.detail}")
        elif result.streamed:
            say(f"{result.url}: streamed during the pause: {result.detail}")


def _row(result: UpdateResult) -> tuple[object, ...]:
    replica = result.url, result.served_name or "-"
    if result.state in ("failed", "skipped"):
        return *replica, f"{result.state}: {result.reason}" if result.reason else result.state
    if result.state == "planned":
        return *replica, "would be updated", format_bytes(result.total_bytes)
    sizes = map(format_bytes, (result.total_bytes, result.peer_bytes, result.storage_bytes))
    return *replica, result.state, *sizes, f"{result.drain_seconds:.2f} s", f"{result.pause_seconds:.2f} s"
