"""Where each library's cache lies, and which of its files are offered."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from rfork.caches.cache import KernelCache
from rfork.caches.file_set import Growth
from rfork.caches.kernels import StartupPlans, TritonCache
from testbed.kernels.homes import Home, names_in
from testbed.swarm.file_sets import read_tree, write_tree

WORKSPACE = ".cache/flashinfer/0.7.0/90a"
TUNING = ".cache/vllm/flashinfer_autotune_cache/0.7.0/90a/c0ffee"
OFFERED = [
    ".cache/vllm/triton/LAUNCHER/cuda_utils.cpython-311-x86_64-linux-gnu.so",
    ".cache/vllm/triton/TUNED/gemm.autotune.json",
    *(f".cache/vllm/deep_gemm/cache/gemm.1/{name}" for name in (".committed", "kernel.cubin", "meta.json")),
    ".cache/flashinfer/cubins/12ab/fmha/kernel.cubin",
    f"{WORKSPACE}/cached_ops/quantize_sm90a_cute_dsl/meta.json",
    f"{WORKSPACE}/cached_ops/quantize_sm90a_cute_dsl/k4096.o",
    ".tensorrt_llm/cache/gemm_64_64_Normal/nvcc_kernel.cubin",
    f"{TUNING}/autotune_configs_dp0_rank0.json",
    f"{TUNING}/autotune_configs_dp0_rank1.json",
    ".cache/flashinfer/autotune/v2/5eed/manifest.json",
    ".cache/flashinfer/autotune/v2/5eed/entries/0b.json",
]
KEPT_BACK = [
    ".cache/vllm/triton/LAUNCHER/tmp.pid_7_a1/cuda_utils.cpython-311-x86_64-linux-gnu.so",
    ".cache/vllm/triton/HALF/gemm.cubin",
    ".cache/vllm/triton/TORN/__grp__gemm.json",
    ".cache/vllm/triton/.rfork-staging-1/left.so",
    ".cache/vllm/deep_gemm/cache/gemm.1/kernel.sass",
    ".cache/vllm/deep_gemm/cache/gemm.2/kernel.cu",
    ".cache/vllm/deep_gemm/tmp/a1/kernel.cubin",
    ".cache/flashinfer/cubins/12ab/fmha/kernel.cubin.lock",
    ".cache/flashinfer/cubins/12ab/fmha/other.cubin.a1.tmp",
    ".tensorrt_llm/tmp/gemm_64_64_Normal_a1/nvcc_kernel.cubin",
    f"{WORKSPACE}/flashinfer_jit.log",
    f"{WORKSPACE}/autotune/pcie.json",
    f"{WORKSPACE}/cached_ops/tmp/quantize_sm90a_cute_dsl.lock",
    f"{WORKSPACE}/cached_ops/quantize_sm90a_cute_dsl/k512.o.tmp.7",
    f"{WORKSPACE}/cached_ops/half_sm90a_cute_dsl/k512.o",
    f"{TUNING}/.autotune_configs_dp0_rank2.json.a1.tmp",
    ".cache/flashinfer/autotune/v2/5eed/entries/.autotune_a1.tmp",
]


def tree(names, suffix=""):
    return {name: (name + suffix).encode() for name in names}


@pytest.fixture
def files(tmp_path):
    return Home(write_tree(tmp_path / "first", tree(OFFERED + KEPT_BACK))).pack()


def test_complete_entries_move_and_nothing_else(files, tmp_path):
    second = Home(tmp_path / "second")
    second.install(files)
    assert read_tree(second.folder) == tree(OFFERED)


@pytest.mark.parametrize(
    ("variable", "value", "lands"),
    [
        ("TRITON_CACHE_DIR", "{}", "TUNED/gemm.autotune.json"),
        ("TRITON_HOME", "{}", ".triton/cache/TUNED/gemm.autotune.json"),
        ("DG_JIT_CACHE_DIR", "{}:/a/read-only/root", "cache/gemm.1/kernel.cubin"),
        ("FLASHINFER_WORKSPACE_BASE", "{}", ".cache/flashinfer/cubins/12ab/fmha/kernel.cubin"),
        ("FLASHINFER_CUBIN_DIR", "{}", "12ab/fmha/kernel.cubin"),
        ("TRTLLM_DG_CACHE_DIR", "{}", "cache/gemm_64_64_Normal/nvcc_kernel.cubin"),
        ("FLASHINFER_AUTOTUNE_CACHE_DIR", "{}", "v2/5eed/entries/0b.json"),
        ("VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "{}", "v2/5eed/entries/0b.json"),
    ],
)
def test_an_environment_variable_changes_a_caches_directory(files, tmp_path, variable, value, lands):
    Home(tmp_path / "second", **{variable: value.format(tmp_path / "volume")}).install(files)
    assert (tmp_path / "volume" / lands).is_file()


def test_the_tuning_of_two_peers_is_not_mixed(files, tmp_path):
    own = tree([f"{TUNING}/autotune_configs_dp0_rank0.json"], " of another peer")
    second = Home(write_tree(tmp_path / "second", own))
    second.install(files)
    assert {name: text for name, text in read_tree(second.folder).items() if TUNING in name} == own


def test_a_triton_kernel_that_lacks_a_file_is_not_offered(tmp_path):
    group = json.dumps({"child_paths": {"k.cubin": "/x/k.cubin", "k.json": "/x/k.json"}}).encode()
    home = Home(tmp_path)
    write_tree(home.cache_root / "triton" / "KEY", {"__grp__k.json": group, "k.json": b"{}"})
    assert names_in(home.pack()) == []
    write_tree(home.cache_root / "triton" / "KEY", {"k.cubin": b"code"})
    assert len(names_in(home.pack())) == 3


def test_a_large_cache_offers_its_newest_entries(tmp_path):
    for age, name in enumerate("bdac"):
        write_tree(tmp_path, {name: bytes(10)})
        os.utime(tmp_path / name, (0, 1000 - age))
    assert [path.name for path in KernelCache("large", tmp_path, max_bytes=25).entries()] == ["b", "d"]


def test_a_plan_that_an_earlier_process_left_is_not_offered(tmp_path, monkeypatch):
    plans = StartupPlans(tmp_path, settings=0.9)
    write_tree(plans.folder, {"startup_plan_1.json": b"{}", "startup_plan_2.json.tmp.7": b"{"})
    assert [path.name for path in plans.entries()] == ["startup_plan_1.json"]
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() + 60)
    assert list(plans.entries()) == []


def test_a_kernel_that_takes_long_to_compile_is_noticed(tmp_path):
    growth = Growth(lambda: [TritonCache("triton", tmp_path)], None)
    (tmp_path / "KEY").mkdir()
    os.utime(tmp_path / "KEY", (0, 0))
    assert not any(growth.has_new_entries() for _ in range(3))
    write_tree(tmp_path, {"KEY/gemm.autotune.json": b"{}"})
    assert any(growth.has_new_entries() for _ in range(3))


def test_finding_the_caches_imports_no_compiler(tmp_path):
    code = (
        "import sys, pathlib, rfork.caches.kernels as c, rfork.caches.platform as p;"
        "[list(cache.entries()) for cache in c.kernel_caches(pathlib.Path())]; p.platform_traits();"
        "print(sorted({'triton', 'flashinfer', 'torch', 'vllm'} & sys.modules.keys()))"
    )
    env = os.environ | {"HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True) == "[]\n"
