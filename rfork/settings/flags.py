"""Settings as command-line flags, and what else the commands share."""

import argparse
import logging
import re
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NoReturn

from rfork.errors import printable
from rfork.settings import Settings
from rfork.util.log import logger

# Keeps settings apart from a command's own arguments of the same name.
_PREFIX = "setting:"


class DaemonParser(argparse.ArgumentParser):
    """`DaemonParser` gives a bad flag one line, with no usage and no password."""

    def error(self, message: str) -> NoReturn:
        # argparse repeats what it does not understand, which may be a URL with a password.
        message = re.sub(r"://.*@", "://***@", message)
        self.exit(2, f"{self.prog}: {printable(message)}\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(parser.prog, version("rfork"))
        parser.exit()


def add_version(parser: argparse.ArgumentParser) -> None:
    """Give `parser` a `--version`. It is looked up only if asked for, as a checkout has none."""
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version"
    )


def seconds(text: str) -> float:
    """Parse a flag that is a duration."""
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("s"))) <= 86400:
            return value
    raise argparse.ArgumentTypeError("expected seconds, from 0 to 86400")


def log_to_stderr(prefix: str = "") -> None:
    """Send rfork's log to standard error, for a daemon, which has no other logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """Give `parser` a `--kebab-case` flag for each of these fields of Settings."""
    for name in names:
        field = Settings.model_fields[name]
        described = field.description or ""
        if field.default and isinstance(field.default, str | int | float):
            described += f" (default: {field.default})"
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(field.default, tuple):
            options["action"] = "append"
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            dest=_PREFIX + name,
            # Absent unless typed, so that the environment shows through.
            default=argparse.SUPPRESS,
            help=described.replace("%", "%%"),
            **options,
        )


def typed_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags."""
    return {
        key.removeprefix(_PREFIX): value for key, value in vars(arguments).items() if key.startswith(_PREFIX)
    }


def resolve_settings(arguments: argparse.Namespace, **fixed: Any) -> Settings:
    """Return the settings from `fixed`, then the flags, then the environment, in that order of precedence.

    It raises SettingsError.
    """
    return Settings.resolve(typed_settings(arguments) | fixed)
