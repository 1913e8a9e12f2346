import subprocess
import sys

import pytest

from testbed import ROOT
from testbed.processes import PATIENCE
from testbed.transfer.harness import PATHS, rigged


def run(*arguments):
    command = [sys.executable, ROOT / "examples/kv_blocks.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_the_example_moves_the_chosen_blocks(path):
    with rigged(path) as rig:
        result = run(rig.backend, "--blocks", "63", "0", "9")
    assert result.returncode == 0, result.stderr
    assert f"read blocks [63, 0, 9] over {rig.backend}, and they match" in result.stdout
    assert "decode says 'blocks [63, 0, 9] may be freed'" in result.stdout


def test_the_example_refuses_a_block_outside_the_pool():
    result = run("stream", "--blocks", "64")
    assert result.returncode == 1
    assert "do not all lie in the pool" in result.stderr
