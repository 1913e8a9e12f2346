"""Both stores, step by step."""

import asyncio
import gc
import tracemalloc

import pytest
import redis

from seed_server.planner.memory_store import MemoryStore
from seed_server.planner.redis_store import RedisStore
from seed_server.planner.store import Capacity, SeedEntry, StoreFull
from testbed.planner.processes import running_redis

LONG = 60
SHORT = 0.05


@pytest.fixture(scope="module")
def redis_url():
    with running_redis() as server:
        yield server.url


@pytest.fixture
def database(redis_url):
    with redis.Redis.from_url(redis_url) as database:
        database.flushall()
        yield database


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(params=["memory", "redis"])
def store(request, run, redis_url, database):
    capacity = Capacity(seed_bytes=8 * 1024, claims=4, report_bytes=4 * 1024)
    if request.param == "memory":
        yield MemoryStore(capacity)
    else:
        yield (store := RedisStore(redis_url, capacity))
        run(store.close())


def test_a_put_replaces_the_seeds_pools(store, run):
    run(store.put(SeedEntry("a", "one", {"old": 0, "kind:1": 0}), LONG))
    run(store.put(SeedEntry("a", "two", {"new": 0, "kind:2": 0}), LONG))
    assert run(store.pick("old", 9, charge=False)) == []
    assert run(store.pick("new", 9, charge=False)) == ["a"]
    assert run(store.kinds(9)) == ["kind:2"]
    assert run(store.record("a")) == "two"


def test_a_silent_seed_expires_and_a_renewed_one_stays(store, run):
    run(store.put(SeedEntry("silent", "r", {"p": 0, "kind:1": 0}), SHORT))
    run(store.put(SeedEntry("renewed", "r", {"p": 1}), SHORT))
    run(store.put(SeedEntry("renewed", "r", {"p": 1}), LONG))
    run(asyncio.sleep(2 * SHORT))
    assert run(store.pick("p", 1, charge=False)) == ["renewed"]
    assert run(store.page("", 9)) == [("renewed", "r")]
    assert run(store.record("silent")) is None
    assert run(store.kinds(9)) == []


def test_hand_outs_count_as_load_until_the_next_heartbeat(store, run):
    run(store.put(SeedEntry("idle", "r", {"p": 0}), LONG))
    run(store.put(SeedEntry("busy", "r", {"p": 3}), LONG))
    picked = [run(store.pick("p", 1, charge=True))[0] for _ in range(7)]
    assert picked[:3] == ["idle"] * 3
    assert picked.count("busy") == 2
    run(store.put(SeedEntry("busy", "r", {"p": 3}), LONG))
    assert run(store.pick("p", 2, charge=False)) == ["busy", "idle"]


def test_pages_cover_every_seed_once_while_seeds_leave(store, run):
    for name in "ebdac":
        run(store.put(SeedEntry(name, name.upper(), {}), LONG))
    assert run(store.page("", 2)) == [("a", "A"), ("b", "B")]
    run(store.remove("b"))
    assert run(store.page("b", 2)) == [("c", "C"), ("d", "D")]
    assert run(store.page("e", 2)) == []


def test_one_of_many_candidates_gets_a_claim(store, run):
    async def race():
        return await asyncio.gather(*(store.claim("c", f"candidate {n}", LONG) for n in range(50)))

    (holder,) = set(run(race()))
    assert run(store.holders(["other", "c"])) == [None, holder]
    assert not run(store.resign("c", "somebody else"))
    assert run(store.resign("c", holder))
    assert run(store.claim("c", "next", LONG)) == "next"


def test_only_the_holders_renewal_extends_a_claim(store, run):
    for name in ("renewed", "contested", "restated"):
        run(store.claim(name, "a", 0.3))
    run(store.claim("renewed", "a", LONG))
    run(store.claim("contested", "b", LONG))
    run(store.claim("restated", "a", LONG, renew=False))
    run(asyncio.sleep(0.35))
    assert run(store.holders(["renewed", "contested", "restated"])) == ["a", None, None]


def test_a_full_store_refuses_newcomers_and_keeps_the_rest(store, run):
    for number in range(8):
        run(store.put(SeedEntry(str(number), "r", {}), LONG))
    with pytest.raises(StoreFull, match="seeds"):
        run(store.put(SeedEntry("new", "r", {}), LONG))
    with pytest.raises(StoreFull, match="seeds"):
        run(store.put(SeedEntry("0", "r" * 2000, {}), LONG))
    run(store.put(SeedEntry("0", "renewed", {}), LONG))
    run(store.remove("1"))
    run(store.put(SeedEntry("new", "r", {}), LONG))

    for number in range(4):
        run(store.claim(str(number), "a", LONG))
    with pytest.raises(StoreFull, match="claims"):
        run(store.claim("new", "a", LONG))
    assert run(store.claim("0", "a", LONG)) == "a"


async def _come_and_go(store, numbers):
    for number in numbers:
        await store.put(SeedEntry(f"seed {number}", "r", {f"pool {number}": 0, f"kind:{number}": 0}), SHORT)
        await store.claim(f"claim {number}", "a", SHORT)
        if number % 2:
            await store.remove(f"seed {number}")
    await asyncio.sleep(2 * SHORT)
    await store.kinds(1)


def records(store, run, before=None):
    return [record for _, record in run(store.reports(before, 99))]


def test_a_report_replaces_its_last_and_the_oldest_make_room(store, run):
    for name, record in zip("abcad", ("a1", "b", "c", "a2", "d"), strict=True):
        run(store.keep_report(name, record, LONG))
    assert records(store, run) == ["d", "a2", "c", "b"]
    assert records(store, run, before=run(store.reports(None, 2))[-1][0]) == ["c", "b"]
    run(store.keep_report("e", "é" * 1024, LONG))
    assert records(store, run) == ["é" * 1024, "d", "a2"]
    run(store.put(SeedEntry("seed", "r" * 8000, {}), LONG))  # Reports take none of the seeds' room.


def test_reports_expire_and_leave_nothing(store, run, database):
    for name in "ab":
        run(store.keep_report(name, name, SHORT))
    run(asyncio.sleep(2 * SHORT))
    assert records(store, run) == database.keys() == []


def test_redis_keys_are_versioned_and_leave_with_their_seeds(redis_url, database, run):
    store = RedisStore(redis_url, Capacity())
    run(_come_and_go(store, range(50)))
    assert database.keys() == []
    run(store.put(SeedEntry("a", "r", {"kind:1": 0}), LONG))
    run(store.claim("c", "a", LONG))
    assert {key[:9] for key in database.scan_iter()} == {b"rfork:v1:"}
    run(store.close())


def test_memory_stays_flat_as_seeds_come_and_go(run):
    store = MemoryStore(Capacity())
    tracemalloc.start()
    try:
        held = []
        for start in range(0, 6000, 2000):
            run(_come_and_go(store, range(start, start + 2000)))
            gc.collect()
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*planner*")])
            held.append(len(snapshot.traces))
    finally:
        tracemalloc.stop()
    assert held[-1] - held[0] < 500
