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
    if obstacle := obstacle or _unforkable(loader, model_config, agent):
        journal = agent.new_journal(weights_location(model_config))
        return load_without_forking(obstacle, partial(loader.load_model, **arguments), settings, journal)

    # Only now is it known that what these import from SGLang exists.
    from rfork.sglang.building import SglangBuilder
    from rfork.sglang.caches import SchedulerCaches
    from rfork.sglang.configuration import SglangConfiguration
    from rfork.sglang.storage_loader import SglangStorage

    cast(SchedulerCaches, agent.caches).model_config = model_config
    builder = SglangBuilder(loader, model_config, arguments["device_config"])
    storage = SglangStorage(loader, model_config, builder.device, settings)
    load_model(EngineModel(SglangConfiguration(model_config), builder, storage), settings, agent, _ranks())
    return builder.model


def _unforkable(loader: Any, model_config: Any, agent: WorkerAgent) -> ForkError | None:
    from sglang.srt.model_loader import loader as loaders
    from sglang.srt.runtime_context import get_exec

    def unsupported(detail: str, remedy: str) -> ForkError:
        return ForkError(Reason.UNSUPPORTED_MODEL, detail).with_remedy(remedy)

    if model_config.is_draft_model or not agent.is_loading:
        return unsupported("under SGLang, only the target model forks", "None needed for a draft.")
    if get_exec().moe.elastic_ep_backend:
        return unsupported("the ranks of elastic expert parallelism come and go", "None.")
    # For a checkpoint that is quantized already, ModelOpt's loader does what the default one does.
    is_plain = type(loader) in (loaders.DefaultModelLoader, loaders.RunaiModelStreamerLoader) or (
        type(loader) is loaders.ModelOptModelLoader and model_config._is_already_quantized()
    )
    if not is_plain or getattr(model_config, "modelopt_quant", None):
        remedy = (
            "To fork this model, load it from a safetensors checkpoint with the default `storage_format`."
        )
        return unsupported(f"{type(loader).__name__} builds its own model", remedy)
    return None


def _ranks() -> InstanceRanks:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    world = parallel.world_group
    # Plain data-parallel replicas are instances of their own, but share `listen_port`.
    replicas_before = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
    slot = world.rank_in_group + replicas_before * world.world_size
    return InstanceRanks([world.cpu_group], world.rank_in_group, slot, "target", "raise --dist-timeout")
