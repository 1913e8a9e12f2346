"""A Hub model as sets of files: the small files of a commit, and the commit that a revision means."""

import hashlib
from pathlib import Path

from rfork.caches.cache import Cache, NamedFiles
from rfork.caches.file_set import FileSet, pack
from rfork.caches.key import CacheKey
from rfork.caches.manifest import files_identity
from rfork.checkpoint.hub.record import CommitRecord, record_folder
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.protocol.identity import Identity, digest_of

LEADING_FILES = ("config.json", "params.json", "tokenizer_config.json", "tokenizer.json", "tekken.json")
"""A snapshot with none of them is of no use. They are installed last, so neither is half of one."""


def commit_identity(hub: HubCommit, key: CacheKey) -> Identity:
    """Return the identity of a commit's small files."""
    return files_identity("model_files", key, hub.commit, {"repository": hub.repository})


def revision_identity(revision: Revision, commit: str | None, key: CacheKey) -> Identity:
    """Return the identity of a peer's note on which commit a revision means.

    With no `commit`, it matches whatever a peer takes it for.
    """
    return files_identity("revision", key, commit, {}, digest_of(str(revision)))


def commit_caches(hub: HubCommit, record: CommitRecord | None = None) -> list[Cache]:
    """Return where a commit's set lies in a cache. Packing needs the `record`."""
    names = sorted(record.small_files if record else (), key=lambda name: name in LEADING_FILES)
    folder = record_folder(hub)
    return [NamedFiles("record", folder.parent, [folder.name]), _Snapshot("snapshot", hub.snapshot, names)]


def pack_commit(hub: HubCommit, record: CommitRecord, key: CacheKey) -> FileSet:
    """Return a commit's small files as a signed set.

    It raises CheckpointError unless the files are still those of the record.
    """
    files = pack(commit_identity(hub, key), commit_caches(hub, record), key)
    packed = {e.name: e.files[0].sha256 for e in files.manifest.entries if e.cache == "snapshot"}
    if odd := packed.items() ^ record.small_files.items():
        raise CheckpointError(f"{hub.snapshot / min(odd)[0]} differs from the hub's file")
    return files


def pack_revision(revision: Revision, commit: str, key: CacheKey) -> FileSet | None:
    """Return the cache's note of the revision, with its time. It returns None if that does not name this commit."""
    caches = [NamedFiles("refs", revision.refs, [revision.name])]
    files = pack(revision_identity(revision, commit, key), caches, key)
    digests = [file.sha256 for entry in files.manifest.entries for file in entry.files]
    return files if digests == [hashlib.sha256(commit.encode()).hexdigest()] else None


class _Snapshot(NamedFiles):
    def files_of(self, entry: Path) -> list[Path]:
        """Its files are links to blobs. The record vouches for where they lead."""
        return [entry]
