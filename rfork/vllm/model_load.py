"""One call of `load_model`: a vLLM model and vLLM's storage loader, handed to `load`."""

from functools import partial

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.engine import model_load
from rfork.engine.interface import EngineModel
from rfork.engine.model_load import load_without_forking
from rfork.errors import ForkError, Reason
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.vllm import agents, versions
from rfork.vllm.patches import Feature
from rfork.vllm.storage import storage_loader, weights_location


def load_model(
    load_config: LoadConfig,
    settings: Settings,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    prefix: str,
    unknown: dict[str, object],
) -> nn.Module:
    """Return the model, from peers or from storage. It is offered once the worker has loaded all its models.

    `unknown` holds the arguments that this vLLM gives a loader and no tested one does.
    """
    storage = storage_loader(load_config, settings, model_config)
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
        arguments = {"vllm_config": vllm_config, "model_config": model_config, "prefix": prefix}
        journal = agent.new_journal(name) if (agent := agents.named_in(load_config)) else Journal(name)
        return load_without_forking(
            obstacle, partial(storage.load_model, **arguments, **unknown), settings, journal
        )

    # Only now is it known that what these import from vLLM exists.
    from rfork.vllm.building import VllmBuilder
    from rfork.vllm.configuration import VllmConfiguration
    from rfork.vllm.ranks import loading_ranks
    from rfork.vllm.small_files.summary import Summary
    from rfork.vllm.small_files.worker import offer_files
    from rfork.vllm.storage_loader import VllmStorage

    engine = EngineModel(
        VllmConfiguration(vllm_config, model_config, prefix, settings),
        VllmBuilder(storage, vllm_config, model_config, prefix),
        VllmStorage(storage, vllm_config, model_config, settings),
    )
    ranks = loading_ranks(vllm_config.parallel_config, is_draft=engine.configuration.is_draft)
    with agents.loading(load_config) as agent:
        loaded = model_load.load_model(engine, settings, agent, ranks)
        if not engine.configuration.is_draft:
            summary = Summary.of(vllm_config.load_config)
            loaded.kept.journal.report.caches |= summary.outcomes
            if agent.node and agent.node.seeder and ranks.leads:
                offer_files(summary, agent.node.seeder, model_config.hf_token)
    return engine.builder.model
