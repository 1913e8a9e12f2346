import numpy as np
import pytest

from rfork.transfer import RegionExtractor
from rfork.transfer.ranges import RangeSet, engine_regions
from rfork.transfer.types import MemoryDescs, MemoryType


def host(*ranges):
    return MemoryDescs(MemoryType.DRAM, [(address, length, 0) for address, length in ranges])


@pytest.mark.parametrize(
    ("ranges", "regions"),
    [
        ([], []),
        ([(100, 0)], []),
        ([(100, 10), (100, 10)], [(100, 10)]),
        ([(110, 10), (100, 10)], [(100, 20)]),
        ([(100, 50), (110, 5), (140, 20)], [(100, 60)]),
        ([(200, 10), (100, 10)], [(100, 10), (200, 10)]),
    ],
)
def test_engine_regions_are_disjoint_and_not_empty(ranges, regions):
    assert engine_regions(host(*ranges)) == list(host(*regions).descs)


def test_no_gap_is_registered_however_many_regions_there_are():
    descs = host(*((100 + 8 * index, 7) for index in range(20_000)))
    assert engine_regions(descs) == list(descs.descs)


def test_what_is_outside_a_set_or_touches_it_agrees_with_sets_of_bytes():
    random = np.random.default_rng(0)

    def bytes_of(descs):
        return {address + offset for address, length, _ in descs.descs for offset in range(length)}

    for _ in range(300):
        held, asked = (
            host(*zip(*random.integers((0, 1), (60, 12), (4, 2)).T.tolist(), strict=True)) for _ in "ab"
        )
        ranges, first = RangeSet.of([held]), asked.descs[0]
        assert bytes_of(ranges.outside(asked)) == bytes_of(asked) - bytes_of(held)
        assert ranges.touches(MemoryType.DRAM, first) == bool(bytes_of(host(first[:2])) & bytes_of(held))


@pytest.mark.parametrize(
    ("wanted", "covered"),
    [
        ((100, 20), True),
        ((119, 1), True),
        ((0, 0), True),
        ((99, 2), False),
        ((119, 2), False),
        ((110, 95), False),
        ((110, -1), False),
    ],
)
def test_a_range_set_covers_only_what_was_registered(wanted, covered):
    assert RangeSet.of([host((100, 10), (200, 10)), host((110, 10))]).covers(host(wanted)) is covered


def test_the_extractor_maps_block_ids_to_addresses():
    group = RegionExtractor(1 << 46, 1 << 30, num_regions=100).extract(np.array([99, 0, 7], np.int32))
    assert group.ptrs.tolist() == [(1 << 46) + (block << 30) for block in (99, 0, 7)]
    assert group.bytes_per_region == 1 << 30
    assert RegionExtractor(np.array([1000, 5000]), 10).extract([1, 2]).ptrs.tolist() == [1010, 5020]
    assert RegionExtractor(1000, 10).extract([]).ptrs.tolist() == []


@pytest.mark.parametrize("ids", [[-1], [0, 4], [1.5], [True]])
def test_the_extractor_refuses_ids_outside_the_pool(ids):
    with pytest.raises(ValueError, match="block ids"):
        RegionExtractor(1000, 10, num_regions=4).extract(ids)


def test_the_extractor_refuses_empty_blocks():
    with pytest.raises(ValueError, match="positive"):
        RegionExtractor(1000, 0)


MOST = (1 << 63) - 1


@pytest.mark.parametrize(
    "wanted", [(105, MOST), (MOST, MOST), (-MOST, MOST), (-MOST - 1, 1), (105, -MOST - 1)]
)
def test_numbers_that_overflow_are_not_covered(wanted):
    assert not RangeSet.of([host((0, 10), (100, 10))]).covers(host(wanted))
