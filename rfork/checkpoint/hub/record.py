"""What the Hub would say of a commit, kept beside its snapshot: its files, and the headers of its weights."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from rfork.checkpoint.locations import HubCommit
from rfork.util.files import write_atomically

_LISTING = "listing.json"


class ListedFile(BaseModel):
    """`ListedFile` is one file of a commit."""

    size: int | None
    sha256: str | None


class CommitRecord(BaseModel):
    """A record is what the Hub would say of a commit, kept beside its snapshot.

    Written last, so that its small files and its headers are there whenever it is.
    """

    version: Literal[1] = 1
    is_complete: bool
    """False if it lists only what an offline cache held."""
    files: dict[str, ListedFile]
    small_files: dict[str, str]
    """The SHA-256 of each."""

    @classmethod
    def read(cls, hub: HubCommit) -> Self | None:
        """Return the commit's record, or None if the cache has none that can be used."""
        with suppress(OSError, ValueError):
            return cls.model_validate_json((record_folder(hub) / _LISTING).read_bytes())
        return None

    def write(self, hub: HubCommit) -> None:
        """Save the record in the cache. It raises OSError."""
        write_atomically(record_folder(hub) / _LISTING, self.model_dump_json().encode())

    def is_at_hand(self, hub: HubCommit) -> bool:
        """Return whether that cache has all the small files."""
        return all((hub.snapshot / name).exists() for name in self.small_files)


def record_folder(hub: HubCommit) -> Path:
    """Outside the snapshot, every file of which counts as the model's."""
    return hub.snapshot.parents[1] / "rfork" / f"{hub.commit}-v1"


def header_path(hub: HubCommit, name: str) -> Path:
    """Return where the JSON header of a safetensors file is kept."""
    return record_folder(hub) / "headers" / f"{name}.json"


def recall_listing(hub: HubCommit, timeout: float) -> None:
    """Give a commit the listing of its record, if there is one."""
    if record := CommitRecord.read(HubCommit(hub.repository, hub.commit)):
        hub.is_listed_in_full = record.is_complete
        for name, file in record.files.items():
            hub.add(name, file.size, file.sha256, timeout)
