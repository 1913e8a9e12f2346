"""A signed set of files as the sink of a load. Not having it costs only time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from rfork.caches.file_set import FileSet
from rfork.caches.key import CacheKey
from rfork.caches.manifest import FileManifest
from rfork.errors import ForkError, Reason
from rfork.loading.load import load
from rfork.loading.search import LoadRequest, Search
from rfork.loading.sink import Sink
from rfork.loading.sources import LiveSeeds
from rfork.payload import Payload
from rfork.payload.segment import HostBuffer
from rfork.protocol.identity import Identity
from rfork.report.journal import CacheJournal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication


@dataclass
class FilesSink(Sink[FileManifest]):
    """Host memory for one set. Nothing reaches a disk until the caller installs `files`."""

    identity: Identity
    key: CacheKey
    pack: Callable[[], FileSet] | None = None
    """Gives the set once the origin has made it. Without it, the load waits for no peer's origin."""
    also_ask: Collection[str] = ()
    """Seeds that discovery may not name."""
    only_from: Sequence[str] = ()
    """The seeds to ask, in place of discovery."""
    files: FileSet | None = field(default=None, init=False)
    """Once they have been forked, and checked against their signature."""
    kind = FileManifest

    def request(self) -> LoadRequest:
        return LoadRequest(
            self.identity, waits=self.pack is not None, also_ask=self.also_ask, only_from=self.only_from
        )

    def allocate(self, manifest: FileManifest) -> list[HostBuffer]:
        self._arriving = FileSet(manifest, self.key)
        return [self._arriving.buffer]

    def commit(self, search: Search[FileManifest]) -> None:
        _ = self._arriving.contents
        self.files = self._arriving

    def describe(self) -> Payload:
        if self.pack is None:
            raise ForkError(Reason.INCOMPLETE, "there are no files to offer")
        return self.pack().payload()


def fetch_files(sink: FilesSink, node: SwarmNode, journal: CacheJournal) -> Publication | None:
    """Fill `sink.files` from a peer that has the set now, and offer it here too. It raises ForkError if none has."""
    return load(sink, [LiveSeeds()], node, journal).publish()


def as_cache_miss(failure: ForkError) -> ForkError:
    """Reword the failure of a load for a set of files, where another model's set is no near miss."""
    if failure.reason is Reason.IDENTITY_MISMATCH and "cache_key" in failure.differences:
        return ForkError(Reason.NO_CACHE_KEY, "a peer has them, but signs with another cache key")
    if failure.reason is Reason.NO_SEED or failure.differences.keys() & {"files", "weights_version"}:
        return ForkError(Reason.NO_SEED, "no peer has them")
    return failure.detached()
