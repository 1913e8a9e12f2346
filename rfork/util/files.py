"""Files that other processes read: writing one whole, and the directory that only this user's processes share."""

import os
import stat
import tempfile
from pathlib import Path

from rfork.errors import ForkError, Reason


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    """Create or replace a file, so that a reader sees the old content or the new. It raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a directory of its own, since a temporary file would not get the user's umask.
    with tempfile.TemporaryDirectory(prefix=".rfork-", dir=path.parent) as directory:
        with (draft := Path(directory, "draft")).open("wb") as file:
            file.writelines(pieces)
        draft.replace(path)


def private_folder() -> Path:
    """Made if need be. It raises ForkError."""
    try:
        folder = Path(tempfile.gettempdir(), f"rfork-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
    except OSError as error:
        raise ForkError(
            Reason.DISCOVERY_FAILED, f"no writable temporary folder (set TMPDIR): {error}"
        ) from error
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise ForkError(
            Reason.DISCOVERY_FAILED, f"{folder} is not private to this user: remove it or set TMPDIR"
        )
    return folder
