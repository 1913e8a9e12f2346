"""What huggingface_hub recorded of a file that it downloaded, believed only while the file is untouched."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rfork.checkpoint.stamps import SECOND, Stamp

COMMIT = re.compile("[0-9a-f]{40}")
SHA256 = re.compile("[0-9a-f]{64}")
# A download ends with a last write, a change of mode and a rename into its folder.
_WRITE_TO_RENAME = 10 * SECOND
_WITHIN_A_RENAME = SECOND // 50


class Download(NamedTuple):
    """The file of the hub that a local file is."""

    commit: str
    name: str
    """Within the repository."""
    etag: str

    @property
    def sha256(self) -> str | None:
        """The ETag, if it is the file's SHA-256."""
        return self.etag if SHA256.fullmatch(self.etag) else None


class Downloads:
    """Looks files up in the hub's cache and in `--local-dir` folders. Make one for each look at a checkpoint."""

    def __init__(self) -> None:
        self._agents: dict[Path, dict[str, list[int]]] = {}

    def find(self, path: Path, stamp: Stamp) -> Download | None:
        """None for a file that was not downloaded, or may have been changed or copied since."""
        if stamp.is_made_up or stamp.ctime - stamp.mtime > _WRITE_TO_RENAME:
            return None
        with suppress(OSError, ValueError):
            path = path.parent.resolve() / path.name
            for root in path.parents:
                name = str(path.relative_to(root))
                if root.parent.name == "snapshots" and COMMIT.fullmatch(root.name):
                    return self._in_cache(root, name, stamp)
                if (record := root / ".cache/huggingface/download" / f"{name}.metadata").is_file():
                    return _in_local_dir(root, name, record, stamp)
        return None

    def _in_cache(self, snapshot: Path, name: str, stamp: Stamp) -> Download | None:
        blob, links = (snapshot / name).readlink(), self._link_times(snapshot.parent)
        # A download makes its snapshot's folder, then the blob, then the first link to it. A copy of the cache
        # makes all blobs before all of `snapshots`, or after.
        begun = min([snapshot.parent.stat().st_mtime_ns, *map(min, links.values())])
        untouched = begun <= stamp.ctime <= min(links[blob.name])
        return Download(snapshot.name, name, blob.name) if untouched and blob.parent.name == "blobs" else None

    def _link_times(self, snapshots: Path) -> dict[str, list[int]]:
        if snapshots not in self._agents:
            times = defaultdict(list)
            for link in filter(Path.is_symlink, snapshots.rglob("*")):
                times[link.readlink().name].append(link.lstat().st_mtime_ns)
            self._agents[snapshots] = times
        return self._agents[snapshots]


def _in_local_dir(root: Path, name: str, record: Path, stamp: Stamp) -> Download | None:
    commit, etag, seconds = record.read_text().split()
    recorded = min(float(seconds) * SECOND, record.stat().st_mtime_ns)
    # A second `hf download` renews the record of a file that was edited in place, but not its folder's time.
    moved_in = (root / name).parent.stat().st_mtime_ns + _WITHIN_A_RENAME
    untouched = stamp.ctime <= min(recorded, moved_in) and not (root / name).is_symlink()
    return Download(commit, name, etag) if untouched and COMMIT.fullmatch(commit) else None
