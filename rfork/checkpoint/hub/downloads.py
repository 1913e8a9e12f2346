"""What huggingface_hub recorded of a file that it downloaded, and whether the file's times bear that out."""

import hashlib
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rfork.checkpoint.stamps import SECOND, Stamp, open_regular

COMMIT = re.compile("[0-9a-f]{40}")
SHA256 = re.compile("[0-9a-f]{64}")
# A download ends with a last write, a change of mode and a rename into its directory.
_WRITE_TO_RENAME = 10 * SECOND
_MAX_RECORD_BYTES = 1024


class Download(NamedTuple):
    """`Download` is the file of the Hub that a local file was downloaded as. It may have been edited since."""

    commit: str
    name: str
    """Within the repository."""
    etag: str
    own_directory: Path
    """Where rfork may keep notes beside the download."""
    is_untouched: bool = False
    """Whether its times show that nothing has changed it. Otherwise only its hash can."""

    @property
    def sha256(self) -> str | None:
        """Return the ETag, if it is the file's SHA-256."""
        return self.etag if SHA256.fullmatch(self.etag) else None

    def has_content(self, content: bytes) -> bool:
        """Return whether these are the Hub's bytes. A file outside Git LFS has Git's id as its ETag."""
        if self.sha256:
            return hashlib.sha256(content).hexdigest() == self.etag
        blob = b"blob %d\0%b" % (len(content), content)
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == self.etag


class Downloads:
    """`Downloads` looks files up in the Hub's cache and in `--local-dir` directories.

    Make one for each look at a checkpoint.
    """

    def __init__(self) -> None:
        self._link_times_in: dict[Path, dict[str, list[int]]] = {}

    def find(self, path: Path, stamp: Stamp) -> Download | None:
        """Return what was recorded when this file was downloaded, or None if it was not."""
        with suppress(OSError, ValueError):
            path = path.parent.resolve() / path.name
            for root in path.parents:
                name = str(path.relative_to(root))
                if root.parent.name == "snapshots" and COMMIT.fullmatch(root.name):
                    return self._in_cache(root, name, stamp)
                if (record := root / ".cache/huggingface/download" / f"{name}.metadata").is_file():
                    # Its times prove nothing: a second download renews the record of an edited file.
                    with open_regular(record) as file:
                        commit, etag, _ = file.read(_MAX_RECORD_BYTES).decode().split()
                    own = root / ".cache/huggingface/rfork"
                    return Download(commit, name, etag, own) if COMMIT.fullmatch(commit) else None
        return None

    def _in_cache(self, snapshot: Path, name: str, stamp: Stamp) -> Download | None:
        blob, links = (snapshot / name).readlink(), self._link_times(snapshot.parent)
        if blob.parent.name != "blobs":
            return None
        # A download makes its snapshot's directory, then the blob, then the first link to it. A copy of the cache
        # makes all blobs before all of `snapshots`, or after. Within the link's own tick, the order is unknown.
        begun = min([snapshot.parent.stat().st_mtime_ns, *map(min, links.values())])
        untouched = (
            begun <= stamp.ctime < min(links[blob.name])
            and stamp.ctime - stamp.mtime <= _WRITE_TO_RENAME
            and not stamp.is_made_up
        )
        return Download(snapshot.name, name, blob.name, snapshot.parents[1] / "rfork", untouched)

    def _link_times(self, snapshots: Path) -> dict[str, list[int]]:
        if snapshots not in self._link_times_in:
            times = defaultdict(list)
            for link in filter(Path.is_symlink, snapshots.rglob("*")):
                times[link.readlink().name].append(link.lstat().st_mtime_ns)
            self._link_times_in[snapshots] = times
        return self._link_times_in[snapshots]
