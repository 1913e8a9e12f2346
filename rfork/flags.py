"""Settings as command-line flags."""

import argparse
from typing import Any

from rfork.settings import Settings

# Keeps settings apart from a command's own arguments of the same name.
_PREFIX = "setting:"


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


def resolve_settings(arguments: argparse.Namespace, **fixed: Any) -> Settings:
    """`fixed` over the flags over the environment. Raises SettingsError."""
    typed = {
        key.removeprefix(_PREFIX): value for key, value in vars(arguments).items() if key.startswith(_PREFIX)
    }
    return Settings.resolve(typed | fixed)
