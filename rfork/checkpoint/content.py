"""What a storage load would read, and the names by which another side can recognise those bytes."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rfork.checkpoint.files import File, Files
from rfork.checkpoint.hashing import hash_files
from rfork.checkpoint.local_file import LocalFile
from rfork.checkpoint.locations import Location
from rfork.checkpoint.ranges import StoredFile
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.samples import sample_tensors
from rfork.checkpoint.side_files import config_traits, side_files_digest
from rfork.checkpoint.stamps import READERS, changed, opened_unchanged
from rfork.payload import OfferedNames
from rfork.protocol.identity import CONTENT_RULE, ContentNames, Identity, digest_of
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.log import logger


@dataclass(frozen=True)
class Selection:
    """`Selection` is the files that a loader would open."""

    formats: tuple[str, ...]
    """This side's `storage_format`, and then the others that pick the same family of files."""
    files: Files = field(default_factory=dict)
    commit_name: str | None = None


class Content:
    """`Content` stands for the bytes of a checkpoint's selected files, and works out the names that identify them.

    Making one reads only samples. Failures are CheckpointErrors.
    """

    def __init__(self, select: Callable[[], Selection], settings: Settings) -> None:
        self._select = select
        self._timeout = settings.wait_timeout
        self._accepts_samples = settings.content_check == "sampled"
        self._begun = time.time_ns()
        self._hashed = False
        self.names: ContentNames
        self._take(select())

    @property
    def name(self) -> str | None:
        """Return the name that all who share this storage work out alike, or None if there are no files."""
        remote = all(file.origin for file in self._selection.files.values())
        sampled = self.names.sampled if self._accepts_samples and not remote else None
        return sampled or next(iter(self.names.origins), None)

    @property
    def has_files(self) -> bool:
        """Return whether storage could be read. A commit of the Hub has a name even if its files cannot be listed."""
        return bool(self._selection.files)

    @property
    def nbytes(self) -> int:
        """Return the total size of the files whose size is known."""
        return sum(file.size or 0 for file in self._selection.files.values())

    @property
    def can_hash(self) -> bool:
        """Return whether `hash` would add a name."""
        files = self._selection.files.values()
        return (
            not self._hashed
            and (self._doubts_a_download or not self._accepts_samples)
            and any(not file.sha256 for file in files)
            and all(file.sha256 or file.local for file in files)
        )

    def open(self) -> dict[str, StoredFile]:
        """Return the selected files, in order. Each reads the version that the names stand for, or raises."""
        return {name: file.open() for name, file in self._selection.files.items()}

    def matches(self, theirs: ContentNames) -> bool:
        """Return whether weights of these names may stand in for the files."""
        ours = self.names
        on_samples = self._accepts_samples and ours.sampled is not None and ours.sampled == theirs.sampled
        return on_samples or ours.proves_equal(theirs)

    def might_match(self, theirs: ContentNames) -> bool:
        """Return whether hashing, here or there, could still make them match."""
        ours = self.names
        if ours.outline is None and ours.commit:  # The seed's hashes may yet show that it holds this commit.
            return theirs.hashing
        if ours.outline is None or ours.outline != theirs.outline or ours.proves_different(theirs):
            return False
        if theirs.hashing:
            return bool(ours.sha256 or self.can_hash or (self._accepts_samples and ours.sampled))
        return theirs.sha256 is not None and self.can_hash

    def hash(self) -> None:
        """Read the files through, unless their hashes are remembered. If that fails, a name is all that is lost."""
        if not self.can_hash:
            return
        self._hashed, files = True, self._selection.files
        try:
            hashed = self._with_hashes(files)
        except CheckpointError as error:
            logger.warning("rfork: copies of this checkpoint will not be recognised: %s", error)
            return
        sha256 = _name("sha256", {name: file.sha256 for name, file in hashed.items()})
        self.names = self.names.model_copy(update={"sha256": sha256})
        if self._doubts_a_download:
            self._name_downloads()

    @property
    def _doubts_a_download(self) -> bool:
        return any(f.local and f.local.shared_hashes and not f.origin for f in self._selection.files.values())

    def _with_hashes(self, files: Files) -> Files:
        lacking = {name: file.local for name, file in files.items() if file.local and not file.sha256}
        if not lacking:
            return files
        logger.info("rfork: hashing %s once, to recognise its copies", lacking[min(lacking)].path.parent)
        hashes = hash_files(list(lacking.values()), self._timeout)
        for local in lacking.values():  # One may have changed while a later one was being read.
            with opened_unchanged(local.path, local.stamp):
                pass
        return files | {name: replace(files[name], sha256=hashes[local]) for name, local in lacking.items()}

    def _name_downloads(self) -> None:
        """Add the Hub's names, if the hashes have shown that these files are still as they were downloaded."""
        with suppress(CheckpointError):
            now = self._select()
            if _locals(now.files) == _locals(self._selection.files):
                self.names = self.names.joined(ContentNames(origins=_origins(now)))

    def offered_names(self) -> OfferedNames:
        """Return the names to offer weights under that were read from these files."""
        can_sample = self.names.samples is not None and self.names.sampled is None
        return OfferedNames(self.names, self.all_names if self.can_hash or can_sample else None)

    def all_names(self) -> ContentNames:
        """Return every name, including those that take reading. A seed works them out once it has published."""
        self.hash()
        try:
            return self.names.model_copy(update={"sampled": self.names.sampled or self._sampled_name()})
        except CheckpointError:
            return self.names

    def check_unchanged(self) -> None:
        """Call after reading storage. Files that were downloaded meanwhile are known better afterwards."""
        before, now = self._selection.files, self._select_again()
        downloaded = [name for name, old in before.items() if now.files[name].local and not old.local]
        # A download's times seldom show that it is untouched, but its hash does, and its pages are still in memory.
        if doubted := {name: now.files[name] for name in downloaded if not now.files[name].origin}:
            self._with_hashes(doubted)
            now = self._select_again()
        files = {name: self._reconciled(name, old, now.files[name]) for name, old in before.items()}
        if any(files[name].local for name in downloaded):
            self._take(replace(now, files=files))

    def _select_again(self) -> Selection:
        before, now = self._selection.files, self._select()
        if before and (odd := before.keys() ^ now.files.keys()):
            raise changed(min(odd))
        return now

    def _reconciled(self, name: str, old: File, new: File) -> File:
        if old.local or not new.local:
            if (old.local, old.local or old.origin) != (new.local, new.local or new.origin):
                raise changed(old.local.path if old.local else name)
            return old
        if new.origin or (new.local.stamp.ctime < self._begun and new.local.blocks is None):
            return new
        if new.local.path.is_symlink() or (old.sha256 and new.sha256 and old.sha256 != new.sha256):
            raise changed(new.local.path)
        return old  # A cache without links keeps no record, but the file has only just come from the Hub.

    def _take(self, selection: Selection) -> None:
        self._selection, files = selection, selection.files
        is_local = any(not file.origin for file in files.values())
        self.names = ContentNames(
            origins=_origins(selection),
            sha256=_name("sha256", {name: file.sha256 for name, file in files.items()}),
            sampled=self._sampled_name() if self._accepts_samples and is_local else None,
            outline=_name("sizes", {name: file.size for name, file in files.items()}),
            samples=_name("samples", {name: f.local and f.local.samples for name, f in files.items()}),
            formats=selection.formats,
        )

    def _sampled_name(self) -> str | None:
        files = self._selection.files
        with threads.pool("content", READERS) as pool:
            digests = pool.map(
                lambda file: _sample(file.local) if file.local else file.origin, files.values()
            )
            return _name("files", dict(zip(files, digests, strict=True)))


