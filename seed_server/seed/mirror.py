"""Copying what other seeds offer into host memory, and offering it after they have gone."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

from rfork.discovery import Discovery
from rfork.discovery.static import FixedSeed
from rfork.errors import ForkError, Reason, printable
from rfork.loading.search import Outcome, Search
from rfork.log import format_bytes, logger
from rfork.protocol.messages import Offer, Status
from rfork.report import Journal
from rfork.swarm.offering.seeder import Seeder
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest
from seed_server.seed.arena import Arena
from seed_server.seed.backoff import Backoff
from seed_server.seed.budget import Budget
from seed_server.seed.copies import Copies
from seed_server.seed.lookout import Lookout
from seed_server.seed.policy import Amount, Bundle, Held, bundles_of, choose_victims, key_among, key_of

# Well within the 1,024 offers that a status can list.
_MAX_COPIES = 512
# A seed that misses a few looks has not appeared anew.
_REMEMBER_SECONDS = 3600


class Mirror:
    def __init__(
        self, node: Seeder, discovery: Mapping[str, Discovery], budget: Budget, models: Collection[str]
    ) -> None:
        self._node = node
        self._budget = budget
        self._models = models
        self._lookout = Lookout(discovery, node.settings, node.url)
        self._copies = Copies()
        self._failing = Backoff()
        self._seen: dict[str, tuple[float, float]] = {}
        """When each generation was first seen, and last."""
        self._turned_down: set[str] = set()
        self._sources: dict[str, dict[str, str]] = {}
        """By fingerprint, the URLs that offer it, each with its generation."""

    def step(self) -> bool:
        """Look around, and copy at most one bundle, as the view is stale by then. True if it did."""
        statuses = self._lookout.look()
        self._take_note(statuses)
        bundles = sorted(bundles_of(statuses.values(), self._models), key=self._wanted_since, reverse=True)
        return any(map(self._take, bundles))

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
        held = [publication.offer() for publication in self._node.offered()]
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
        node, sources = self._node, self._sources[offer.fingerprint]
        journal = Journal(offer.model, offer.rank)
        journal.report.identity = offer.identity.as_dict()
        arena = Arena(self._budget, printable(offer.model))
        search = Search(
            offer.identity,
            partial(self._place, offer, arena, victims),
            node.settings,
            {url: FixedSeed(url) for url in sources},
            journal,
            node,
            can_read_storage=False,
            waits=False,
        )
        try:
            with ExitStack() as stack:
                stack.callback(search.end)
                if search.run() is not Outcome.FORKED:
                    raise search.failure
                with journal.phase("publish"):
                    self._copies.add(search.keep_serving(node), arena)
        except ForkError as error:
            journal.failed(error)
            arena.release()
            for generation in sources.values():
                self._failing.failed(generation)
            sources.clear()
        node.record(journal.finish(node.settings.report_dir))
        return not journal.report.failed

    def _place(self, offer: Offer, arena: Arena, victims: list[Held], manifest: Manifest) -> list[Extent]:
        """Evicts as late as it can: a seed that cannot even give its manifest costs nothing."""
        if manifest.fingerprint != offer.fingerprint:
            raise ForkError(Reason.WITHDRAWN, "the seed now offers other bytes than those room was found for")
        arena.release()
        while victims and (manifest.nbytes > self._budget.room or len(self._copies) >= _MAX_COPIES):
            self._copies.evict(victims.pop(0), self._node.settings.stall_timeout)
        return arena.allocate([storage.nbytes for storage in manifest.storages])
