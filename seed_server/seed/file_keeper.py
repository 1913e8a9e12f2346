"""Copying the sets of files that replicas offer, so that they outlive the last replica."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rfork.caches.file_set import FileSet
from rfork.caches.key import CacheKey
from rfork.caches.manifest import FileManifest, under_key
from rfork.errors import ForkError, Reason, printable
from rfork.loading.load import Sink, load
from rfork.loading.search import LoadRequest, Search
from rfork.loading.sources import LiveSeeds
from rfork.payload import Manifest, Payload
from rfork.payload.segment import HostBuffer
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Offer
from rfork.report.journal import CacheJournal
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.util.backoff import BackoffTable
from rfork.util.log import format_bytes, logger
from rfork.util.memory import available_memory
from seed_server.seed.cache import MARGIN_BYTES, Item, MemoryCache
from seed_server.seed.disk_cache import DiskCache
from seed_server.seed.poller import RETRY_SECONDS, Poller

_MAX_PEERS_AT_ONCE = 8
_MAX_REMEMBERED = 1 << 16
# Well within the 1,024 that a status can list.
_MAX_SETS = 512
# A manifest is held as it was sent, and parsed.
_MANIFEST_OVERHEAD = 8


class FileKeeper:
    """The file keeper copies the sets of files that replicas offer, so that they outlive the last replica.

    With a cache key it keeps only what that key signed. Without, it leaves the check to the replicas.
    """

    def __init__(
        self, node: SwarmNode, seeder: Seeder, poller: Poller, limit: int, disk: DiskCache | None = None
    ) -> None:
        """Offer the sets that the `disk` has kept."""
        self._node = node
        self._disk = disk
        self._keys: list[CacheKey] = []
        self._seeder = seeder
        self._limit, self._cache = limit, MemoryCache(limit)
        self._key: CacheKey | None = None
        self._poller = poller
        seeder.on_introduction = poller.introduce
        self._failing = BackoffTable(*RETRY_SECONDS)
        self._settled: dict[tuple[str, str], None] = {}
        """By URL and generation, the offers that have been copied or turned down."""
        self._busy: set[str] = set()
        self._told: set[str] = set()
        self._lock = threading.Lock()
        if disk:
            self._follow_key()
            self._restore(disk)

    def run(self, poll_interval: float) -> None:
        """Copy sets of files until the daemon drains.

        Each peer's sets are copied on a thread, so a slow one delays no other.
        """
        while not self._seeder.draining:
            news = self._poller.news(poll_interval)
            if news or self._disk:
                self._follow_key()
            for url, status in news:
                offers = [
                    o for o in self._once_each(status.file_offers) if o.complete and self._is_new(url, o)
                ]
                if offers:
                    self._poller.ask_again(url)
                if offers and url not in self._busy and len(self._busy) < _MAX_PEERS_AT_ONCE:
                    self._busy.add(url)
                    threads.start("files", self._copy_all, url, offers)

    def _follow_key(self) -> None:
        with suppress(ForkError):
            if (keys := CacheKey.all_of(self._node.settings)) != self._keys:
                with self._lock:
                    self._keys, self._key, self._settled = keys, keys[-1], {}
                    for item in self._cache.evictable:
                        if item.is_trusted:
                            self._save(item)

    def _restore(self, disk: DiskCache) -> None:
        for path, size in disk.files().items():
            room = min(self._limit - self._cache.used, available_memory() - MARGIN_BYTES)
            if size > room or len(self._cache.items) >= _MAX_SETS:
                continue
            try:
                self._offer_stored(disk, path, room)
            except ForkError as error:
                logger.warning("rfork: not using %s: %s", printable(str(path)), printable(error.detail))
                if error.reason in (Reason.BAD_MANIFEST, Reason.DIGEST_MISMATCH, Reason.BAD_SIGNATURE):
                    disk.remove(path)
        disk.trim(self._paths(disk))
        count, size_kept = len(self._cache.items), format_bytes(self._cache.used)
        logger.info("rfork: offering %d sets of files from --cache-dir (%s)", count, size_kept)

    def _offer_stored(self, disk: DiskCache, path: Path, room: int) -> None:
        manifest, buffer = disk.read(path)
        key = next((key for key in self._keys if key.id == manifest.identity.traits.get("cache_key")), None)
        if key:
            _ = FileSet(manifest, key, buffer).contents
        elif self._node.settings.cache_key:
            raise ForkError(Reason.NO_CACHE_KEY, "it is signed with another cache key")
        if (size := _size_of(manifest)) > room:
            raise ForkError(Reason.OUT_OF_MEMORY, f"it needs {format_bytes(size)}: raise --max-file-memory")
        subject = f"a stored set of {printable(manifest.identity.traits.get('files', ''), 64)} files"
        publication = self._seeder.publish(Payload(manifest, [buffer]), subject)
        item = Item(subject, False, key is not None, size, publication)
        item.wanted_at -= len(self._cache.items)  # They come newest first.
        self._cache.add(item)
        if key and key != self._keys[0]:
            self._save(item)

    def _save(self, item: Item) -> None:
        """Sign a checked set with the newest key, which is the one that outlasts a rotation."""
        if self._disk and (publication := item.publication) and (segments := publication.segments):
            manifest = cast(FileManifest, publication.manifest)
            self._disk.write(
                self._disk.path_of(_subject(item, publication)),
                manifest.signed_anew(self._keys[0]) if item.is_trusted else manifest,
                cast(HostBuffer, segments[0]).view,
                self._paths(self._disk),
            )

    def _paths(self, disk: DiskCache) -> set[Path]:
        return {disk.path_of(_subject(item, each)) for item, each in self._cache.evictable.items()}

    def _once_each(self, offers: list[Offer]) -> list[Offer]:
        """During a rotation, a replica offers each set under every key that it has."""
        if (key := self._key) is None:
            return offers
        ours = [offer.identity for offer in offers if self._key_of(offer)]
        return [o for o in offers if self._key_of(o) or under_key(o.identity, key.id) not in ours]

    def _key_of(self, offer: Offer) -> CacheKey | None:
        key = self._key
        return key if key and offer.identity.traits.get("cache_key") == key.id else None

    def _is_new(self, url: str, offer: Offer) -> bool:
        return (url, offer.generation) not in self._settled and self._failing.allows(url)

    def _copy_all(self, url: str, offers: list[Offer]) -> None:
        try:
            for offer in offers:
                self._copy(url, offer)
                self._settle(url, offer)
        except ForkError as error:
            logger.warning("rfork: cannot keep %s of %s: %s", printable(offer.model), url, error)
            if error.reason in (Reason.BAD_SIGNATURE, Reason.BAD_MANIFEST):
                self._settle(url, offer)
            with self._lock:
                self._failing.failed(url)
        finally:
            self._busy.discard(url)

    def _settle(self, url: str, offer: Offer) -> None:
        with self._lock:
            self._settled[url, offer.generation] = None
            if len(self._settled) > _MAX_REMEMBERED:
                del self._settled[next(iter(self._settled))]

    def _copy(self, url: str, offer: Offer) -> None:
        key = self._key_of(offer)
        if key is None and self._node.settings.cache_key:
            return self._tell_once(f"not keeping files signed with another cache key, as those of {url} are")
        if self._holds(offer.fingerprint):
            return None
        journal = CacheJournal(offer.model, offer.rank)
        finder = Finder(self._node, journal)
        manifest = finder.manifest_of(Candidate(url, offer), offer.identity, FileManifest)
        if key:
            manifest.check_signature(key)
        if not self._lacks(manifest):
            return None
        if (size := _size_of(manifest)) > self._limit - (0 if key else self._trusted_bytes):
            return self._tell_once(
                f"not keeping {printable(offer.model)}, which needs {format_bytes(size)}: raise --max-file-memory"
            )
        if size > available_memory() - MARGIN_BYTES:
            raise ForkError(Reason.OUT_OF_MEMORY, f"the seed has no room for {format_bytes(size)}")
        loaded = load(_Copy(url, manifest, key), [LiveSeeds()], self._node, journal)
        if publication := loaded.publish(required=True):
            self._keep(Item(printable(offer.model), False, key is not None, size, publication), publication)
            logger.info(
                "rfork: keeping %s rank %d from %s (%s%s)",
                printable(offer.model),
                offer.rank,
                url,
                format_bytes(manifest.nbytes),
                "" if key else ", unchecked for want of its cache key",
            )
        return None

    @property
    def _trusted_bytes(self) -> int:
        return sum(item.nbytes for item in self._cache.items if item.is_trusted)

    def _holds(self, fingerprint: str) -> bool:
        """Return whether that very set is on offer. A replica has just shown it, which counts as a use."""
        for item, publication in self._cache.evictable.items():
            if publication.manifest.fingerprint == fingerprint:
                item.wanted_at = time.monotonic()
                if self._disk:
                    self._disk.note_use(self._disk.path_of(_subject(item, publication)))
                return True
        return False

    def _lacks(self, manifest: FileManifest) -> bool:
        """Return whether it is better than any set of its identity that the daemon offers."""
        offered = (each.manifest for each in self._seeder.offered(files=True) if each.complete)
        return all(_supersedes(manifest, ours) for ours in offered if ours.identity == manifest.identity)

    def _keep(self, new: Item, copied: Publication) -> None:
        """Keep one set for each identity. Only now is room made, so that a copy which fails costs no other."""
        with self._lock:
            kept = self._cache.evictable
            same = [item for item, each in kept.items() if _subject(item, each) == _subject(new, copied)]
            if not all(_supersedes(copied.manifest, kept[item].manifest) for item in same):
                return self._withdraw(new)  # Two copies were made at once.
            self._cache.add(new)
            for item in same:
                self._withdraw(item)
            while len(self._cache.items) > _MAX_SETS or self._cache.used > self._limit:
                victim = min(self._cache.items, key=lambda item: (item.is_trusted, item.used_at))
                size = format_bytes(victim.nbytes)
                logger.info("rfork: evicted %s (%s): --max-file-memory keeps more", victim.subject, size)
                self._withdraw(victim)
            if new in self._cache.items:
                self._save(new)

    def _withdraw(self, item: Item) -> None:
        self._cache.forget([item])
        if item.publication:
            item.publication.stop_admitting()
        threads.start("files", self._cache.remove, [item], self._seeder.settings.stall_timeout)

    def _tell_once(self, message: str) -> None:
        if (topic := message.partition(",")[0]) not in self._told and len(self._told) < _MAX_REMEMBERED:
            self._told.add(topic)
            logger.warning("rfork: %s", message)


def _size_of(manifest: FileManifest) -> int:
    return manifest.nbytes + _MANIFEST_OVERHEAD * len(manifest.body)


def _subject(item: Item, publication: Publication) -> Identity:
    """A set that was checked stands for all of our cache keys, since it is signed again with each."""
    identity = publication.manifest.identity
    return under_key(identity) if item.is_trusted else identity


def _supersedes(new: Manifest, old: Manifest) -> bool:
    """Compare two sets of one identity by what is signed, so that an old set which is offered again never wins."""
    new, old = cast(FileManifest, new), cast(FileManifest, old)
    if new.labels == old.labels and new.nbytes != old.nbytes:
        return new.nbytes > old.nbytes  # Caches grow.
    return new.written_at > old.written_at


@dataclass
class _Copy(Sink[FileManifest]):
    url: str
    manifest: FileManifest
    key: CacheKey | None
    kind = FileManifest

    def request(self) -> LoadRequest:
        return LoadRequest(self.manifest.identity, only_from=[self.url])

    def allocate(self, manifest: FileManifest) -> list[HostBuffer]:
        if manifest.fingerprint != self.manifest.fingerprint:
            raise ForkError(Reason.WITHDRAWN, "the seed has a later set")
        self._buffer = HostBuffer(manifest.nbytes)
        return [self._buffer]

    def commit(self, search: Search[FileManifest]) -> None:
        if self.key:
            _ = FileSet(self.manifest, self.key, self._buffer).contents
