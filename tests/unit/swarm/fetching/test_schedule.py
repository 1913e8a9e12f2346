"""The schedule's behaviour, whatever order it picks."""

import heapq
from collections import Counter

import numpy as np
import pytest

from rfork.payload import Chunks
from rfork.swarm.fetching.schedule import Schedule

SIZE = 1 << 20
NONE = np.empty(0, np.int64)


def schedule_of(count, complete=(), partial=None, lanes=3, seed=0):
    schedule = Schedule(Chunks([count * SIZE], SIZE), lanes, np.random.default_rng(seed))
    schedule.want(np.arange(count))
    for name in complete:
        schedule.add(name)
        schedule.has_everything(name)
    for name, ids in (partial or {}).items():
        schedule.add(name)
        schedule.has(name, ids)
    return schedule


def run(schedule, rates=None):
    """Who delivered each chunk, in order of request, and when the last came. A rate is in chunks a second."""
    now, running, asked = 0.0, [], []
    while True:
        for name, ids in schedule.assign():
            asked += [(name, chunk) for chunk in ids.tolist()]
            # A seed's requests share its link.
            start = max([end for end, _, other, _, _ in running if other == name], default=now)
            heapq.heappush(
                running, (start + len(ids) / (rates or {}).get(name, 10), len(asked), name, ids, now)
            )
        if not running:
            return asked, now
        now, _, name, ids, began = heapq.heappop(running)
        schedule.settle(name, ids, NONE, now - began)


@pytest.mark.parametrize(
    ("complete", "partial", "reachable"),
    [
        ("a", {}, range(40)),
        ("abcdefgh", {}, range(40)),
        ("a", {"r": range(10), "s": range(5, 30)}, range(40)),
        ("", {"r": range(25), "s": range(15, 40)}, range(40)),
        ("", {"r": [3, 4], "s": []}, [3, 4]),
        ("", {}, []),
    ],
)
def test_each_reachable_chunk_is_asked_once_of_a_seed_that_has_it(complete, partial, reachable):
    asked, _ = run(schedule_of(40, complete, {name: list(ids) for name, ids in partial.items()}))
    assert sorted(chunk for _, chunk in asked) == list(reachable)
    assert all(name in complete or chunk in partial[name] for name, chunk in asked)


def test_every_seed_gets_a_request_even_beyond_the_lanes():
    assert {name for name, _ in schedule_of(40, "abcde", lanes=2).assign()} == set("abcde")


def test_a_seeds_readers_begin_with_different_chunks():
    beginnings = []
    for place in range(4):
        schedule = schedule_of(40, "a", seed=place)
        schedule.set_stripe("a", place, 4)
        beginnings += [chunk for _, chunk in run(schedule)[0][:10]]
    assert sorted(beginnings) == list(range(40))


def test_a_complete_seed_is_asked_first_for_what_no_relay_has():
    asked, _ = run(schedule_of(40, "a", {"r": list(range(30))}))
    assert [chunk >= 30 for name, chunk in asked if name == "a"][:10] == [True] * 10


def test_a_relay_is_asked_first_for_what_no_other_relay_has():
    schedule = schedule_of(40, partial={"r": list(range(40)), "s": list(range(39))})
    assert 39 in next(ids for name, ids in schedule.assign() if name == "r")


@pytest.mark.parametrize("dropped_first", [False, True])
def test_the_chunks_of_a_failed_request_go_to_another_seed_but_not_before_it_has_ended(dropped_first):
    schedule = schedule_of(1, "a")
    ((_, ids),) = schedule.assign()
    schedule.add("b")
    schedule.has_everything("b")
    if dropped_first:
        schedule.drop("a")
    assert schedule.assign() == []
    schedule.settle("a", ids, ids, 1)
    schedule.drop("a")
    assert run(schedule)[0] == [("b", 0)]


def test_a_slow_seed_gets_less_and_does_not_hold_the_end_up():
    asked, seconds = run(schedule_of(200, "abc"), {"a": 10, "b": 10, "c": 1})
    shares = Counter(name for name, _ in asked)
    assert shares["c"] < min(shares["a"], shares["b"]) / 5
    assert seconds <= run(schedule_of(200, "ab"))[1]


@pytest.mark.parametrize(
    ("others_seconds", "has", "seconds", "recalled"),
    [(0.1, [0, 1], 2, True), (0.1, [0, 1], 0.5, False), (1, [0, 1], 2, False), (0.1, [1], 2, False)],
    ids=["overdue", "too soon to tell", "the other is hardly faster", "the other lacks it"],
)
def test_an_overdue_request_goes_to_an_idle_seed_once_it_has_ended(others_seconds, has, seconds, recalled):
    schedule = schedule_of(2, partial={"slow": [0], "other": [1]})
    asked = dict(schedule.assign())
    schedule.settle("other", asked["other"], NONE, others_seconds)
    schedule.has("other", has)
    assert schedule.recalls("slow", asked["slow"], seconds) == recalled
    assert schedule.assign() == []
    schedule.settle("slow", asked["slow"], asked["slow"], seconds)
    assert not recalled or run(schedule)[0] == [("other", 0)]


def test_small_storages_travel_many_to_a_request():
    schedule = Schedule(Chunks([64] * 20_000, SIZE), 3, np.random.default_rng(0))
    schedule.want(np.arange(20_000))
    schedule.add("a")
    schedule.has_everything("a")
    assert len(schedule.assign()[0][1]) > 100


def test_a_burst_does_not_lengthen_the_requests_to_a_seed_with_a_max_rate():
    schedule = schedule_of(100, "a")
    schedule.set_max_rate("a", 40 * SIZE)
    for name, ids in schedule.assign():
        schedule.settle(name, ids, NONE, 0.001)
    assert {len(ids) for _, ids in schedule.assign()} == {2}


def test_a_seed_with_a_max_rate_gets_more_lanes_only_once_it_has_delivered():
    schedule = schedule_of(100, "a")
    schedule.set_max_rate("a", 2 * SIZE)
    ((_, ids),) = schedule.assign()
    schedule.settle("a", ids, NONE, 0.5)
    assert len(schedule.assign()) == 3
