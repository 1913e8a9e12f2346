"""Hosts that share one stand-in fabric, and an Ethernet for their TCP."""

import os
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from testbed.hosts import network
from testbed.peer import Peer

MOONCAKES = INSTALLED, NEWER = "0.3.13", "0.3.14"

_HERE = Path(__file__).parent
_LIBRARY = Path(sys.prefix, "stand-in-verbs")
# `struct shared` in verbs.c.
_COUNTS, _REGISTRATION = struct.Struct("II"), struct.Struct("iiiQQ")


class Registration(NamedTuple):
    pid: int
    access: int
    rail: int
    address: int
    length: int


def build_library():
    subprocess.run([_HERE / "build.sh", _LIBRARY, sys.executable], check=True, timeout=300)


class Fabric(ExitStack):
    """`peer(n)` starts a process on host n. Raises NoNamespaces."""

    def __init__(self, folder, mooncake, hosts=4):
        super().__init__()
        self._folder = folder
        self._wheel = [] if mooncake == INSTALLED else [str(_LIBRARY / f"mooncake-{mooncake}")]
        self.hosts = self.enter_context(network([None] * hosts))

    def peer(self, host, nics="mlx5_0,mlx5_1", **env):
        (tmpdir := self._folder / f"host-{host}").mkdir(exist_ok=True)
        env |= {
            "STANDIN_FABRIC": str(self._folder),
            "STANDIN_NICS": nics,
            "LD_LIBRARY_PATH": os.pathsep.join([str(_LIBRARY), *self._wheel]),
            "PYTHONPATH": "".join(self._wheel),
            "TMPDIR": str(tmpdir),
            "RFORK_HOST": self.hosts[host].address,
        }
        prefix = self.hosts[host].command("unshare", "--mount", _HERE / "with-devices.sh")
        peer = Peer(env, prefix)
        self.callback(lambda: print(f"--- peer {peer.pid} on host {host} ---\n{peer.output}"))
        self.callback(peer.kill)
        return peer

    @contextmanager
    def held(self):
        """Requests wait on the wire, and land afterwards."""
        (self._folder / "held").touch()
        try:
            yield
        finally:
            (self._folder / "held").unlink()

    def registrations(self, peer):
        """All that the process has registered now, once for each device."""
        table = (self._folder / "fabric").read_bytes()
        count, _ = _COUNTS.unpack_from(table)
        entries = _REGISTRATION.iter_unpack(table[_COUNTS.size :][: (count + 1) * _REGISTRATION.size])
        return [each for each in map(Registration._make, entries) if each.pid == peer.pid and each.access]
