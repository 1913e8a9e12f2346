"""The folder that one user's rfork processes on one host share, and nobody else can read."""

import os
import stat
import tempfile
from pathlib import Path

from rfork.errors import ForkError, Reason


def private_folder() -> Path:
    """Made if need be. Raises ForkError."""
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
