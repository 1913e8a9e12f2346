"""The store of a lone planner. No method awaits, which makes each atomic on the event loop."""

import bisect
import heapq
import math
import random
import time

from seed_server.planner.store import KIND_PREFIX, LEAST_COST, Capacity, PlannerStore, SeedEntry, StoreFull


class _Deadlines:
    """Scans only when something may be due. A heap would grow with every renewal."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._earliest = math.inf

    def set(self, name: str, lifetime: float) -> None:
        self._due[name] = time.monotonic() + lifetime
        self._earliest = min(self._earliest, self._due[name])

    def get(self, name: str) -> float | None:
        return self._due.get(name)

    def discard(self, name: str) -> None:
        self._due.pop(name, None)

    def pop_expired(self) -> list[str]:
        now = time.monotonic()
        if now < self._earliest:
            return []
        expired = [name for name, due in self._due.items() if due <= now]
        for name in expired:
            del self._due[name]
        self._earliest = min(self._due.values(), default=math.inf)
        return expired


class _Reports:
    """A report's stamp is its deadline in milliseconds, moved on until it is the highest."""

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes
        self._stamps: list[int] = []
        self._stamp_of: dict[str, int] = {}
        self._records: dict[int, tuple[str, bytes]] = {}

    def keep(self, name: str, record: bytes, lifetime: float) -> None:
        stamp = max([int(1000 * (time.monotonic() + lifetime)), *(last + 1 for last in self._stamps[-1:])])
        if name in self._stamp_of:
            self._drop(self._stamp_of[name])
        self._stamps.append(stamp)
        self._stamp_of[name], self._records[stamp] = stamp, (name, record)
        self._free -= max(len(record), LEAST_COST)
        self._sweep()

    def page(self, before: int | None, count: int) -> list[tuple[int, str]]:
        self._sweep()
        end = len(self._stamps) if before is None else bisect.bisect_left(self._stamps, before)
        return [(s, self._records[s][1].decode()) for s in reversed(self._stamps[max(end - count, 0) : end])]

    def _sweep(self) -> None:
        while self._stamps and (self._free < 0 or self._stamps[0] <= 1000 * time.monotonic()):
            self._drop(self._stamps[0])

    def _drop(self, stamp: int) -> None:
        name, record = self._records.pop(stamp)
        del self._stamp_of[name], self._stamps[bisect.bisect_left(self._stamps, stamp)]
        self._free += max(len(record), LEAST_COST)


class MemoryStore(PlannerStore):
    """`MemoryStore` is a store in this process's memory, bounded by a `Capacity`."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._used = 0
        self._entries: dict[str, SeedEntry] = {}
        self._sorted_names: list[str] = []
        self._pools: dict[str, dict[str, float]] = {}
        self._kinds: set[str] = set()
        self._seed_deadlines = _Deadlines()
        self._claims: dict[str, str] = {}
        self._claim_deadlines = _Deadlines()
        self._reports = _Reports(capacity.report_bytes)

    async def put(self, entry: SeedEntry, lifetime: float) -> None:
        self._sweep()
        old = self._entries.get(entry.name)
        if self._used - (old.cost if old else 0) + entry.cost > self._capacity.seed_bytes:
            raise StoreFull("seeds")
        self._drop(entry.name)
        self._used += entry.cost
        self._entries[entry.name] = entry
        bisect.insort(self._sorted_names, entry.name)
        self._seed_deadlines.set(entry.name, lifetime)
        for pool, load in entry.pools.items():
            self._pools.setdefault(pool, {})[entry.name] = load
            if pool.startswith(KIND_PREFIX):
                self._kinds.add(pool)

    async def remove(self, name: str) -> None:
        self._drop(name)

    async def record(self, name: str) -> str | None:
        self._sweep()
        return self._entries[name].record if name in self._entries else None

    async def page(self, after: str, count: int) -> list[tuple[str, str]]:
        self._sweep()
        start = bisect.bisect_right(self._sorted_names, after)
        return [(name, self._entries[name].record) for name in self._sorted_names[start : start + count]]

    async def pick(self, pool: str, count: int, *, charge: bool) -> list[str]:
        self._sweep()
        loads = self._pools.get(pool, {})
        names = heapq.nsmallest(count, loads, key=loads.__getitem__)
        if charge:
            for place, name in enumerate(names, 1):
                loads[name] += 1 / place
        return names

    async def kinds(self, count: int) -> list[str]:
        self._sweep()
        return random.sample(list(self._kinds), min(count, len(self._kinds)))

    async def claim(self, name: str, candidate: str, lifetime: float, *, renew: bool = True) -> str:
        self._sweep()
        holder = self._claims.get(name)
        if holder is None and len(self._claims) >= self._capacity.claims:
            raise StoreFull("claims")
        if holder is None or (renew and holder == candidate):
            self._claims[name] = candidate
            self._claim_deadlines.set(name, lifetime)
        return self._claims[name]

    async def holders(self, names: list[str]) -> list[str | None]:
        self._sweep()
        return [self._claims.get(name) for name in names]

    async def expiry(self, name: str) -> float | None:
        self._sweep()
        return self._claim_deadlines.get(name)

    async def resign(self, name: str, holder: str) -> bool:
        self._sweep()
        if self._claims.get(name) != holder:
            return False
        del self._claims[name]
        self._claim_deadlines.discard(name)
        return True

    async def keep_report(self, name: str, record: str, lifetime: float) -> None:
        self._reports.keep(name, record.encode(), lifetime)

    async def reports(self, before: int | None, count: int) -> list[tuple[int, str]]:
        return self._reports.page(before, count)

    def _sweep(self) -> None:
        for name in self._seed_deadlines.pop_expired():
            self._drop(name)
        for name in self._claim_deadlines.pop_expired():
            del self._claims[name]

    def _drop(self, name: str) -> None:
        entry = self._entries.pop(name, None)
        if entry is None:
            return
        self._used -= entry.cost
        del self._sorted_names[bisect.bisect_left(self._sorted_names, name)]
        self._seed_deadlines.discard(name)
        for pool in entry.pools:
            del self._pools[pool][name]
            if not self._pools[pool]:
                del self._pools[pool]
                self._kinds.discard(pool)
