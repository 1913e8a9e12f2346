"""One call of `load_model`, from its journal to its report."""

from typing import Any

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.loading.seeding import LoadedModel, Seeding
from rfork.report import Journal
from rfork.settings import Settings
from rfork.vllm import versions
from rfork.vllm.storage import weights_location


def load_model(
    storage: Any, settings: Settings, vllm_config: Any, model_config: Any, prefix: str
) -> nn.Module:
    journal = Journal(weights_location(model_config))
    loaded = LoadedModel(journal, settings)
    with Seeding.current() as seeding:
        seeding.begin(loaded)
        try:
            model = _load(storage, seeding, loaded, vllm_config, model_config, prefix)
        except Exception as error:
            journal.failed(error)
            journal.finish(settings.report_dir)
            raise
        seeding.own(model)
        loaded.load_seconds = journal.elapsed
    return model


def _load(
    storage: Any, seeding: Seeding, loaded: LoadedModel, vllm_config: Any, model_config: Any, prefix: str
) -> nn.Module:
    obstacle = versions.unsupported()
    if obstacle is None:
        # Only now is it known that what this imports from vLLM exists.
        from rfork.vllm.destination import Forking

        if Forking.can_drive(storage):
            return Forking(storage, seeding, loaded, vllm_config, model_config, prefix).run()
        obstacle = ForkError(
            Reason.UNSUPPORTED_MODEL, f"the {loaded.settings.storage_format} loader builds its own model"
        )
    loaded.fall_back(obstacle)
    with loaded.journal.phase("storage"):
        model: nn.Module = storage.load_model(
            vllm_config=vllm_config, model_config=model_config, prefix=prefix
        )
    return model