def checkpoint_identity(content: str | None, location: Location, settings: Settings) -> Identity:
    """Return the identity under which rfork-seed offers a checkpoint as it is on disk."""
    traits = {"layout": "checkpoint", **CONTENT_RULE}
    if settings.weights_version is not None:
        # A version alone would let two models that both call themselves "v1" be taken for each other.
        traits |= config_traits(location) | {"side_files": side_files_digest(location)}
    return Identity.of(content, traits, settings)


def _origins(selection: Selection) -> tuple[str, ...]:
    files = selection.files
    stamps = {name: file.local and file.local.key for name, file in files.items()}
    kinds = sorted({(file.origin or "stamps").partition(":")[0] for file in files.values()})
    origins = (
        _name("+".join(kinds), {name: file.origin or stamps[name] for name, file in files.items()}),
        _name("stamps", stamps),
        selection.commit_name,
    )
    return tuple(dict.fromkeys(filter(None, origins)))


def _locals(files: Files) -> dict[str, LocalFile | None]:
    return {name: file.local for name, file in files.items()}


def _sample(file: LocalFile) -> str:
    with opened_unchanged(file.path, file.stamp) as opened:
        return sample_tensors(opened, file.path)


def _name(kind: str, by_file: Mapping[str, object]) -> str | None:
    return f"{kind}:{digest_of(by_file)}" if by_file and None not in by_file.values() else None
