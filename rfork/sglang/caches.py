"""A scheduler's kernel caches: a peer's are in place before SGLang looks, and its own are offered once it is warm.

Each of these caches has keys that cover what an entry was made from, so a peer's entry is at worst unused.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from rfork.caches.cache import Cache, KernelCache
from rfork.caches.flashinfer import TuningByRank
from rfork.caches.kernels import TritonCache, kernel_caches, pin_triton_folder
from rfork.caches.key import CacheKey
from rfork.caches.torch_compile import InductorCache
from rfork.engine.forked_caches import ForkedCaches, compiled_identity, inductor_switches, log_outcome
from rfork.errors import Reason
from rfork.protocol.identity import Identity
from rfork.report import CacheOutcome
from rfork.sglang import traits
from rfork.swarm.node import SwarmNode
from rfork.util.ranks import Ranks

INDUCTOR_ADAPTOR = "sglang.srt.compilation.compiler_interface", "InductorAdaptor"

_FAMILY = ("architecture", "dtype", "quantization", "tp_size", "pp_size")
_PLATFORM = ("sglang_version", "torch_version", "device")


class SchedulerCaches(ForkedCaches):
    """This class knows where SGLang keeps its kernels."""

    def __init__(self) -> None:
        super().__init__(get_model().model_path)
        self.model_config: Any = None
        """The target's. The load sets it before `start`."""
        self._has_looked = False
        self._tuning: list[Cache] = []

    def identify(self, key: CacheKey, hosts: list[str]) -> tuple[Identity, list[Cache]]:
        model, parallel = traits.model_traits(self.model_config), get_parallel()
        identity = compiled_identity(
            key,
            [model, traits.options(also="exec.graph."), traits.variables(), inductor_switches()],
            [self.model_config.hidden_size, *(model[name] for name in _FAMILY)],
            {name: model[name] for name in _PLATFORM}
            | {"rank": f"{parallel.world_group.rank_in_group}/{parallel.dp_rank or 0}"},
        )
        root = Path(envs.SGLANG_CACHE_DIR.get()).expanduser().absolute()
        pin_triton_folder(root)
        # As SGLang does when it imports DeepGEMM.
        os.environ["DG_JIT_CACHE_DIR"] = envs.SGLANG_DG_CACHE_DIR.get()
        tuning = root / "flashinfer" / "autotune"
        self._tuning = [
            TuningByRank("sglang_autotune", tuning, "*/sm*/*", rank_files="rank_*.json"),
            KernelCache("sglang_autotune_store", tuning / "managed"),
        ]
        return identity, kernel_caches(root)

    def start(self, node: SwarmNode, ranks: Ranks) -> None:
        self._ranks = ranks
        super().start(node, ranks)

    def before_compiling(self) -> None:
        if self._swarm and not self._has_looked:
            self._has_looked = True
            self._swarm.before_compiling(is_warm=False, waits=get_exec().graph.enable_torch_compile)
            # Ranks tune together, so one that lacked the others' results would wait for them in vain.
            if all(self._ranks.gather("tuning", self._swarm.has_exact_set)):
                self._swarm.install(self._tuning)

    def after_warm_up(self) -> CacheOutcome:
        if swarm := self._swarm:
            swarm.offer(lambda: [*self._kernels, *self._tuning], {}, compiled=False)
            outcome = swarm.outcome()
            if get_exec().graph.enable_torch_compile or outcome.reason != Reason.NO_SEED:
                self._outcome = outcome
                log_outcome(outcome, swarm.failure)
        return self._outcome

    @contextmanager
    def following_directories(self, *_: object, **__: object) -> Iterator[None]:
        """Follow SGLang's piecewise compiler, which gives Inductor and Triton new directories for each model."""
        yield
        known = {cache.folder for cache in self._kernels} if self._swarm else set()
        for kind, variable in ((InductorCache, "TORCHINDUCTOR_CACHE_DIR"), (TritonCache, "TRITON_CACHE_DIR")):
            if self._swarm and (folder := Path(os.environ[variable]).absolute()) not in known:
                self._kernels.append(cache := kind(f"piecewise {len(self._kernels)}", folder))
                self._swarm.install([cache])
