"""Loading one of a worker's models, from peers or through the engine's storage loader."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from rfork.engine.agent import LiveUpdates, WorkerAgent
from rfork.engine.built_model import BuiltModel
from rfork.engine.interface import EngineModel
from rfork.engine.kept_weights import KeptWeights
from rfork.engine.loaded_model import LoadedModel
from rfork.engine.ranks import InstanceRanks
from rfork.engine.sink import ModelSink
from rfork.errors import ForkError
from rfork.loading.load import Load, Sink, Source, SourceFailed, load
from rfork.loading.search import LoadRequest
from rfork.loading.sources import LiveSeeds, Origin
from rfork.payload import Manifest
from rfork.protocol.identity import Identity
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode


def load_model(
    engine: EngineModel, settings: Settings, agent: WorkerAgent, ranks: InstanceRanks
) -> LoadedModel:
    """Build and fill `engine.builder.model`. The agent offers it once the worker has loaded all its models.

    All ranks call this together, inside `agent.load()`.
    """
    journal, node = agent.new_journal(engine.configuration.name, ranks.rank), agent.join(settings, ranks)
    built, kept = (
        BuiltModel(engine, settings, ranks, journal),
        KeptWeights(node, journal, ranks.on_this_host()),
    )
    sink, target = ModelSink(built, kept), _GroupTarget(built, agent.updates)
    loaded = load(sink, [target, *sink.sources()] if target.applies else sink.sources(), node, journal, ranks)
    if loaded.source is target:
        loaded.finish()  # The updater offers the version.
    model = LoadedModel(weakref.ref(engine.builder.model), kept, built.inputs, built.identity, built.traits)
    agent.add_model(model, None if loaded.source is target else loaded)
    return model


def load_without_forking(
    why: ForkError, read_storage: Callable[[], nn.Module], settings: Settings, journal: Journal
) -> nn.Module:
    """Return the model that the engine's own loader makes, and report why rfork can do no better."""
    models: list[nn.Module] = []
    with SwarmNode(settings, listen=False) as node:
        origin = Origin(lambda _: models.append(read_storage()))
        load(_Unforkable(why), [LiveSeeds(), origin], node, journal).finish()
    return models[0]


@dataclass
class _GroupTarget(Source):
    """The version that this replica's group has been updated to, which takes the place of its checkpoint."""

    built: BuiltModel
    updates: LiveUpdates

    @property
    def applies(self) -> bool:
        return self.updates.is_enabled and not self.built.is_draft

    def fill(self, load: Load) -> None:
        if not self.updates.load_target(self.built):
            raise SourceFailed


@dataclass
class _Unforkable(Sink[Manifest]):
    why: ForkError
    kind = Manifest

    def request(self) -> LoadRequest:
        return LoadRequest(Identity(content=None), unsupported_reason=self.why)
