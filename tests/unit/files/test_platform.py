"""Hosts differ where their compiled code could, and nowhere else."""

import pytest

from rfork.files.platform import instruction_set, platform_traits
from testbed.swarm.file_sets import write_tree

X86 = "processor\t: 0\nflags\t\t: fpu sse2 avx2 fma {}\nvmx flags\t: ept\n"
WHEEL = "triton/_C/libtriton.so,sha256=abc,9\n"


@pytest.mark.parametrize("flag", ["avx512f", "avx512_bf16", "amx_tile", "avx_vnni", "bmi2", "f16c"])
def test_an_instruction_set_counts(flag):
    assert instruction_set(X86.format(flag)) != instruction_set(X86.format(""))


def test_the_kernel_and_the_hypervisor_do_not():
    flags = "hypervisor md_clear ibrs_enhanced flush_l1d ssbd pti user_shstk vmx"
    assert instruction_set(X86.format(flags)) == ["avx2", "fma", "sse2"]


def test_all_of_an_arm_cpu_counts():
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


def test_two_installs_of_one_wheel_do_not(traits_with):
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
