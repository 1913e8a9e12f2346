"""Which seeds a replica is handed, whichever store holds them."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from functools import lru_cache

from rfork.protocol.messages import Message
from rfork.protocol.planner import Found, Heartbeat, Listing, Lookup, Page, split_marks
from seed_server.planner.store import KIND_PREFIX, PlannerStore, SeedEntry

_COMPLETE_PER_ANSWER = 8
_PARTIAL_PER_ANSWER = 4
_NEAREST_PER_ANSWER = 3
_KINDS_COMPARED = 1024
_SCAN_PAGE = 100
_SCAN_PAUSE = 0.002


class Record(Message):
    """A heartbeat as it is stored. Checking its URL again would be most of the cost of a scan."""

    url: str
    offers: list[Listing]


def pool_of(key: str, *, complete: bool) -> str:
    """Return the name of the pool that holds a key's complete seeds, or its partial ones."""
    return f"{'complete' if complete else 'partial'}:{key}"


def _urls(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("\n")[0] for name in names))


@lru_cache(_KINDS_COMPARED)
def _marks_of_kind(kind: str) -> set[str]:
    return split_marks(kind.removeprefix(KIND_PREFIX))


class Registry:
    """The registry holds the live seeds, by name. That is a seed's URL; the RFork routes add a key, on a
    second line.
    """

    def __init__(self, store: PlannerStore) -> None:
        self._store = store

    async def announce(self, name: str, heartbeat: Heartbeat) -> None:
        """Record a heartbeat, and put its seed in the pool of each key that it offers."""
        pools: dict[str, int] = {}
        # A process's offers share one network link, so each is as loaded as all of them together.
        load = sum(offer.readers + offer.queued for offer in heartbeat.offers)
        for offer in heartbeat.offers:
            pools |= {pool_of(key, complete=offer.complete): load for key in offer.keys}
            if offer.marks:
                pools[KIND_PREFIX + offer.marks] = load
        record = heartbeat.model_dump_json(exclude={"offers": {"__all__": {"marks"}}}, exclude_defaults=True)
        await self._store.put(SeedEntry(name, record, pools), heartbeat.lifetime)

    async def withdraw(self, name: str) -> None:
        """Forget a seed."""
        await self._store.remove(name)

    async def seed(self, name: str) -> Record | None:
        """Return a seed's last heartbeat, or None if it is gone."""
        record = await self._store.record(name)
        return None if record is None else Record.model_validate_json(record)

    async def look_up(self, lookup: Lookup) -> Found:
        """Return a few complete and partial seeds of a key or, failing those, seeds of similar weights."""
        complete, partial = await self._pick(lookup.key)
        repeated = [name for key in lookup.repeats or () for names in await self._pick(key) for name in names]
        nearest = [] if complete or partial else await self._nearest(split_marks(lookup.marks))
        return Found(
            complete=_urls(complete), partial=_urls(partial), nearest=_urls(nearest), repeated=_urls(repeated)
        )

    async def page(self, after: str, count: int) -> Page:
        """Return the URLs of up to `count` seeds whose names follow `after`."""
        names = [name for name, _ in await self._store.page(after, count)]
        return Page(seeds=_urls(names), after=names[-1] if len(names) == count else None)

    async def scan(self) -> AsyncIterator[Record]:
        """Return every seed's record, with a pause after each page so that requests are still served."""
        after = ""
        while page := await self._store.page(after, _SCAN_PAGE):
            for _, record in page:
                yield Record.model_validate_json(record)
            after = page[-1][0]
            await asyncio.sleep(_SCAN_PAUSE)  # Look-ups go first.

    async def _pick(self, key: str) -> tuple[list[str], list[str]]:
        return (
            await self._store.pick(pool_of(key, complete=True), _COMPLETE_PER_ANSWER, charge=True),
            await self._store.pick(pool_of(key, complete=False), _PARTIAL_PER_ANSWER, charge=True),
        )

    async def _nearest(self, marks: set[str]) -> list[str]:
        kinds = await self._store.kinds(_KINDS_COMPARED)
        nearest = heapq.nsmallest(
            _NEAREST_PER_ANSWER, kinds, key=lambda kind: len(marks ^ _marks_of_kind(kind))
        )
        # Charged, so that replicas that keep asking do not all query one seed.
        return [name for kind in nearest for name in await self._store.pick(kind, 1, charge=True)]
