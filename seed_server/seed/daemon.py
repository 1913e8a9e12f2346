"""The daemon's work, in order: check, listen, hold each MODEL, and then mirror and load what is added."""

import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rfork.checkpoint.stored import Checkpoint
from rfork.errors import RforkError, SettingsError
from rfork.settings import Settings
from rfork.swarm.transports import Transports
from rfork.util import threads
from rfork.util.log import format_bytes, logger
from seed_server.seed.cache import MemoryCache
from seed_server.seed.disk_cache import DiskCache
from seed_server.seed.models import identify, open_checkpoints

if TYPE_CHECKING:
    from rfork.swarm.node import SwarmNode


@dataclass(frozen=True)
class Options:
    """`Options` holds the daemon's own flags."""

    models: list[str]
    mirror: bool
    mirrored_models: list[str]
    max_memory: int | None
    max_file_memory: int
    poll_interval: float
    cache_dir: Path | None = None


class Daemon:
    """`Daemon` is one rfork-seed process."""

    def __init__(self, options: Options, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        self._cache = MemoryCache(options.max_memory)
        self._node: SwarmNode | None = None
        self._opening = threading.Lock()
        self._stopping = threading.Event()
        self._disk: DiskCache | None = None
        self._ready = False

    def run(self) -> None:
        """Run the daemon until it has been drained. It raises RforkError."""
        self._settings.checked_bind_host()
        Transports(self._settings).check_installed()
        if folder := self._options.cache_dir:
            if self._settings.caches == "off":
                raise SettingsError("--cache-dir would stay empty with --caches off: leave one of them out")
            self._disk = DiskCache(folder, self._options.max_file_memory)
        checkpoints = open_checkpoints(self._options.models, self._settings)
        if checkpoints:
            names = " with ".join(checkpoint.name for checkpoint in checkpoints)
            self._cache.check(names, sum(checkpoint.nbytes or 0 for checkpoint in checkpoints))
        self._serve(checkpoints)

    def close(self, drain_seconds: float) -> None:
        """Stop the daemon, from another thread. It does not wait for `run`, which may be stuck in storage."""
        with self._opening:
            self._stopping.set()
        if self._node is not None:
            self._node.close(drain_seconds)

    def _serve(self, checkpoints: list[Checkpoint]) -> None:
        # These import torch, which takes seconds that a mistyped MODEL should not cost.
        from rfork.swarm.node import SwarmNode
        from seed_server.seed.file_keeper import FileKeeper
        from seed_server.seed.mirror import Mirror
        from seed_server.seed.poller import Poller
        from seed_server.seed.routes import add_model_routes
        from seed_server.seed.store import ModelStore

        store = ModelStore(self._cache)
        with self._opening:
            if self._stopping.is_set():
                return
            routes = partial(add_model_routes, store=store)
            node = self._node = SwarmNode(self._settings, listen=True, more_routes=routes)
        if (seeder := node.seeder) is None:
            raise SettingsError(str(node.cannot_seed))
        seeder.ready_when = lambda: self._ready
        seeder.mirror = self._options.mirror
        poller = Poller(node.peers)
        if self._settings.caches != "off":
            keeper = FileKeeper(node, seeder, poller, self._options.max_file_memory, self._disk)
            threads.start("files", keeper.run, self._options.poll_interval)
        if self._options.mirror:
            store.mirror = Mirror(node, seeder, self._cache, poller, self._options.mirrored_models)
        logger.info("rfork: listening on %s", seeder.url)
        print(seeder.url, flush=True)
        try:
            for checkpoint, identity in identify(checkpoints, self._settings):
                store.add(checkpoint, identity, required=True)
            while not seeder.draining:
                if not self._ready and store.has_required and not (store.mirror and store.mirror.step()):
                    self._ready = True
                    logger.info("rfork: ready at %s, holding %s", seeder.url, format_bytes(self._cache.used))
                elif not (store.load_next(node) or (store.mirror and store.mirror.step())):
                    store.changed.wait(self._options.poll_interval)
        except RforkError:
            if not seeder.draining:  # Or `rfork drain` came first.
                raise
