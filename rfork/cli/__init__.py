"""The operator commands."""


def main() -> int:
    """The `rfork` command."""
    # The daemons import this package for its flags alone.
    from rfork.cli.dispatch import run

    return run()
