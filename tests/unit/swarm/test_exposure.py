from types import SimpleNamespace

import numpy as np
import pytest

from rfork.loading.host_checkpoint import HostCheckpoint
from rfork.payload import HOST
from rfork.swarm.exposure import LEAST_BYTES, MAX_REGIONS, exposed_ranges, within
from rfork.transfer.ranges import RangeSet, engine_regions
from rfork.transfer.types import MemoryType, descs_by_type
from rfork.updates.blocks import Region, map_blocks

HALF = LEAST_BYTES // 2


def segments(*ranges):
    return {
        index: SimpleNamespace(address=address, nbytes=nbytes, device_index=device, padding=0)
        for index, (address, nbytes, device) in enumerate(ranges)
    }


@pytest.mark.parametrize(
    ("ranges", "exposed"),
    [
        ([], []),
        ([(0, LEAST_BYTES - 1, HOST), (1 << 20, LEAST_BYTES, HOST), (1 << 30, 4, 0)], [1]),
        ([(HALF, HALF, HOST), (1 << 20, 4, HOST), (0, HALF, HOST)], [0, 2]),
        ([(0, HALF, HOST), (HALF + 1, HALF, HOST)], []),
        ([(0, HALF, 0), (HALF, HALF, 1)], []),
        ([(0, HALF, HOST), (0, HALF, HOST)], []),
    ],
    ids=["none", "apart", "neighbours", "a gap of one byte", "two devices", "the same twice"],
)
def test_only_large_runs_of_segments_are_exposed(ranges, exposed):
    assert exposed_ranges(segments(*ranges)) == {index: ranges[index] for index in exposed}


def test_beyond_the_limit_the_smallest_are_left_out():
    ranges = [(index << 24, (4 << 20) + index, HOST) for index in range(MAX_REGIONS + 5)]
    assert list(exposed_ranges(segments(*ranges))) == list(range(5, MAX_REGIONS + 5))


def test_of_many_middling_segments_two_processes_expose_the_same():
    ranges = [(index << 20, 512 << 10, HOST) for index in range(2000)]
    assert (
        list(exposed_ranges(segments(*ranges)))
        == list(exposed_ranges(segments(*ranges[::-1])))
        == list(range(897))
    )


def in_a_host_checkpoint(sizes):
    return HostCheckpoint.allocate(
        SimpleNamespace(storages=[SimpleNamespace(nbytes=n) for n in sizes])
    ).extents


def in_a_version(sizes):
    region = Region()
    return map_blocks([region.reserve(size) for size in sizes])


@pytest.mark.parametrize("allocate", [in_a_host_checkpoint, in_a_version])
def test_a_checkpoint_in_memory_is_one_region_whatever_its_tensors_are(allocate):
    extents = allocate([4, 1000, 4] * 100)
    [descs] = descs_by_type(exposed_ranges(dict(enumerate(extents))).values())
    assert engine_regions(descs) == [(extents[0].address, 100 * (64 + 1024 + 64), 0)]


def test_a_chunk_is_within_a_set_only_whole_and_in_its_type_of_memory():
    registered = RangeSet({MemoryType.DRAM: [(100, 200)], MemoryType.VRAM: [(300, 400)]})
    chunks = [(100, 100, HOST), (99, 2, HOST), (150, 51, HOST), (300, 10, HOST), (300, 10, 1), (100, 10, 0)]
    addresses, lengths, devices = np.array(chunks).T
    assert np.flatnonzero(within(registered, (addresses, devices), lengths)).tolist() == [0, 4]
