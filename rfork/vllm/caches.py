"""A worker's compile caches: a peer's are in place before vLLM looks, and its own are offered once it is warm."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from vllm import envs
from vllm.compilation import caching, decorators
from vllm.compilation.counter import compilation_counter
from vllm.config import VllmConfig

from rfork.caches.cache import Cache
from rfork.caches.factors import Factors, as_labels, explain_miss
from rfork.caches.key import CacheKey
from rfork.caches.torch_compile import GraphCache, GraphStamp, InductorCache
from rfork.engine.agent import WorkerAgent
from rfork.engine.compile_once import CompileOnce
from rfork.engine.forked_caches import ForkedCaches, log_outcome
from rfork.engine.loaded_model import LoadedModel
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.report import CacheOutcome
from rfork.swarm.node import SwarmNode
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.vllm import cache_identity, patching
from rfork.vllm.cache_identity import prepare_kernel_caches
from rfork.vllm.storage import weights_location
from rfork.weights.inspecting import attempt

_COMPILED_FOR, _UNKNOWN = "compiled_for", "unknown"


class WorkerCaches(ForkedCaches):
    """This class knows where vLLM keeps its graphs and kernels. Until `start` has succeeded, it does nothing."""

    def __init__(self, config: VllmConfig, agent: WorkerAgent) -> None:
        super().__init__(weights_location(config.model_config))
        self._config = config
        self._agent = agent
        self._graphs = GraphCache("graphs", Path(envs.VLLM_CACHE_ROOT).absolute() / "torch_compile_cache")
        self._compiled_for: str | None = None
        self._artifacts: dict[Path, GraphCache] = {}
        self._factors: Factors = {}
        self._was_warm = self._takes_graphs = self._is_offered = self._uses_unstamped_graph = False

    def start(self, node: SwarmNode, ranks: Ranks) -> None:
        if not envs.VLLM_DISABLE_COMPILE_CACHE:
            super().start(node, ranks)

    def identify(self, key: CacheKey, hosts: list[str]) -> tuple[Identity, list[Cache]]:
        identity, self._factors = cache_identity.cache_identity(self._config, key, hosts)
        return identity, prepare_kernel_caches(self._config)

    def after_warm_up(self) -> CacheOutcome:
        if self._swarm and self._compiled_for and not self._is_offered:
            self._is_offered = True
            self._offer(self._swarm, self._compiled_for)
        return self._outcome

    def load_artifact(self, original: Callable[[nn.Module, str], Any], model: nn.Module, path: str) -> Any:
        """Stand in for vLLM's look for a module's ahead-of-time artifact. None makes it compile."""
        if not (self._swarm and self._compiled_for and self._agent.node):
            return original(model, path)
        artifact = Path(path).absolute()
        if artifact not in self._artifacts:
            # By turn and not by vLLM's key, which holds the model's path.
            turn, folder = len(self._artifacts) + 1, artifact.parents[1]
            inductor = InductorCache(f"inductor {turn}", folder / "inductor_cache")
            graph = GraphCache(f"graph {turn} {decorators._model_hash_key(model.forward)[:16]}", folder)
            self._swarm.install([inductor, graph] if self._takes_graphs else [inductor])
            self._artifacts[artifact] = graph
            self._kernels.insert(0, inductor)
        if (stamp := GraphStamp(artifact).read()) is None:
            if (loaded := original(model, path)) is not None:
                self._uses_unstamped_graph = True
            return loaded
        if stamp != self._compiled_for:
            logger.info("rfork: compiling again: %s was made for another model or platform", artifact)
            # Or vLLM would trace anew, and then take the pieces that it compiled beside that artifact.
            self._config.compilation_config.cache_dir = str(self._graphs.folder / self._compiled_for)
            return None
        with patching.replaced(torch.compiler, "load_compiled_function", _finalizable):
            return original(model, path)

    def before_compiling(self) -> None:
        if self._swarm is None or self._compiled_for:
            return
        swarm, config, models = self._swarm, self._config, self._agent.models
        self._compiled_for = uuid.uuid4().hex  # Matches nothing, unless the next step succeeds.
        if compiles := cache_identity.compiles(config):
            attempt("inspecting the model", lambda: self._inspect(models))
        swarm.before_compiling(
            is_warm=self._was_warm,
            waits=compiles and not cache_identity.bakes_in_weights(config),
        )
        if swarm.files and compiles:
            labels = swarm.files.manifest.labels
            self._takes_graphs = swarm.has_exact_set and labels.get(_COMPILED_FOR) == self._compiled_for
            if self._takes_graphs:
                swarm.install([self._graphs])
            elif labels.get(_COMPILED_FOR) == _UNKNOWN:
                swarm.failure = ForkError(
                    Reason.IDENTITY_MISMATCH, "the peer's graphs were compiled without rfork"
                )
            elif swarm.failure is None or swarm.failure.reason in (Reason.IDENTITY_MISMATCH, Reason.NO_SEED):
                swarm.failure = explain_miss(self._factors, labels)

    def _inspect(self, models: list[LoadedModel]) -> None:
        if cache_identity.bakes_in_weights(self._config):
            self._factors["frozen weights"] = str(self._compiled_for)
            return
        self._compiled_for, factors = cache_identity.compiled_for(self._identity, self._config, models)
        self._factors |= factors
        self._was_warm = self._is_warm(cast(nn.Module, models[0].model()))

    def _is_warm(self, model: nn.Module) -> bool:
        """Whether an artifact lies where vLLM will look. A wrong guess costs only time."""
        parallel, factors = self._config.parallel_config, caching.aot_compile_hash_factors(self._config)
        for module in model.modules():
            if not getattr(module, "do_not_compile", True):
                key = hashlib.sha256(str([*factors, decorators._model_hash_key(module.forward)]).encode())
                folder = self._graphs.folder / "torch_aot_compile" / key.hexdigest()
                artifact = folder / f"rank_{parallel.rank}_{parallel.data_parallel_index}" / "model"
                if artifact.exists() and GraphStamp(artifact).read() in (None, self._compiled_for):
                    return True
        return False

    def _offer(self, swarm: CompileOnce, compiled_for: str) -> None:
        if self._uses_unstamped_graph:
            compiled_for = (
                _UNKNOWN  # vLLM compiled it without rfork, perhaps for another plugin or checkpoint.
            )
        else:
            self._vouch_for_graphs(compiled_for)
        compiled = _has_compiled_a_graph()
        swarm.offer(self._caches, {_COMPILED_FOR: compiled_for} | as_labels(self._factors), compiled=compiled)
        outcome = swarm.outcome()
        if cache_identity.compiles(self._config) or outcome.reason != Reason.NO_SEED:
            self._outcome = _judge(outcome, compiled, self._was_warm)
            log_outcome(self._outcome, swarm.failure)

    def _vouch_for_graphs(self, compiled_for: str) -> None:
        parallel, piecewise = self._config.parallel_config, self._config.compilation_config.cache_dir
        for artifact, graph in self._artifacts.items():
            GraphStamp(artifact).write(compiled_for)
            graph.used.append(artifact.parent)
        if piecewise:
            self._graphs.used.append(
                Path(piecewise, f"rank_{parallel.rank}_{parallel.data_parallel_index}").absolute()
            )

    def _caches(self) -> list[Cache]:
        return [self._graphs, *self._artifacts.values(), *self._kernels]


def _finalizable(*args: Any, load: Any = torch.compiler.load_compiled_function, **kwargs: Any) -> Any:
    """vLLM's CPU mode saves a plain function, and then fails to load it for want of this method."""
    loaded = load(*args, **kwargs)
    if not hasattr(function := loaded._artifacts.compiled_fn, "finalize_loading"):
        function.finalize_loading = lambda _: None
    return loaded


def _has_compiled_a_graph() -> bool:
    counts = compilation_counter
    # Beside an artifact, 0.35 passes some small modules through Inductor and its cache at every start.
    return bool(
        counts.num_aot_compiles or (counts.num_inductor_compiles and not counts.num_aot_artifacts_loaded)
    )


def _judge(outcome: CacheOutcome, compiled: bool, was_warm: bool) -> CacheOutcome:
    if was_warm and not compiled:
        return outcome.model_copy(update={"source": "local", "reason": None, "detail": "", "differences": {}})
    if compiled and outcome.source == "peer":
        why = {"reason": Reason.IDENTITY_MISMATCH.value, "detail": "vLLM did not use the peer's graphs"}
        return outcome.model_copy(update={"source": "origin", **why})
    return outcome
