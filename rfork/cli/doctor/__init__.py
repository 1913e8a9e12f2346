"""`rfork doctor`."""

import argparse
import json
from collections.abc import Iterator

from rfork.cli.census import ACCESS_SETTINGS
from rfork.cli.doctor import configuration, engines, network, plugin, transfers, versions
from rfork.cli.doctor.finding import Finding, Level
from rfork.cli.terminal import say
from rfork.errors import SettingsError
from rfork.net.addresses import clean_url
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings

SUMMARY = "Check the installation, the settings and the network, and try a transfer on each transport."


def _json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the flags of `rfork doctor`."""
    parser.add_argument(
        "--model-loader-extra-config",
        dest="extra_config",
        type=_json_object,
        default={},
        metavar="JSON",
        help="check the settings that the engine is given; they win over the flags",
    )
    parser.add_argument("--no-transfers", action="store_true", help="skip the trial transfers")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="ADDRESS",
        help="read up to 256 MiB from this seed, in place of the transfers between two processes here",
    )
    add_settings(parser, "seeds", "planner", "transport", "nics", "host", "listen_port", "stall_timeout")
    add_settings(parser, *ACCESS_SETTINGS, "tls_cert", "tls_key")


def run(arguments: argparse.Namespace) -> int:
    """Print each check's finding, and give the exit status."""
    failures = 0
    for finding in _examine(arguments):
        say(f"{finding.level:<6}{finding.subject:<15}{finding.text}")
        if finding.fix:
            say(f"{'':<21}Fix: {finding.fix}")
        failures += finding.level is Level.FAIL
    say(f"Failures: {failures}." if failures else "No failures.")
    return 1 if failures else 0


def _examine(arguments: argparse.Namespace) -> Iterator[Finding]:
    yield from plugin.check()
    try:
        settings = resolve_settings(arguments, **arguments.extra_config)
        peers = [_address(peer, settings) for peer in arguments.peer]
    except SettingsError as error:
        yield Finding(Level.FAIL, "settings", str(error), "Correct it: the other checks need the settings.")
        return
    yield from engines.check(settings)
    yield from configuration.check(settings)
    yield from network.check(settings)
    yield from versions.check(settings)
    for peer in peers:
        yield from transfers.check_peer(settings, peer)
    if not (arguments.no_transfers or peers):
        yield from transfers.check(settings)


def _address(peer: str, settings: Settings) -> str:
    try:
        return clean_url(peer, scheme=settings.peer_scheme)
    except ValueError as error:
        raise SettingsError(f"bad --peer: {error}") from None
