"""The one logger. The vLLM plugin routes it into vLLM's output."""

import logging

logger = logging.getLogger("rfork")


def format_bytes(count: float) -> str:
    """A size for people, such as `1.50 GiB`."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"
