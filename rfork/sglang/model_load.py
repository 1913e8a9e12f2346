"""One call of `load_model`: an SGLang model and SGLang's own loader, handed to `load`."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import nn

from rfork.engine.agent import WorkerAgent
from rfork.engine.interface import EngineModel
from rfork.engine.model_load import load_model, load_without_forking
from rfork.engine.ranks import InstanceRanks
from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.weights.inspecting import inspecting


def with_rfork(
    get_loader: Callable[..., Any],
    settings: Settings,
    agent: WorkerAgent,
    obstacle: ForkError | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Return the loader that SGLang has chosen, with rfork in front of its `load_model`."""
    loader = get_loader(*args, **kwargs)
    loader.load_model = partial(_load, loader, settings, agent, obstacle)
    return loader


def weights_location(model_config: Any) -> str:
    """Return the path, id or URI of the weights. For an object store, `model_path` has only the small files."""
    return str(getattr(model_config, "model_weights", None) or model_config.model_path)


def _load(
    loader: Any, settings: Settings, agent: WorkerAgent, obstacle: ForkError | None, **arguments: Any
) -> nn.Module:
    del loader.load_model
    model_config = arguments["model_config"]
    if obstacle is None:
        try:
            with inspecting("reading SGLang's configuration", Reason.UNSUPPORTED_SGLANG):
                _check_is_forkable(loader, model_config, agent)
                engine, ranks = _engine_model(loader, settings, agent, **arguments), _ranks()
        except ForkError as error:
            obstacle = error.detached()
    if obstacle:
        journal = agent.new_journal(weights_location(model_config))
        return load_without_forking(obstacle, partial(loader.load_model, **arguments), settings, journal)
    load_model(engine, settings, agent, ranks)
    return engine.builder.model


def _engine_model(
    loader: Any, settings: Settings, agent: WorkerAgent, model_config: Any, device_config: Any
) -> EngineModel:
    # Only now is it known that what these import from SGLang exists.
    from rfork.sglang.building import SglangBuilder
    from rfork.sglang.caches import SchedulerCaches
    from rfork.sglang.configuration import SglangConfiguration
    from rfork.sglang.storage_loader import SglangStorage

    cast(SchedulerCaches, agent.caches).model_config = model_config
    builder = SglangBuilder(loader, model_config, device_config)
    storage = SglangStorage(loader, model_config, builder.device, settings)
    return EngineModel(SglangConfiguration(model_config), builder, storage)


def _check_is_forkable(loader: Any, model_config: Any, agent: WorkerAgent) -> None:
    from sglang.srt.model_loader import loader as loaders
    from sglang.srt.runtime_context import get_exec

    def unsupported(detail: str, remedy: str) -> ForkError:
        return ForkError(Reason.UNSUPPORTED_MODEL, detail).with_remedy(remedy)

    if model_config.is_draft_model or not agent.is_loading:
        raise unsupported("under SGLang, only the target model forks", "None needed for a draft.")
    if get_exec().moe.elastic_ep_backend:
        raise unsupported("the ranks of elastic expert parallelism come and go", "None.")
    # For a checkpoint that is quantized already, ModelOpt's loader does what the default one does.
    is_plain = type(loader) in (loaders.DefaultModelLoader, loaders.RunaiModelStreamerLoader) or (
        type(loader) is loaders.ModelOptModelLoader and model_config._is_already_quantized()
    )
    if not is_plain or getattr(model_config, "modelopt_quant", None):
        remedy = (
            "To fork this model, load it from a safetensors checkpoint with the default `storage_format`."
        )
        raise unsupported(f"{type(loader).__name__} builds its own model", remedy)


def _ranks() -> InstanceRanks:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    world = parallel.world_group
    # Plain data-parallel replicas are instances of their own, but share `listen_port`.
    replicas_before = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
    slot = world.rank_in_group + replicas_before * world.world_size
    return InstanceRanks([world.cpu_group], world.rank_in_group, slot, "target", "raise --dist-timeout")
