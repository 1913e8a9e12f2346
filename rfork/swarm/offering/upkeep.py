"""What a seed does every second for as long as it lives."""

import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from weakref import WeakSet

from rfork.caches.key import CacheKey
from rfork.caches.manifest import FileManifest
from rfork.discovery.local import Registration, SeedRecord
from rfork.errors import ForkError
from rfork.net import rotation
from rfork.payload import Payload
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.util.log import logger


class Signatures:
    """`Signatures` keeps caches usable while the cache key is rotated.

    A set that one of this process's keys signed gets a twin for each other key, on the same memory.
    """

    def __init__(self, seeder: Seeder) -> None:
        self._seeder = seeder
        self._listed_at: dict[CacheKey, float] = {}
        """Each key that this process has had, and when it last had it."""
        self._twins: dict[tuple[Publication, CacheKey], Publication] = {}
        self._checked: WeakSet[Publication] = WeakSet()
        self._note_keys(offers_files=False)

    def refresh(self) -> None:
        """Follow the keys and the sets on offer. It raises ForkError."""
        twins = set(self._twins.values())
        originals = [p for p in self._seeder.offered(files=True) if p.complete and p not in twins]
        self._note_keys(offers_files=bool(originals))
        # A replica that is starting may seek a key that has just been removed.
        keys = [k for k, at in self._listed_at.items() if time.monotonic() - at < rotation.OVERLAP_SECONDS]
        keys = keys[-rotation.MAX_SECRETS :]
        wanted = {(p, key) for p in originals for key in keys if self._can_sign(p, key)}
        for pair in self._twins.keys() - wanted:
            self._twins.pop(pair).withdraw(self._seeder.settings.stall_timeout)
        for original, key in wanted - self._twins.keys():
            if isinstance(original.manifest, FileManifest) and (segments := original.segments):
                twin = Payload(original.manifest.signed_anew(key), segments)
                self._twins[original, key] = self._seeder.publish(twin, original.model, original.offer().rank)

    def _note_keys(self, offers_files: bool) -> None:
        settings = self._seeder.settings
        if offers_files or settings.cache_key:  # Or this host's own key would be made for nothing.
            with suppress(ForkError):
                for key in CacheKey.all_of(settings):
                    self._listed_at.pop(key, None)
                    self._listed_at[key] = time.monotonic()

    def _can_sign(self, publication: Publication, key: CacheKey) -> bool:
        """rfork-seed may hold sets whose signature it cannot check, and must not vouch for those."""
        manifest, key_id = publication.manifest, publication.manifest.identity.traits.get("cache_key")
        if key.id == key_id or not isinstance(manifest, FileManifest):
            return False
        for signer in self._listed_at if publication not in self._checked else ():
            if signer.id == key_id:
                with suppress(ForkError):
                    manifest.check_signature(signer)
                    self._checked.add(publication)
        return publication in self._checked


_INTERVAL_SECONDS = 1
_STOP_SECONDS = 5


class Upkeep:
    """`Upkeep` keeps the seed's record on this host, its engines' admissions, and its files' signatures up to date."""

    def __init__(self, seeder: Seeder) -> None:
        self._registration = Registration(SeedRecord(url=seeder.url, drain_secret=seeder.drain_secret))
        self._signatures = Signatures(seeder)
        self._security = seeder.settings.security
        self._admissions = seeder.admissions
        self._is_registered = True
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._running = threads.start("upkeep", self._run)
        self._register()

    def close(self) -> None:
        """Stop, and remove the record."""
        self._closed.set()
        wait([self._running], _STOP_SECONDS)
        with self._lock:
            self._registration.close()

    def _run(self) -> None:
        while not self._closed.wait(_INTERVAL_SECONDS):
            self._security.tokens()  # A replaced one runs out from when the change is seen.
            self._admissions.expire()
            self._register()
            with suppress(ForkError):  # Drained, or short of something. The next turn tries again.
                self._signatures.refresh()

    def _register(self) -> None:
        try:
            with self._lock:
                self._registration.ensure()
            self._is_registered = True
        except ForkError as error:
            if self._is_registered:
                logger.warning(
                    "rfork: peers and commands on this host will not find this seed: %s", error.detail
                )
            self._is_registered = False
