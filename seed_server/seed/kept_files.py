"""The sets of files that the daemon has copied from replicas, within a bound."""

import threading
import time
from dataclasses import dataclass, field

from rfork.caches.manifest import FileManifest, under_key
from rfork.errors import printable
from rfork.protocol.identity import Identity
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.util.log import format_bytes, logger

# Well within the 1,024 that a status can list.
MAX_SETS = 512
# A manifest is held as it was sent, and parsed.
_MANIFEST_OVERHEAD = 8


def size_of(manifest: FileManifest) -> int:
    """The memory that a set takes."""
    return manifest.nbytes + _MANIFEST_OVERHEAD * len(manifest.body)


def supersedes(new: FileManifest, old: FileManifest) -> bool:
    """Of two sets of one identity. It goes by what is signed, so an old set that is offered again never wins."""
    if new.labels == old.labels and new.nbytes != old.nbytes:
        return new.nbytes > old.nbytes  # Caches grow.
    return new.written_at > old.written_at


@dataclass
class _Kept:
    manifest: FileManifest
    publication: Publication
    is_checked: bool
    wanted_at: float = field(default_factory=time.monotonic)

    @property
    def subject(self) -> Identity:
        """A set that was checked stands for all of our cache keys, since it is signed again with each."""
        return under_key(self.manifest.identity) if self.is_checked else self.manifest.identity

    @property
    def worth(self) -> tuple[bool, float]:
        return self.is_checked, max(self.wanted_at, self.publication.readers.changed_at)


class KeptFiles:
    """One set for each identity. Those whose signature could not be checked go first, then the least used."""

    def __init__(self, seeder: Seeder, limit: int) -> None:
        self.limit = limit
        self._seeder = seeder
        self._kept: list[_Kept] = []
        self._lock = threading.Lock()

    def holds(self, fingerprint: str) -> bool:
        """Whether that very set is on offer. A replica has just shown it, which counts as a use."""
        for kept in self._kept:
            if kept.manifest.fingerprint == fingerprint:
                kept.wanted_at = time.monotonic()
                return True
        return False

    def lacks(self, manifest: FileManifest) -> bool:
        """Whether it is better than any set of its identity that the daemon offers."""
        return all(
            supersedes(manifest, ours)
            for publication in self._seeder.offered(files=True)
            if publication.complete
            if isinstance(ours := publication.manifest, FileManifest) and ours.identity == manifest.identity
        )

    def room(self, is_checked: bool) -> int:
        """The size of the largest such set that could be kept."""
        return self.limit - sum(size_of(k.manifest) for k in self._kept if k.is_checked > is_checked)

    def add(self, manifest: FileManifest, publication: Publication, is_checked: bool) -> None:
        """Keep a set that has just been copied. Only now is room made, so a copy that fails costs no other."""
        with self._lock:
            new = _Kept(manifest, publication, is_checked)
            rivals = [kept for kept in self._kept if kept.subject == new.subject]
            if not all(supersedes(manifest, rival.manifest) for rival in rivals):
                self._withdraw(new)  # Two copies were made at once.
                return
            for rival in rivals:
                self._withdraw(rival)
            kept = sorted([*(k for k in self._kept if k not in rivals), new], key=lambda k: k.worth)
            while len(kept) > MAX_SETS or sum(size_of(k.manifest) for k in kept) > self.limit:
                self._withdraw(victim := kept.pop(0))
                logger.info(
                    "rfork: evicted %s (%s): --max-file-memory keeps more",
                    printable(victim.publication.model),
                    format_bytes(victim.manifest.nbytes),
                )
            self._kept = kept

    def _withdraw(self, kept: _Kept) -> None:
        kept.publication.stop_admitting()
        threads.start("files", kept.publication.withdraw, self._seeder.settings.stall_timeout)
