"""Writing files that other processes read."""

import tempfile
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace a file, so that a reader sees the old content or the new. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a directory of its own, since a temporary file would not get the user's umask.
    with tempfile.TemporaryDirectory(prefix=".rfork-", dir=path.parent) as directory:
        (draft := Path(directory, "draft")).write_bytes(content)
        draft.replace(path)
