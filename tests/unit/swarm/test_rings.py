"""Who reads from whom."""

import random
from collections import Counter

import pytest

from benchmarks.simulation import simulate
from rfork.swarm.fetching.schedule import MAX_MESH, RINGS, Rings
from rfork.swarm.offering.publication import Reader, Readers

URLS = [f"http://10.0.{number // 250}.{number % 250}:7000" for number in range(1000)]


@pytest.mark.parametrize("count", range(1, MAX_MESH + 1))
def test_a_few_replicas_all_read_from_each_other(count):
    for known in (URLS[:count], URLS[1:count]):
        assert sorted(Rings(known).suppliers_of(URLS[0])) == URLS[1:count]


def test_each_of_many_has_about_as_many_readers_as_suppliers():
    rings = Rings(URLS)
    choices = {url: set(rings.suppliers_of(url)) - {url} for url in URLS}
    readers = Counter(supplier for suppliers in choices.values() for supplier in suppliers)
    assert {len(suppliers) for suppliers in choices.values()} == {RINGS}
    assert sum(readers[url] == RINGS for url in URLS) > 950


def test_a_reader_that_knows_only_some_relays_makes_the_choice_that_its_seed_made():
    readers, dice = Readers(4, lambda: None), random.Random(0)
    for url in URLS[:200]:
        readers.join(Reader(url, url))
    for url in URLS[:200]:
        suppliers = readers.rings().suppliers_of(url)
        assert Rings({*suppliers, *dice.sample(URLS[:200], 28)}).suppliers_of(url) == suppliers


def test_a_replica_that_leaves_changes_only_its_readers_choice():
    before, after = Rings(URLS[:100]), Rings(URLS[1:100])
    for url in URLS[1:100]:
        assert URLS[0] in before.suppliers_of(url) or before.suppliers_of(url) == after.suppliers_of(url)


@pytest.mark.full
def test_64_simulated_replicas_take_little_longer_than_one():
    assert simulate(64) <= 1.25 * simulate(1)
