"""How much host memory is left, under each kind of cgroup."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from rfork.loading import retention
from rfork.settings import Settings
from rfork.util.memory import available_memory

MACHINE = 1024_000


def v2(folder, limit, used, stat=""):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": value for name, value in files.items()}


def v1(folder, limit, used, stat=""):
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        pytest.param("0::/", {}, MACHINE, id="no cgroup files"),
        pytest.param(None, {}, MACHINE, id="a kernel without cgroups"),
        pytest.param("0::/", v2(".", "max", 5), MACHINE, id="no limit"),
        pytest.param("0::/", v2(".", 1000, 300), 700, id="a container"),
        pytest.param("0::/", v2(".", 10 * MACHINE, 0), MACHINE, id="a limit above the machine"),
        pytest.param("0::/", v2(".", 1000, 1200), 0, id="over the limit"),
        pytest.param(
            "0::/", v2(".", 1000, 900, "anon 400\nactive_file 200\ninactive_file 300"), 600, id="cache"
        ),
        pytest.param(
            "0::/pod/app", v2("pod", 1000, 800) | v2("pod/app", 900, 100), 200, id="a tighter parent"
        ),
        pytest.param("0::/outside/app", v2(".", 1000, 300), 700, id="the host's path"),
        pytest.param("3:cpu:/\n2:memory:/a", v1("a", 1000, 900, "total_inactive_file 50"), 150, id="v1"),
        pytest.param("2:memory:/", v1(".", (1 << 63) - 4096, 900), MACHINE, id="v1 with no limit"),
    ],
)
def test_available_memory_is_the_least_that_the_host_and_its_cgroups_allow(tmp_path, cgroup, files, expected):
    files = files | {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB"}
    for name, value in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n" if value != "" else "")
    assert available_memory(tmp_path) == expected


TIB = 1 << 40
COPIER = f"""
from rfork.util.memory import claim_memory
with claim_memory({TIB}):
    print(flush=True)
    input()
"""


@contextmanager
def another_process_copying():
    with subprocess.Popen(
        [sys.executable, "-c", COPIER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as copier:
        copier.stdout.readline()
        yield
        copier.kill()


def refusal(ranks_on_host=1):
    with retention.room_for_copy(TIB, ranks_on_host, Settings(stall_timeout=0.3)) as why_not:
        return why_not and why_not.detail


def test_a_host_copy_leaves_room_for_those_of_other_processes(monkeypatch):
    monkeypatch.setattr(retention, "available_memory", lambda: int(2.5 * TIB))
    with another_process_copying():
        assert refusal() is None
        assert refusal(ranks_on_host=2) is None, "a sibling was counted twice"
        with another_process_copying():
            assert "2560.00 GiB is available" in refusal()
        assert refusal() is None, "a killed process still holds its claim"
    assert refusal(ranks_on_host=3) is not None
