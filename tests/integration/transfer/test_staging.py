"""The device paths of `stream`, without a device."""

import os
import shutil
import subprocess
import sys

import pytest

from testbed import ROOT
from testbed.processes import PATIENCE


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in CUDA driver needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "testbed/transfer/stand_in_cuda.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return folder


@pytest.mark.parametrize(
    "scenario",
    [
        "every_pair_of_memory_types",
        "failed_copies_return_their_buffers",
        "regions_stay_inside_their_allocations",
    ],
)
def test_on_a_stand_in_driver(driver_folder, scenario):
    libraries = os.pathsep.join(filter(None, (str(driver_folder), os.getenv("LD_LIBRARY_PATH"))))
    result = subprocess.run(
        [sys.executable, "-m", "testbed.transfer.on_stand_in_cuda", scenario],
        cwd=ROOT,
        env={**os.environ, "LD_LIBRARY_PATH": libraries},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
