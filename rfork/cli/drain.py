"""`rfork drain`."""

import argparse

from rfork.cli.census import ACCESS_SETTINGS
from rfork.cli.terminal import complain, say
from rfork.discovery.local import drain_seeds, local_records
from rfork.flags import add_settings, resolve_settings, seconds
from rfork.protocol.messages import Drained

SUMMARY = "Withdraw this user's seeds on this host for good, once their readers have finished."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork drain`."""
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=20,  # With the closing, inside Kubernetes' default grace period of 30 s.
        metavar="SECONDS",
        help="how long readers may go on before they are cut off (default: %(default)s)",
    )
    add_settings(parser, *ACCESS_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    """Drain this user's seeds on this host, and give the exit status."""
    answers = drain_seeds(local_records(), resolve_settings(arguments).security, arguments.timeout)
    if not answers:
        say("No seeds of this user run on this host.")
    alive, failures = local_records(), []
    for record, answer in answers.items():
        if isinstance(answer, Drained) and answer.readers_finished:
            say(f"{record.url}: drained")
        elif isinstance(answer, Drained):
            failures.append(
                f"{record.url}: withdrawn, but readers were cut off after {arguments.timeout:g} s"
            )
        elif record not in alive:
            say(f"{record.url}: has stopped")
        else:
            failures.append(f"{record.url}: not drained: {answer}")
    for failure in failures:
        complain(failure)
    return 1 if failures else 0
