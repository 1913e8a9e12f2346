"""The daemon's work, in order: check, listen, hold each MODEL, mirror."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfork.errors import ForkError, Reason, SettingsError
from rfork.log import format_bytes, logger
from rfork.settings import Settings
from rfork.transfer.backends import ENGINES, is_installed
from seed_server.seed.budget import Budget
from seed_server.seed.checkpoint import Checkpoint
from seed_server.seed.models import identify, open_checkpoints

if TYPE_CHECKING:
    from rfork.swarm.node import SwarmNode


@dataclass(frozen=True)
class Options:
    models: list[str]
    mirror: bool
    mirrored_models: list[str]
    max_memory: int | None
    poll_interval: float


class Daemon:
    def __init__(self, options: Options, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        self._budget = Budget(options.max_memory)
        self._presence: SwarmNode | None = None
        self._opening = threading.Lock()
        self._stopping = threading.Event()
        self._ready = False

    def run(self) -> None:
        """Returns when there is nothing left to do but serve. Raises RforkError."""
        self._settings.checked_bind_host()
        if (transport := self._settings.transport) in ENGINES and not is_installed(transport):
            raise SettingsError(f"{transport} is not installed: pip install 'rfork[{transport}]'")
        checkpoints = open_checkpoints(self._options.models, self._settings)
        if checkpoints:
            names = " with ".join(checkpoint.name for checkpoint in checkpoints)
            self._budget.check(names, sum(checkpoint.nbytes or 0 for checkpoint in checkpoints))
        self._serve(checkpoints)

    def close(self, drain_seconds: float) -> None:
        """For another thread. It does not wait for `run`, which may be stuck in storage."""
        with self._opening:
            self._stopping.set()
        if self._presence is not None:
            self._presence.close(drain_seconds)

    def _serve(self, checkpoints: list[Checkpoint]) -> None:
        # These import torch, which takes seconds that a mistyped MODEL should not cost.
        from rfork.swarm.node import SwarmNode
        from seed_server.seed.holding import Holding
        from seed_server.seed.mirror import Mirror

        with self._opening:
            if self._stopping.is_set():
                return
            presence = self._presence = SwarmNode(self._settings, listen=True)
        if (node := presence.node) is None:
            raise SettingsError(str(presence.cannot_listen))
        node.ready_when = lambda: self._ready
        node.mirror = self._options.mirror
        logger.info("rfork: listening on %s", node.url)
        print(node.url, flush=True)
        try:
            for checkpoint, identity in identify(checkpoints, self._settings):
                Holding(checkpoint, identity, self._budget).load(presence, node)
        except ForkError as error:
            if error.reason is Reason.WITHDRAWN:
                return  # `rfork drain` came first.
            raise
        self._ready = True
        logger.info("rfork: ready at %s, holding %s", node.url, format_bytes(self._budget.used))
        if self._options.mirror:
            mirror = Mirror(node, presence.discovery, self._budget, self._options.mirrored_models)
            while not node.draining:
                if not mirror.step():
                    self._stopping.wait(self._options.poll_interval)
