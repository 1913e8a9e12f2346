"""What one check found."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """`Level` says how much a finding matters."""

    OK = "ok"
    NOTE = "note"
    """Absent or limited, but nothing that the settings ask for."""
    FAIL = "FAIL"


@dataclass(frozen=True)
class Finding:
    """`Finding` is one line of the doctor's report, with the fix if there is one."""

    level: Level
    subject: str
    text: str
    fix: str = ""


def fails_if(matters: bool) -> Level:
    """Return FAIL if the settings depend on what is missing, else NOTE."""
    return Level.FAIL if matters else Level.NOTE
