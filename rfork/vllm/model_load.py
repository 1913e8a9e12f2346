"""One call of `load_model`: a vLLM model and vLLM's storage loader, handed to `load`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.errors import ForkError, Reason
from rfork.loading.kept_weights import KeptWeights
from rfork.loading.load import Load, Source, SourceFailed, load
from rfork.loading.search import LoadRequest
from rfork.loading.seeding import Seeding
from rfork.loading.sink import Sink
from rfork.loading.sources import LiveSeeds, Origin
from rfork.payload import Manifest
from rfork.protocol.identity import Identity
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.vllm import versions, worker_hooks
from rfork.vllm.patches import Feature
from rfork.vllm.start.worker import WorkerStart
from rfork.vllm.storage import weights_location


def load_model(
    storage: BaseModelLoader,
    settings: Settings,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    prefix: str,
    unknown: dict[str, object],
) -> nn.Module:
    """The model, from peers or through `storage`. It is offered once the worker has loaded all its models.

    `unknown` holds the arguments that this vLLM gives a loader and no tested one does.
    """
    name, obstacle = weights_location(model_config), versions.unsupported(Feature.FORKING)
    if obstacle is None and unknown:
        obstacle = ForkError(
            Reason.UNSUPPORTED_VLLM, f"vLLM passes `{min(unknown)}`, which rfork does not know"
        )
    # A loader with its own `load_model` cannot be stopped between loading and post-processing.
    if obstacle is None and type(storage).load_model is not BaseModelLoader.load_model:
        obstacle = ForkError(
            Reason.UNSUPPORTED_MODEL, f"the {settings.storage_format} loader builds its own model"
        ).with_remedy("To fork this model, use a `storage_format` that reads a checkpoint, such as auto.")
    if obstacle:
        models: list[nn.Module] = []
        arguments = {"vllm_config": vllm_config, "model_config": model_config, "prefix": prefix}
        with SwarmNode(settings, listen=False) as node:
            origin = Origin(lambda _: models.append(storage.load_model(**arguments, **unknown)))
            load(
                _Unforkable(obstacle), [LiveSeeds(), origin], node, WorkerStart.follow(Journal(name))
            ).finish()
        return models[0]

    # Only now is it known that what these import from vLLM exists.
    from rfork.vllm.built_model import BuiltModel
    from rfork.vllm.ranks import VllmRanks
    from rfork.vllm.sink import ModelSink
    from rfork.vllm.small_files.summary import Summary
    from rfork.vllm.small_files.worker import offer_files
    from rfork.vllm.traits import is_draft

    ranks = VllmRanks(is_draft(vllm_config, model_config))
    journal = WorkerStart.follow(Journal(name, ranks.rank))
    with Seeding.current(worker_hooks.unwrapped_worker) as seeding:
        node = seeding.join(settings, ranks.port_slot(vllm_config.parallel_config), ranks)
        built = BuiltModel(storage, vllm_config, model_config, prefix, settings, ranks, journal)
        kept = KeptWeights(node, journal, ranks.on_this_host())
        sink, load_target = ModelSink(built, kept), None if built.is_draft else seeding.load_target
        target = [_GroupTarget(partial(load_target, built))] if load_target else []
        loaded = load(sink, [*target, *sink.sources()], node, journal, ranks)
        if isinstance(loaded.source, _GroupTarget):
            loaded.finish()  # The updater offers the version.
        else:
            seeding.pending_publishes.append(loaded.publish)
        seeding.pending_publishes.append(kept.release_registration)
        seeding.own(built.builder.model, kept)
        if not built.is_draft:
            built.inputs.of_loaded[built.builder.model] = built.inputs
            summary = Summary.of(vllm_config.load_config)
            journal.report.caches |= summary.outcomes
            if node.seeder and ranks.leads:
                offer_files(summary, node.seeder, model_config.hf_token)
    return built.builder.model


@dataclass
class _GroupTarget(Source):
    """The version that this replica's group has been updated to, which takes the place of its checkpoint."""

    load_if_any: Callable[[], bool]

    def fill(self, load: Load) -> None:
        if not self.load_if_any():
            raise SourceFailed


@dataclass
class _Unforkable(Sink[Manifest]):
    obstacle: ForkError
    kind = Manifest

    def request(self) -> LoadRequest:
        return LoadRequest(Identity(content=None), unsupported_reason=self.obstacle)
