"""FlashInfer's real JIT and real ninja: a moved module is not rebuilt, and is never the wrong one."""

import os
import shutil
import time

import pytest

from rfork.caches.kernels import ninja
from testbed.kernels import flashinfer_roles as roles
from testbed.kernels.flashinfer_roles import build_and_call, only_generate
from testbed.kernels.homes import Home, names_in

pytestmark = pytest.mark.slow

BUILT, HIT = 2, 0  # Runs of the compiler: to compile, and to link.
# The distribution's is older than the one from PyPI, and hashes its commands differently.
NINJAS = list(filter(None, [str(roles.NINJA), shutil.which("ninja", path=os.defpath)]))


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


def test_a_moved_module_is_not_rebuilt_and_moves_on(home, built, tmp_path):
    files = built.pack()
    assert not [name for name in names_in(files) if name.endswith((".lock", ".log"))]
    shutil.rmtree(built.folder)
    second = home("a-longer-second")
    second.install(files)
    assert second.run(build_and_call) == (107, HIT)

    files = second.pack()
    shutil.rmtree(second.folder)
    (tmp_path / "volume").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "volume")
    third = home(
        "third", FLASHINFER_WORKSPACE_BASE=tmp_path / "link", FLASHINFER_CUBIN_DIR=tmp_path / "cubins"
    )
    third.install(files)
    assert third.run(build_and_call) == (107, HIT)
    assert modules_in(third.pack())


@pytest.mark.parametrize(("change", "answer"), [({"value": 8}, 108), ({"flags": ["-DBIAS=200"]}, 207)])
def test_another_source_or_flag_is_built_here(home, built, change, answer):
    second = home("second")
    second.install(built.pack())
    assert second.run(build_and_call, **change) == (answer, BUILT)


def test_a_module_is_not_put_beside_the_sources_of_another(home, built):
    second = home("second")
    second.run(only_generate, 8)
    second.install(built.pack())
    assert second.run(build_and_call, value=8) == (108, BUILT)


def test_a_module_that_is_out_of_date_is_not_offered(built):
    assert modules_in(built.pack())
    built.run(only_generate, 8)
    assert not modules_in(built.pack())


@pytest.mark.parametrize("program", NINJAS)
def test_ninja_accepts_a_written_log_for_commands_of_any_length(program, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", roles.toolkit(tmp_path / "cuda", program)["PATH"])
    edges = "".join(f"build {n}: make build.ninja\n  note = {'é' * 5}{'x' * n}\n" for n in range(130))
    (tmp_path / "build.ninja").write_text(f"rule make\n  command = : >$out # $note\n{edges}")
    ninja._ask(tmp_path)
    log = tmp_path / ninja.BUILD_LOG
    version = ninja.log_version(log.read_bytes())
    log.unlink()
    assert not ninja.is_up_to_date(tmp_path)
    ninja.write_build_log(tmp_path, version, ninja.commands(tmp_path), time.time_ns())
    assert ninja.is_up_to_date(tmp_path)
