"""Engines between two network namespaces of the test's own, joined by a cable that leads nowhere else."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import pytest

from testbed.transfer import roles
from testbed.transfer.buffers import MIB
from testbed.transfer.harness import rigged

pytestmark = pytest.mark.full

SEED, READER = "198.18.0.1", "198.18.0.2"
KNOCK = """
import socket, sys
host, *ports = sys.argv[1:]
print([int(port) for port in ports if socket.socket().connect_ex((host, int(port))) == 0])
"""


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def hosts():
    """The command prefixes that run on the seed's host and on the reader's."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("ss")):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"rfork-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                run("ip", "netns", "add", name)
                stack.callback(run, "ip", "netns", "delete", name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr}")
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, (SEED, READER), strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for link in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", link, "up")
        # The kernel takes up to a second to call a link running, and UCX passes over one that is not.
        deadline = time.monotonic() + 10
        while not all("state UP" in run("ip", "-n", name, "link", "show", "wire") for name in names):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield [("ip", "netns", "exec", name) for name in names]


def open_ports(seed_host, caller, address):
    ports = {line.split()[3].rpartition(":")[2] for line in run(*seed_host, "ss", "-Hltn").splitlines()}
    return json.loads(run(*caller, sys.executable, "-c", KNOCK, address, *ports))


@pytest.mark.parametrize("path", ["mooncake", "nixl"])
def test_an_engine_on_loopback_is_unreachable_from_another_interface(hosts, path):
    seed_host, reader_host = hosts
    with rigged(path) as rig:
        rig.peer(prefix=seed_host, use_listen_thread=False).call(roles.describe)
        assert open_ports(seed_host, seed_host, "127.0.0.1")
        assert not open_ports(seed_host, reader_host, SEED)
        rig.peer(prefix=seed_host, use_listen_thread=False, host=SEED).call(roles.describe)
        assert open_ports(seed_host, reader_host, SEED)


@pytest.mark.parametrize("path", ["stream", "mooncake", "nixl-tcp"])
def test_reads_cross_the_cable_and_end_when_it_is_cut(hosts, path):
    seed_host, reader_host = hosts
    with rigged(path) as rig:
        seed = rig.peer(prefix=seed_host, host=SEED, security={"token": "t"})
        reader = rig.peer(prefix=reader_host, host=READER, security={"token": "t"}, timeout=1)
        remote = seed.call(roles.allocate, rig.kind, [8 * MIB], seed=1)
        reader.call(roles.keep_reading, seed.call(roles.describe), remote)
        run(*seed_host, "ip", "address", "flush", "dev", "wire")
        assert reader.call(roles.reads_end_within, 5)
        # Now packets vanish, so a first contact gets no answer at all.
        assert reader.call(roles.seconds_to_fail, seed.call(roles.describe), remote) < 5
        assert reader.call(roles.close_and_free) < 4
        assert seed.call(roles.close_and_free) < 4
