"""How a loader finds the agent of its worker, and whether that agent would notice every change of the weights.

vLLM gives a loader nothing but its configuration, so the worker's agent is named there.
"""

import gc
import re
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from vllm.config import LoadConfig, VllmConfig

from rfork.engine.agent import WorkerAgent
from rfork.errors import ForkError, Reason
from rfork.util import signatures
from rfork.vllm import LOAD_FORMAT, versions
from rfork.vllm.patches import PATCHES, WORKER, Feature, When
from rfork.vllm.storage import AGENT_KEY

_GUARDED = {p.target.removeprefix(f"{WORKER}:") for p in PATCHES if p.when is When.AROUND_WORKER}
# They make and close the channel. The weights change in the guarded methods between them.
_HARMLESS = {"init_weight_transfer_engine", "shutdown_weight_transfer_engine"}

# A method's name is read as a phrase: a verb, and what it acts on.
_ONLY_READS = re.compile(r"(get|has|is|list|supports|compute|check|count|save|describe)_(?!.*_(and|or)_)")
_WEIGHTS = re.compile(
    "weight|param|state_dict|checkpoint|sleep|wake|hibernat|refit"
    "|(update|swap|replace|patch|release|free|load|discard|restore|suspend|resume|quantize)_(model|tensor|expert|memory)"
)
_MOVES_SOMETHING = re.compile("suspend|resume|discard|restore|quantiz|(^|_)(re|un|off|on)?load(_|$)")
_SOMETHING_ELSE = re.compile(
    "(^|_)(kv|caches?|blocks?|connectors?|loras?|profil[a-z]+|requests?|comms?)(_|$)"
)
# What vLLM's own methods call in order to change or unmap the weights.
_CHANGES_WEIGHTS = {
    "sleep_mode_backend",
    "get_mem_allocator_instance",
    "load_weights",
    "zero_weights",
    "start_reload",
    "initialize_layerwise_reload",
    "process_weights_after_loading",
}


_agents: WeakValueDictionary[str, WorkerAgent] = WeakValueDictionary()


def register(agent: WorkerAgent, config: VllmConfig) -> None:
    """Name a worker's agent in the load configs of its target and its draft."""
    _agents[name := uuid.uuid4().hex] = agent
    for load_config in (config.load_config, getattr(config.speculative_config, "draft_load_config", None)):
        if load_config and load_config.load_format == LOAD_FORMAT:
            load_config.model_loader_extra_config = {
                **(load_config.model_loader_extra_config or {}),
                AGENT_KEY: name,
            }


def named_in(load_config: LoadConfig) -> WorkerAgent | None:
    """Return the agent of the worker that this load config belongs to."""
    return _agents.get((load_config.model_loader_extra_config or {}).get(AGENT_KEY, ""))


def of(model: nn.Module) -> WorkerAgent | None:
    """Return the agent that has loaded this model."""
    return next((agent for agent in _agents.values() if agent.find(model)), None)


@contextmanager
def loading(load_config: LoadConfig) -> Iterator[WorkerAgent]:
    """Give the worker's agent. Outside a worker's load, give one that offers this model as soon as it is loaded."""
    if (agent := named_in(load_config)) and agent.is_loading:
        yield agent
        return
    _agents[uuid.uuid4().hex] = agent = WorkerAgent(_unguarded_worker())
    with agent.load():
        yield agent
    weakref.finalize(agent.models[0].model(), agent.close)


def _unguarded_worker() -> ForkError | None:
    """A program that only calls `get_model` may seed. One that has a worker could change the weights unnoticed."""
    if obstacle := versions.unsupported(Feature.SEEDING):
        return _unguarded(obstacle.detail)
    kinds = [signatures.find("vllm.v1.worker.worker_base", "WorkerBase")]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # The collector does not list what vLLM has frozen once it was warm, but by then rfork has met the worker.
    is_met = any(agent.timeline for agent in _agents.values())
    if is_met or any(type(each) in kinds for each in gc.get_referrers(*kinds)):
        return _unguarded("a worker is loading outside the methods that rfork wraps")
    return None


def unguarded_methods(worker_class: type) -> ForkError | None:
    """Return what is wrong, if such a worker could change its weights without the seed being withdrawn."""
    if obstacle := versions.unsupported(Feature.SEEDING, worker_class):
        return _unguarded(obstacle.detail)
    others = (name for name in dir(worker_class) if name not in _GUARDED | _HARMLESS and name[0] != "_")
    if suspects := [name for name in others if _may_touch_weights(name, getattr(worker_class, name, None))]:
        return _unguarded(f"{worker_class.__name__} has {', '.join(suspects)}, which rfork does not know")
    return None


def _may_touch_weights(name: str, method: Any) -> bool:
    """Judge a method that rfork does not guard by its name, and by what its code refers to."""
    if not callable(method):
        return False
    if _CHANGES_WEIGHTS.intersection(signatures.names_used_by(method)):
        return True
    if _ONLY_READS.match(name):
        return False
    return bool(_WEIGHTS.search(name) or (_MOVES_SOMETHING.search(name) and not _SOMETHING_ELSE.search(name)))


def _unguarded(why: str) -> ForkError:
    return ForkError(Reason.UNSUPPORTED_VLLM, f"changed weights could stay on offer: {why}")
