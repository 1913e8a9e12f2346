"""The device paths of `stream`, without a device."""

import os
import shutil
import subprocess
import sys

import pytest

from testbed import ROOT
from testbed.processes import PATIENCE
from testbed.transfer import stand_in_cuda


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in CUDA driver needs gcc")
    return stand_in_cuda.build(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize(
    "scenario",
    [
        "every_pair_of_memory_types",
        "every_pair_with_copies_in_the_background",
        "scattered_ranges_share_buffers",
        "a_copy_is_under_way_while_the_socket_works",
        "no_copy_outlives_a_failed_transfer",
        "frozen_readers_leave_buffers_for_the_others",
        "a_paced_seed_sends_small_steps",
        "failed_copies_return_their_buffers",
        "regions_hold_no_more_of_an_allocation_than_the_tensors",
        "small_tensors_are_packed_for_a_stock_client",
    ],
)
def test_device_transfers_work_on_a_stand_in_cuda_driver(environment, scenario):
    result = subprocess.run(
        [sys.executable, "-m", "testbed.transfer.on_stand_in_cuda", scenario],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
