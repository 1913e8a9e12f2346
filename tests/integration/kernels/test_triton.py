"""Real Triton compiles for an H100 under one home, and finds its work under another."""

import shutil

import pytest

from testbed.kernels.homes import Home, names_in
from testbed.kernels.triton_roles import start_up

pytestmark = pytest.mark.slow


def test_a_moved_cache_hits(tmp_path):
    first = Home(tmp_path / "first")
    results, work = first.run(start_up, first.cache_root, best_block=128)
    assert work == ["compiled", "tuned", "built"]
    files = first.pack()
    assert not [name for name in names_in(files) if name.endswith((".ptx", ".llir", ".ttir"))]
    shutil.rmtree(first.folder)

    # By way of a second home, which offers what it was given.
    second = Home(tmp_path / "second", TRITON_HOME=tmp_path / "triton-home")
    assert second.install(files) == {"triton": 3}
    files = second.pack()
    shutil.rmtree(tmp_path / "triton-home")

    third = Home(tmp_path / "third", TRITON_CACHE_DIR=tmp_path / 'chösen "a"')
    third.install(files)
    assert third.run(start_up, third.cache_root, best_block=32) == (results, [])
