"""FlashInfer's real JIT and real ninja: a moved module is not rebuilt, and is never the wrong one."""

import os
import shutil
import time

import pytest

from testbed.kernels import flashinfer_roles as roles
from testbed.kernels.flashinfer_roles import build_and_call, only_generate
from testbed.kernels.homes import Home, names_in

pytestmark = pytest.mark.slow

BUILT, HIT = 2, 0  # Runs of the compiler: to compile, and to link.


@pytest.fixture
def home(tmp_path):
    """`home(name)`: with a FlashInfer of its own, which is newer than all that was built before."""
    toolkit = roles.toolkit(tmp_path / "cuda")

    def make(name, **env):
        site = roles.install_jit(tmp_path / name / "site")
        return Home(tmp_path / name, PYTHONPATH=site, **toolkit | env)

    return make


@pytest.fixture
def built(home):
    first = home("first")
    assert first.run(build_and_call) == (107, BUILT)
    return first


def modules_in(files):
    return [name for name in names_in(files) if name.endswith(".so")]


def as_a_new_pod(home):
    """The same image, with nothing built."""
    shutil.rmtree(home.folder / ".cache")


def test_a_module_is_not_rebuilt_at_the_same_path_and_moves_on(built):
    for _ in range(2):
        files = built.pack()
        assert modules_in(files) and not [
            name for name in names_in(files) if name.endswith((".lock", ".log"))
        ]
        as_a_new_pod(built)
        built.install(files)
        assert built.run(build_and_call) == (107, HIT)


def test_a_module_is_built_again_at_another_path(home, built):
    second = home("second")
    second.install(built.pack())
    assert not list(second.folder.rglob("*.so"))
    assert second.run(build_and_call) == (107, BUILT)


@pytest.mark.parametrize(("change", "answer"), [({"value": 8}, 108), ({"flags": ["-DBIAS=200"]}, 207)])
def test_another_source_or_flag_is_built_here(built, change, answer):
    files = built.pack()
    as_a_new_pod(built)
    built.install(files)
    assert built.run(build_and_call, **change) == (answer, BUILT)


def test_a_module_is_not_put_beside_the_older_sources_of_another(built):
    files = built.pack()
    as_a_new_pod(built)
    built.run(only_generate, 8)
    os.utime(next(built.folder.rglob("value.inc")), (1, 1))
    built.install(files)
    assert built.run(build_and_call, value=8) == (108, BUILT)


def test_a_module_from_a_host_whose_clock_is_ahead_is_not_taken(built):
    os.utime(next(built.folder.rglob("answer.so")), (time.time() + 3600,) * 2)
    files = built.pack()
    assert modules_in(files)
    as_a_new_pod(built)
    built.install(files)
    assert not list(built.folder.rglob("*.so"))


def test_a_module_that_is_out_of_date_is_not_offered(built):
    assert modules_in(built.pack())
    built.run(only_generate, 8)
    assert not modules_in(built.pack())
