"""What one check found."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Absent or limited, but nothing that the settings ask for."""
    FAIL = "FAIL"


@dataclass(frozen=True)
class Finding:
    level: Level
    subject: str
    text: str
    fix: str = ""


def fails_if(matters: bool) -> Level:
    return Level.FAIL if matters else Level.NOTE
