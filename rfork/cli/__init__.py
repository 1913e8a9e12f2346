"""The operator commands: from the command line to a command, and from its errors to an exit status."""

import argparse
import io
import os
import signal
import sys

from rfork.cli import doctor, drain, explain, models, rollback, status, update
from rfork.cli.terminal import complain
from rfork.errors import ForkError, SettingsError
from rfork.settings.flags import add_version

_COMMANDS = {
    "status": status,
    "explain": explain,
    "doctor": doctor,
    "drain": drain,
    "models": models,
    "update": update,
    "rollback": rollback,
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rfork",
        description="Inspect and operate rfork.",
        epilog="RFORK_* variables apply to every command.",
    )
    add_version(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviated, `--token SECRET` would pass for `--token-file`, and the error would print it.
        module.add_arguments(
            commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args()
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        problem = f"has no flag {flags[0]}" if flags else "was given an argument that it does not take"
        raise SettingsError(f"`{arguments.command}` {problem}: see `rfork {arguments.command} --help`")
    return arguments


def main() -> int:
    """Run the `rfork` command.

    Return 0 if all is well, 1 if it found or met a failure, and 2 for a bad flag or setting.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's name may hold letters that this terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        arguments = _parse()
        return int(_COMMANDS[arguments.command].run(arguments))
    except SettingsError as error:
        complain(str(error))
        return 2
    except ForkError as error:
        complain(error.detail)
        return 1
    except BrokenPipeError:
        # As in `rfork status | head`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
