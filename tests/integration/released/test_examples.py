"""The release's examples, unchanged, on today's code."""

import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from testbed.processes import free_port
from tests.integration.released.trees import TRANSPORTS, needs_mooncake

pytestmark = pytest.mark.full


def test_python_api(old, new):
    output = new.run(sys.executable, old.root / "examples/python_api.py")
    assert "first: from storage\nsecond: from peer\nsame output: True\n" in output


@pytest.mark.parametrize("backend", TRANSPORTS)
def test_kv_blocks(old, new, backend):
    output = new.run(sys.executable, old.root / "examples/kv_blocks.py", backend)
    assert f"read blocks [7, 2, 40] over {backend}, and they match" in output
    assert "decode says 'blocks [7, 2, 40] may be freed'" in output


@needs_mooncake
def test_raw_client(old, new, tmp_path):
    (tmp_path / "token").write_text("a-token")
    seed = new.call("replica:load", transport="mooncake", token_file=str(tmp_path / "token"))
    arguments = seed["url"], seed["key"], "2.bias", tmp_path / "bias"
    new.run(sys.executable, old.root / "examples/raw_client.py", *arguments, env={"RFORK_TOKEN": "a-token"})
    assert (tmp_path / "bias").read_bytes().hex() == new.call("replica:stored_bytes", "2.bias")


def test_warm_cluster(old, new, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "test"}')
    save_file({"weight": np.arange(1 << 20, dtype=np.float32)}, tmp_path / "model.safetensors")
    script = old.root / "examples/warm_cluster.sh"
    output = new.run(script, tmp_path, "rfork", "explain", env={"PLANNER_PORT": str(free_port())})
    assert (output.count(": read storage in"), output.count(": forked 4.00 MiB")) == (1, 1), output
