"""What a process is in one round: a seed or a reader of weights, of compile caches or of a checkpoint."""

import faulthandler
import functools
import gc
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

import rfork
from rfork.caches.cache import Cache
from rfork.caches.file_set import pack
from rfork.caches.key import CacheKey
from rfork.engine.compile_once import CompileOnce
from rfork.settings import Settings
from rfork.swarm.fetching import shared_reading
from rfork.swarm.node import SwarmNode
from rfork.util.memory import host_view
from rfork.util.ranks import Ranks
from seed_server.seed.daemon import Daemon, Options
from testbed.swarm import file_sets, models
from testbed.swarm.models import MIB
from testbed.warm_seed.readers import shrink_window

WEIGHTS_MIB, CACHES_MIB, CHECKPOINT_MIB = 8, 4, 16
ORIGIN_SECONDS = 0.8
_POLL_SECONDS = 0.05

_member = None


def become(kind, settings):
    global _member
    _member = kind(settings)


def do(method, *arguments):
    return getattr(_member, method)(*arguments)


def print_stacks():
    faulthandler.dump_traceback()


class Member:
    """`serve` with `other` gives bytes that no reader wants. `held` gives names and digests of what it has."""

    def __init__(self, settings):
        self.settings = settings
        self.undo = ExitStack()
        self._origin_uses = 0
        self._origin_fails = threading.Event()

    def origin_uses(self):
        return self._origin_uses

    def break_origin(self):
        self._origin_fails.set()

    def corrupt(self):
        """One bit in each chunk, behind the seed's back."""
        for view in self.memory():
            np.frombuffer(view, np.uint8)[7::MIB] ^= 1

    def close(self):
        self.undo.close()

    def leave(self):
        self.close()
        gc.collect()

    def _use_origin(self):
        self._origin_uses += 1
        if self._origin_fails.wait(ORIGIN_SECONDS):
            raise OSError("the volume is gone")


class Weights(Member):
    """Through `rfork.serve` and `rfork.load`."""

    @staticmethod
    @functools.cache
    def expected():
        return list(models.digest(models.weights(WEIGHTS_MIB)).items())

    def serve(self, _model, other):
        self._module = models.weights(WEIGHTS_MIB, 1 + other)
        self.undo.callback(rfork.serve(self._module, "other" if other else "m", **self.settings).close, 0)

    def load(self, _model):
        def from_storage(module):
            self._use_origin()
            models.fill(module, 1)

        self._module = models.weights(WEIGHTS_MIB, 0)
        self.undo.callback(rfork.load(self._module, "m", from_storage, **self.settings).close, 0)

    def held(self):
        return list(models.digest(self._module).items())

    def memory(self):
        return [host_view(tensor.data_ptr(), tensor.nbytes) for tensor in self._module.buffers()]


class Caches(Member):
    """As a vLLM worker takes them. The other set has the same identity, and a stranger's signature."""

    def __init__(self, settings):
        super().__init__(settings)
        self.scratch = tempfile.TemporaryDirectory()
        self._cache = Cache("kernels", Path(self.scratch.name))

    @staticmethod
    @functools.cache
    def tree(variant=0):
        dice = np.random.default_rng(variant)
        return {f"kernel{n // 2}/{n}.so": dice.bytes(MIB // 2) for n in range(2 * CACHES_MIB)}

    @classmethod
    def expected(cls):
        return digests(sorted(cls.tree().items()))

    def serve(self, _model, other):
        file_sets.write_tree(self._cache.folder, self.tree(int(other)))
        key = CacheKey("a stranger's") if other else file_sets.KEY
        self._files = pack(file_sets.identity(), [self._cache], key)
        self._join().seeder.publish(self._files.payload(), "caches")

    def load(self, _model):
        caches = CompileOnce(file_sets.identity(), file_sets.KEY, self._join(), Ranks(), [], "chaos")
        caches.before_compiling(is_warm=False, waits=True)
        caches.install([self._cache])
        if compiles := not self.held():
            self._use_origin()
            file_sets.write_tree(self._cache.folder, self.tree())
        caches.offer(lambda: [self._cache], {}, compiled=compiles)

    def held(self):
        return digests(sorted(file_sets.read_tree(self._cache.folder).items()))

    def memory(self):
        return [self._files.buffer.view]

    def leave(self):
        super().leave()
        self.scratch.cleanup()

    def _join(self):
        return self.undo.enter_context(SwarmNode(Settings.resolve(self.settings), listen=True))


class CheckpointReader(Member):
    """Through `rfork.read_checkpoint`, with a window and lanes as small, for its checkpoint, as a large model's."""

    def __init__(self, settings):
        super().__init__(settings)
        shrink_window(6 * MIB)
        shared_reading._STORAGE_LANES = 2
        self._given = []

    def load(self, model):
        with rfork.read_checkpoint(model, **self.settings) as tensors:
            for name, tensor in tensors:
                self._given += digests([(name, tensor.numpy())])

    def held(self):
        return self._given


class CheckpointSeed(CheckpointReader):
    """rfork-seed's daemon, without the seconds that a new interpreter takes to import torch."""

    def serve(self, model, other):
        self.load(f"{model}-other" if other else model)

    def load(self, model):
        settings = Settings.resolve(self.settings | {"caches": "off"})
        self._daemon = Daemon(Options([model], False, [], None, 0, _POLL_SECONDS), settings)
        running = self.undo.enter_context(ThreadPoolExecutor()).submit(self._daemon.run)
        self.undo.callback(self._daemon.close, 0)
        while not self._daemon._ready:
            time.sleep(_POLL_SECONDS)
            if running.done():
                return running.result()
        [self._publication] = [p for p in self._daemon._node.seeder.offered() if p.complete]
        return None

    def held(self):
        if not self._daemon._ready:
            return []
        return digests(zip((v.name for v in self._publication.manifest.views), self.memory(), strict=True))

    def memory(self):
        places = zip(self._publication.placement.addresses, self._publication.manifest.storages, strict=True)
        return [host_view(address, storage.nbytes) for address, storage in places]


def digests(pairs):
    return [(name, xxh3_64_hexdigest(content)) for name, content in pairs]
