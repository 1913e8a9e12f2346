"""Copying what other seeds offer into host memory, and offering it after they have gone."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from rfork.errors import ForkError, Reason, printable
from rfork.loading.host_checkpoint import HostCheckpoint, HostSink
from rfork.loading.load import load
from rfork.loading.search import LoadRequest
from rfork.loading.sources import LiveSeeds
from rfork.protocol.messages import Offer, Status
from rfork.report.journal import Journal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.seeder import Seeder
from rfork.util.backoff import BackoffTable
from rfork.util.log import format_bytes, logger
from rfork.weights.manifest import TensorManifest
from seed_server.seed.cache import Item, MemoryCache
from seed_server.seed.policy import Amount, Bundle, Held, Key, bundles_of, choose_victims, key_among, key_of
from seed_server.seed.poller import RETRY_SECONDS, Poller

# Well within the 1,024 offers that a status can list.
_MAX_COPIES = 512
# A seed that misses a few looks has not appeared anew.
_REMEMBER_SECONDS = 3600


class Mirror:
    """`Mirror` watches its peers, and copies what they offer for as long as there is room."""

    def __init__(
        self, node: SwarmNode, seeder: Seeder, cache: MemoryCache, poller: Poller, models: Collection[str]
    ) -> None:
        """With `models`, it copies only those."""
        self._node = node
        self._seeder = seeder
        self._cache = cache
        self._models = models
        self._poller = poller
        self._complaints: set[tuple[str, Reason]] = set()
        self._failing = BackoffTable(*RETRY_SECONDS)
        self._seen: dict[str, tuple[float, float]] = {}
        """When each generation was first seen, and last."""
        self._turned_down: set[str] = set()
        self._versions: dict[str, set[Key]] = {}
        """By served name, the copies of its target."""
        self._sources: dict[str, dict[str, str]] = {}
        """By fingerprint, the URLs that offer it, each with its generation."""

    def step(self) -> bool:
        """Look around, and copy at most one bundle, as the view is stale by then. It returns True if it did."""
        survey = self._poller.look_around()
        statuses, failures = survey.statuses, survey.failures
        for source, error in failures.items():
            if (source, error.reason) not in self._complaints:
                logger.info("rfork: the mirror has no news from %s: %s", source, error)
        self._complaints = {(source, error.reason) for source, error in failures.items()}
        self._take_note(statuses)
        bundles = sorted(bundles_of(statuses.values(), self._models), key=self._wanted_since, reverse=True)
        self._drop_old_targets(bundles)
        return any(map(self._take, bundles))

    def yield_room(self, nbytes: int) -> None:
        """Evict the least recently used until that much is free, if evicting is enough."""
        victims = choose_victims(Amount(nbytes - self._cache.room, 0), self._groups(), math.inf)
        self._make_room(victims or [], nbytes)

    def _drop_old_targets(self, bundles: list[Bundle]) -> None:
        """A served model's new target takes the place of its last one."""
        targets: dict[str, set[Key]] = defaultdict(set)
        for bundle in bundles:
            if bundle.version_of:
                targets[bundle.version_of].update(key_of(offer.identity) for offer in bundle.offers)
        before, self._versions = self._versions, self._versions | targets
        outdated = set[Key]().union(*before.values()).difference(*self._versions.values())
        for held in self._groups():
            if held.keys <= outdated:
                self._evict(held)

    def _take_note(self, statuses: Mapping[str, Status]) -> None:
        now = time.monotonic()
        self._seen = {g: times for g, times in self._seen.items() if now - times[1] < _REMEMBER_SECONDS}
        self._turned_down &= self._seen.keys()
        self._sources = defaultdict(dict)
        for url, status in statuses.items():
            for offer in status.offers:
                if offer.complete:
                    self._seen[offer.generation] = self._seen.get(offer.generation, (now,))[0], now
                    if self._failing.allows(offer.generation):
                        self._sources[offer.fingerprint][url] = offer.generation

    def _wanted_since(self, bundle: Bundle) -> float:
        return max(self._seen[o.generation][0] for o in bundle.offers) if bundle.in_demand else -math.inf

    def _take(self, bundle: Bundle) -> bool:
        held = [publication.offer() for publication in self._seeder.offered()]
        offers = {key_among(offer, held): offer for offer in bundle.offers}
        ours = {key_of(offer.identity) for offer in held}
        lacking = [offer for key, offer in offers.items() if key not in ours]
        self._keep_together(set(offers))
        if not lacking or not all(self._sources[offer.fingerprint] for offer in lacking):
            return False
        nbytes = sum(offer.bytes for offer in lacking)
        victims = choose_victims(
            Amount(nbytes - self._cache.room, len(self._copies) + len(lacking) - _MAX_COPIES),
            [held for held in self._groups() if held.keys.isdisjoint(offers)],
            self._wanted_since(bundle),
        )
        if victims is None:
            self._turn_down(lacking, nbytes)
            return False
        copied = all(self._copy(offer, victims) for offer in lacking)
        self._keep_together(set(offers))
        return copied

    def _turn_down(self, offers: Iterable[Offer], nbytes: int) -> None:
        if new := {offer.generation: offer for offer in offers if offer.generation not in self._turned_down}:
            self._turned_down |= new.keys()
            logger.warning(
                "rfork: not mirroring %s: it needs %s, and %s is free beside the %s held. "
                "Raise --max-memory, or give the mirror more memory",
                printable(next(iter(new.values())).model),
                format_bytes(nbytes),
                format_bytes(max(self._cache.room, 0)),
                format_bytes(self._cache.used),
            )

    def _copy(self, offer: Offer, victims: list[Held]) -> bool:
        sources, item = self._sources[offer.fingerprint], Item(printable(offer.model))
        copy = _Copy(offer, list(sources), self._cache, item, partial(self._make_room, victims))
        try:
            loaded = load(copy, [LiveSeeds()], self._node, Journal(offer.model, offer.rank))
            item.publication = loaded.publish(required=True)
        except ForkError:
            self._cache.remove([item])
            for generation in sources.values():
                self._failing.failed(generation)
            sources.clear()
            return False
        item.companions, item.wanted_at = frozenset([item]), time.monotonic()
        return item.publication is not None

    @property
    def _copies(self) -> dict[Key, Item]:
        return {key_of(offer.manifest.identity): item for item, offer in self._cache.evictable.items()}

    def _keep_together(self, keys: set[Key]) -> None:
        """These copies are only evicted as one."""
        items = frozenset(
            each for key, item in self._copies.items() if key in keys for each in item.companions
        )
        for item in items:
            item.companions = items

    def _groups(self) -> list[Held]:
        """Return the groups of copies that could be evicted."""
        keys = {item: key for key, item in self._copies.items()}
        return [
            Held(
                frozenset(keys[item] for item in group),
                Amount(sum(item.nbytes for item in group), len(group)),
                max(item.used_at for item in group),
            )
            for group in {item.companions for item in keys}
        ]

    def _evict(self, victim: Held) -> None:
        items = [item for key, item in self._copies.items() if key in victim.keys]
        self._cache.remove(items, self._node.settings.stall_timeout)
        logger.info(
            "rfork: evicted %s (%s), last used %.0f s ago",
            " and ".join(sorted({item.subject for item in items})),
            format_bytes(victim.amount.nbytes),
            time.monotonic() - victim.used_at,
        )

    def _make_room(self, victims: list[Held], nbytes: int) -> None:
        while victims and (nbytes > self._cache.room or len(self._copies) >= _MAX_COPIES):
            self._evict(victims.pop(0))


@dataclass
class _Copy(HostSink[HostCheckpoint]):
    offer: Offer
    seeds: list[str]
    cache: MemoryCache
    item: Item
    make_room: Callable[[int], None]

    def request(self) -> LoadRequest:
        return LoadRequest(self.offer.identity, only_from=self.seeds)

    def make(self, manifest: TensorManifest) -> HostCheckpoint:
        """Evicts as late as it can: a seed that cannot even give its manifest costs nothing."""
        if manifest.fingerprint != self.offer.fingerprint:
            raise ForkError(Reason.WITHDRAWN, "the seed now offers other bytes than those room was found for")
        self.cache.remove([self.item])
        self.make_room(manifest.nbytes)
        return self.cache.allocate(self.item, manifest)
