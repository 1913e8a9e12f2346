"""The memory of a checkpoint seed, and of a replica's staging."""

import pytest

from rfork.swarm.fetching.window import window_bytes
from testbed.warm_seed import checkpoints
from testbed.warm_seed.checkpoints import MIB
from testbed.warm_seed.staging import staging_of

pytestmark = pytest.mark.full


def test_a_seed_needs_little_more_than_the_weights_and_a_reader_stages_a_bounded_amount(seed, tmp_path):
    # Each is larger than its bound, so a reader that fetched without limit would show.
    shapes = {"small": [8 * MIB] * 96, "large": [300 * MIB] * 3}
    folders = {name: checkpoints.hollow(tmp_path / name, sizes) for name, sizes in shapes.items()}
    total = sum(map(sum, shapes.values()))
    first = seed(*folders.values())
    second = seed(*folders.values())
    assert [report.source for report in second.reports()] == ["peer", "peer"]

    staged = staging_of([checkpoints.identity_of(folder) for folder in folders.values()])
    assert 8 * MIB < staged[0] <= 512 * MIB
    # The window, the tensor that the loop holds, and the next. Threads and buffers come on top.
    assert 300 * MIB < staged[1] <= window_bytes(900 * MIB) + 2 * 300 * MIB + 16 * MIB
    for daemon in (first, second):
        assert total < daemon.memory("VmHWM") <= total + 400 * MIB
