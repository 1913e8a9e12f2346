"""A user's home, with the processes that compile there and the moves of its caches."""

import os
import sys
from contextlib import ExitStack
from unittest import mock

from rfork.caches.file_set import pack
from rfork.caches.install import install
from rfork.caches.kernels import kernel_caches
from testbed.peer import Peer
from testbed.swarm.file_sets import KEY, identity

_MOVE_CACHES = ("TRITON_", "FLASHINFER_", "DG_JIT_", "TRTLLM_", "VLLM_", "XDG_")


class Home:
    """`env` is what its processes have besides `HOME`."""

    def __init__(self, folder, **env):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.cache_root = folder / ".cache" / "vllm"
        self.env = {"HOME": str(folder), **{name: str(value) for name, value in env.items()}}

    def run(self, function, *args, **keywords):
        """In a new process, which remembers nothing."""
        with self._entered():
            peer = Peer()
        try:
            return peer.call(function, *args, **keywords)
        finally:
            print(peer.output)
            peer.close()

    def pack(self):
        with self._entered():
            return pack(identity(), kernel_caches(self.cache_root), KEY)

    def install(self, files):
        with self._entered():
            return install(files, kernel_caches(self.cache_root))

    def _entered(self):
        others = {name: value for name, value in os.environ.items() if not name.startswith(_MOVE_CACHES)}
        libraries = self.env.get("PYTHONPATH", "").split(os.pathsep)
        stack = ExitStack()
        stack.enter_context(mock.patch.dict(os.environ, others | self.env, clear=True))
        stack.enter_context(mock.patch.object(sys, "path", [*filter(None, libraries), *sys.path]))
        return stack


def names_in(files):
    return sorted(file.name for entry in files.manifest.entries for file in entry.files)
