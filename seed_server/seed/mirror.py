"""Copying what other seeds offer into host memory, and offering it after they have gone."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from rfork.discovery.crawler import Crawler, everyone
from rfork.errors import ForkError, Reason, printable
from rfork.loading.load import load
from rfork.loading.search import LoadRequest
from rfork.loading.sink import Sink
from rfork.loading.sources import LiveSeeds
from rfork.protocol.messages import Offer, Status
from rfork.report.journal import Journal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.seeder import Seeder
from rfork.util.log import format_bytes, logger
from rfork.weights.extent import Extent
from rfork.weights.manifest import TensorManifest
from seed_server.seed.arena import Arena
from seed_server.seed.backoff import Backoff
from seed_server.seed.budget import Budget
from seed_server.seed.copies import Copies
from seed_server.seed.policy import Amount, Bundle, Held, Key, bundles_of, choose_victims, key_among, key_of

# Well within the 1,024 offers that a status can list.
_MAX_COPIES = 512
# A seed that misses a few looks has not appeared anew.
_REMEMBER_SECONDS = 3600


class Mirror:
    """Watches its peers, and copies what they offer for as long as there is room."""

    def __init__(self, node: SwarmNode, seeder: Seeder, budget: Budget, models: Collection[str]) -> None:
        """With `models`, it copies only those."""
        self._node = node
        self._seeder = seeder
        self._budget = budget
        self._models = models
        self._crawler = Crawler(node.settings, seeder.url)
        self._complaints: set[tuple[str, Reason]] = set()
        self._copies = Copies()
        self._failing = Backoff()
        self._seen: dict[str, tuple[float, float]] = {}
        """When each generation was first seen, and last."""
        self._turned_down: set[str] = set()
        self._versions: dict[str, set[Key]] = {}
        """By served name, the copies of its target."""
        self._sources: dict[str, dict[str, str]] = {}
        """By fingerprint, the URLs that offer it, each with its generation."""

    def step(self) -> bool:
        """Look around, and copy at most one bundle, as the view is stale by then. True if it did."""
        survey = self._crawler.survey(everyone(self._node.discovery)).wait()
        statuses, failures = survey.statuses, survey.failures
        for source, error in failures.items():
            if (source, error.reason) not in self._complaints:
                logger.info("rfork: the mirror has no news from %s: %s", source, error)
        self._complaints = {(source, error.reason) for source, error in failures.items()}
        self._take_note(statuses)
        bundles = sorted(bundles_of(statuses.values(), self._models), key=self._wanted_since, reverse=True)
        self._drop_old_targets(bundles)
        return any(map(self._take, bundles))

    @property
    def nbytes(self) -> int:
        """Of its copies. Any thread may ask."""
        return self._copies.nbytes

    def yield_room(self, nbytes: int) -> None:
        """Evict the least recently used until that much is free, if evicting is enough."""
        victims = choose_victims(Amount(nbytes - self._budget.room, 0), self._copies.held(), math.inf)
        self._make_room(victims or [], nbytes)

    def _drop_old_targets(self, bundles: list[Bundle]) -> None:
        """A served model's new target takes the place of its last one."""
        targets: dict[str, set[Key]] = defaultdict(set)
        for bundle in bundles:
            if bundle.version_of:
                targets[bundle.version_of].update(key_of(offer.identity) for offer in bundle.offers)
        before, self._versions = self._versions, self._versions | targets
        outdated = set[Key]().union(*before.values()).difference(*self._versions.values())
        for held in self._copies.held():
            if held.keys <= outdated:
                self._copies.evict(held, self._node.settings.stall_timeout)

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
        self._copies.keep_together(set(offers))
        if not lacking or not all(self._sources[offer.fingerprint] for offer in lacking):
            return False
        nbytes = sum(offer.bytes for offer in lacking)
        victims = choose_victims(
            Amount(nbytes - self._budget.room, len(self._copies) + len(lacking) - _MAX_COPIES),
            [held for held in self._copies.held() if held.keys.isdisjoint(offers)],
            self._wanted_since(bundle),
        )
        if victims is None:
            self._turn_down(lacking, nbytes)
            return False
        copied = all(self._copy(offer, victims) for offer in lacking)
        self._copies.keep_together(set(offers))
        return copied

    def _turn_down(self, offers: Iterable[Offer], nbytes: int) -> None:
        if new := {offer.generation: offer for offer in offers if offer.generation not in self._turned_down}:
            self._turned_down |= new.keys()
            logger.warning(
                "rfork: not mirroring %s: it needs %s, and %s is free beside the %s held. "
                "Raise --max-memory, or give the mirror more memory",
                printable(next(iter(new.values())).model),
                format_bytes(nbytes),
                format_bytes(max(self._budget.room, 0)),
                format_bytes(self._budget.used),
            )

    def _copy(self, offer: Offer, victims: list[Held]) -> bool:
        sources, arena = self._sources[offer.fingerprint], Arena(self._budget, printable(offer.model))
        copy = _Copy(offer, list(sources), arena, partial(self._make_room, victims))
        try:
            loaded = load(copy, [LiveSeeds()], self._node, Journal(offer.model, offer.rank))
            publication = loaded.publish(required=True)
        except ForkError:
            arena.release()
            for generation in sources.values():
                self._failing.failed(generation)
            sources.clear()
            return False
        if publication:
            self._copies.add(publication, arena)
        return publication is not None

    def _make_room(self, victims: list[Held], nbytes: int) -> None:
        while victims and (nbytes > self._budget.room or len(self._copies) >= _MAX_COPIES):
            self._copies.evict(victims.pop(0), self._node.settings.stall_timeout)


@dataclass
class _Copy(Sink[TensorManifest]):
    offer: Offer
    seeds: list[str]
    arena: Arena
    make_room: Callable[[int], None]
    kind = TensorManifest

    def request(self) -> LoadRequest:
        return LoadRequest(self.offer.identity, only_from=self.seeds)

    def allocate(self, manifest: TensorManifest) -> list[Extent]:
        """Evicts as late as it can: a seed that cannot even give its manifest costs nothing."""
        if manifest.fingerprint != self.offer.fingerprint:
            raise ForkError(Reason.WITHDRAWN, "the seed now offers other bytes than those room was found for")
        self.arena.release()
        self.make_room(manifest.nbytes)
        return self.arena.allocate([storage.nbytes for storage in manifest.storages])
