"""Hosts differ where their compiled code could, and nowhere else."""

from types import SimpleNamespace

import pytest
import torch

from rfork.caches.platform import instruction_set, platform_traits
from rfork.engine.device_traits import device_traits
from testbed.kernels.flashinfer_roles import toolkit
from testbed.swarm.file_sets import write_tree

X86 = "processor\t: 0\nflags\t\t: fpu sse2 avx2 fma {}\nvmx flags\t: ept\n"
WHEEL = "triton/_C/libtriton.so,sha256=abc,9\n"


@pytest.mark.parametrize("flag", ["avx512f", "avx512_bf16", "amx_tile", "avx_vnni", "bmi2", "f16c"])
def test_the_instruction_set_is_part_of_the_cache_identity(flag):
    assert instruction_set(X86.format(flag)) != instruction_set(X86.format(""))


def test_kernel_and_hypervisor_flags_are_not_part_of_the_cache_identity():
    flags = "hypervisor md_clear ibrs_enhanced flush_l1d ssbd pti user_shstk vmx"
    assert instruction_set(X86.format(flags)) == ["avx2", "fma", "sse2"]


def test_every_feature_of_an_arm_cpu_is_part_of_the_cache_identity():
    assert instruction_set("processor\t: 0\nFeatures\t: fp asimd sve2\n") == ["asimd", "fp", "sve2"]


@pytest.fixture
def traits_with(tmp_path_factory, monkeypatch):
    def traits(record):
        metadata = {"METADATA": b"Name: triton\nVersion: 3.9.0\n", "RECORD": record.encode()}
        site = tmp_path_factory.mktemp("site")
        write_tree(site / "triton-3.9.0.dist-info", metadata)
        monkeypatch.syspath_prepend(site)
        return platform_traits()

    return traits


def test_two_builds_of_one_version_differ(traits_with):
    ours, theirs = traits_with(WHEEL), traits_with(WHEEL.replace("abc", "xyz"))
    assert [name for name in ours if ours[name] != theirs[name]] == ["triton_build"]


def test_two_installs_of_one_wheel_have_the_same_cache_identity(traits_with):
    added = (
        "../../../bin/proton,sha256=def,9\ntriton/__pycache__/a.cpython-311.pyc,,\n"
        "triton-3.9.0.dist-info/INSTALLER,sha256=ghi,3\n"
    )
    assert traits_with(WHEEL) == traits_with(added + WHEEL)


def test_the_compiler_counts_and_may_be_missing(tmp_path, monkeypatch):
    usual = platform_traits()["compiler"]
    (tmp_path / "c++").touch(0o755)
    (tmp_path / "c++").write_text("#!/bin/sh\necho 'c++ (Other) 99.1'\n")
    found = []
    for command in ("env g++", tmp_path / "c++", tmp_path / "missing"):
        monkeypatch.setenv("CXX", str(command))
        found.append(platform_traits()["compiler"])
    assert found == [usual, "(Other) 99.1", "none"]


@pytest.fixture
def card(monkeypatch):
    h100 = {"name": "NVIDIA H100", "major": 9, "minor": 0, "multi_processor_count": 132}

    def traits(index=0, **changes):
        properties = SimpleNamespace(**h100 | {"total_memory": 81_000 << 20} | changes)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: index)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return device_traits()

    return traits


@pytest.mark.parametrize(
    "other",
    [
        {"name": "NVIDIA H200"},
        {"minor": 1},
        {"multi_processor_count": 60},
        {"total_memory": 40 << 30},
        {"index": 1},
    ],
)
def test_another_gpu_model_has_another_cache_identity(card, other):
    assert card(**other) != card()


def test_a_few_mib_of_gpu_memory_do_not_change_the_cache_identity(card):
    assert card(total_memory=81_080 << 20) == card()


def test_the_toolkit_is_the_one_that_would_compile(card, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert card()["gpu_toolkit"] == "none"
    toolkit(tmp_path / "cuda")
    assert card()["gpu_toolkit"] == "13.0.88"
