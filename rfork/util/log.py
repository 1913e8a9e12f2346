"""The one logger, and byte counts as people read and type them. An engine's plugin routes the log into its own."""

import logging
import re

logger = logging.getLogger("rfork")


def format_bytes(count: float) -> str:
    """Return a size for people, such as `1.50 GiB`."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\d{1,2})?)\s*(?:([kmgtKMGT])(i?))?(B|bit|b)?(/s|ps)?")


def parse_bytes(text: str) -> float:
    """Parse a size or a rate, such as `500MB`, `1.5 GiB`, `2Gi`, `200Mbit/s` or a plain number, into bytes."""
    match = _AMOUNT.fullmatch(text.strip())
    if match is None:
        raise ValueError("expected a number of bytes, such as 500000000, 500MB, 2GiB or 200Mbit")
    number, prefix, binary, unit, per_second = match.groups()
    if unit == "b" and per_second != "ps":
        raise ValueError("`b` could be bits or bytes: write B or bit")
    scale: int = (1024 if binary else 1000) ** _PREFIXES[(prefix or "").lower()]
    return float(number) * scale / (8 if unit in ("bit", "b") else 1)
