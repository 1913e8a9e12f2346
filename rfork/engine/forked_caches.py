"""The steps of forking compile caches that every engine takes: identifying them, and beginning to fetch them."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import torch

from rfork.caches.cache import Cache
from rfork.caches.key import CacheKey
from rfork.caches.manifest import files_identity
from rfork.caches.platform import platform_traits
from rfork.caches.torch_compile import InductorCache, pin_inductor_folder
from rfork.engine.agent import CompileCaches
from rfork.engine.compile_once import CompileOnce
from rfork.engine.device_traits import device_traits
from rfork.errors import ForkError, Reason, printable
from rfork.protocol.identity import Identity, digest_of
from rfork.report import CacheOutcome
from rfork.swarm.node import SwarmNode
from rfork.util.log import format_bytes, logger
from rfork.util.ranks import Ranks
from rfork.weights.inspecting import together


class ForkedCaches(CompileCaches, ABC):
    """This class fetches a rank's compile caches while its weights load. An engine's subclass says where they lie."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._swarm: CompileOnce | None = None
        """It exists once `start` has succeeded."""
        self._outcome = CacheOutcome(source="off")

    @abstractmethod
    def identify(self, key: CacheKey, hosts: list[str]) -> tuple[Identity, list[Cache]]:
        """Return the identity of this rank's caches, and its kernel caches. `hosts` names the host of each rank."""

    def start(self, node: SwarmNode, ranks: Ranks) -> None:
        if node.settings.caches == "off":
            return
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

        hosts = ranks.gather("hosts of the ranks", socket.gethostname())

        def identify() -> CacheKey:
            self._identity, self._kernels = self.identify(key := CacheKey.of(node.settings), hosts)
            return key

        if isinstance(key := together(ranks, "identifying the compile caches", identify), ForkError):
            self._outcome = CacheOutcome(source="off", reason=key.reason.value, detail=key.detail)
            logger.warning("rfork: compile caches are not forked: %s", printable(key.detail))
            return
        inductor = pin_inductor_folder(Path(default_cache_dir()), str(self._identity.weights_version))
        self._kernels.insert(0, InductorCache("inductor", inductor))
        self._swarm = CompileOnce(self._identity, key, node, ranks, list(self._kernels), self._model)


def compiled_identity(key: CacheKey, content: object, family: object, own: Mapping[str, str]) -> Identity:
    """Return the identity of a rank's compile caches on this host and device.

    Args:
        content: All that the caches depend on, apart from the platform.
        family: What models that share their kernels have in common, such as a model's fine-tunes.
        own: The engine's release, the device's kind and the rank.
    """
    traits = {**platform_traits(), **device_traits(), "torch_build": str(torch.version.git_version), **own}
    return files_identity("compiled", key, digest_of(content), traits, digest_of(family))


def inductor_switches() -> dict[str, str]:
    """Return those of Inductor's variables that may change what it generates."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TORCHINDUCTOR_") and not name.endswith(("_DIR", "_THREADS"))
    }


def log_outcome(outcome: CacheOutcome, failure: ForkError | None) -> None:
    """Log where a rank's compile caches came from."""
    if outcome.source == "peer":
        logger.info(
            "rfork: caches source=peer (%s from %s)", format_bytes(outcome.bytes), ", ".join(outcome.seeds)
        )
    elif outcome.source == "local":
        logger.info("rfork: caches source=local")
    elif failure is None or failure.reason in (Reason.NO_SEED, Reason.IDENTITY_MISMATCH):
        logger.info("rfork: caches source=origin reason=%s (%s)", outcome.reason, printable(outcome.detail))
    else:
        logger.warning("rfork: caches source=origin: %s", failure)
