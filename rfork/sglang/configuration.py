"""SGLang's configuration of one model, as rfork asks about it."""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any, cast

import torch
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_server_args
from torch import nn

from rfork.engine.interface import Configuration
from rfork.engine.traits import plugins_field
from rfork.errors import ForkError, Reason
from rfork.sglang import traits, versions
from rfork.sglang.model_load import weights_location
from rfork.weights.model_code import is_engine_model_code

_ANY_SEED = -1


class SglangConfiguration(Configuration):
    """This class answers from a `ModelConfig`, and from the arguments that the scheduler has published."""

    is_draft = False
    side_file_endings = ()

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config
        self.name = weights_location(model_config)
        self.places = {self.name.rstrip("/"), model_config.model_path.rstrip("/")}
        # Without `--random-seed` each start draws its own, so any replica's random values will do.
        given = get_server_args().random_seed
        self.seed = _ANY_SEED if given is None else given
        self.runs_remote_code = get_model().trust_remote_code

    def traits(self) -> dict[str, str]:
        return traits.model_traits(self._model_config)

    def surrounding_traits(self) -> dict[str, str]:
        return {
            "options": traits.options(),
            "variables": traits.variables(),
            "plugins": plugins_field(traits.plugin_modules()),
        }

    def processing_traits(self) -> dict[str, str]:
        return {}

    def tokenizer_digest(self, model: nn.Module) -> str:
        return "unused"

    def named_files(self) -> list[str]:
        named = get_exec().moe.init_expert_location, get_model().model_checksum
        # Either may also be JSON, which is too long for `Path.is_file`, or a repository.
        paths = [Path(name) for name in named if name and os.path.isfile(name)]  # noqa: PTH113
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]

    def plugin_modules(self) -> list[str]:
        return list(traits.plugin_modules().values())

    def model_class(self) -> type:
        return cast(type, get_model_architecture(self._model_config)[0])

    def knows_its_models(self) -> bool:
        """Models that may open files are watched, since most of them do so only for a few checkpoints."""
        modules = [base.__module__ for base in self.model_class().__mro__]
        for module in filter(is_engine_model_code, modules):
            imported = (getattr(value, "__module__", None) for value in vars(sys.modules[module]).values())
            modules += {name for name in imported if isinstance(name, str)} - set(modules)
        return versions.is_tested_release() and versions.MODELS_THAT_READ_FILES.isdisjoint(modules)

    def reads_own_files(self, model: nn.Module) -> bool:
        return False

    def allows_processed_layout(self, model: nn.Module, device: torch.device) -> bool:
        return False

    def check_weights_stay_put(self) -> None:
        moe, offload, parallel = get_exec().moe, get_exec().offload, get_parallel()
        sharing = parallel.dwdp_size, parallel.dense_dwdp_size, parallel.shared_experts_dwdp_size
        for applies, feature in (
            (moe.enable_eplb, "expert load balancing moves weights while serving"),
            (
                offload.cpu_offload_gb or offload.offload_group_size > 0,
                "offloading moves weights while serving",
            ),
            (
                moe.enable_paged_experts or moe.kt_weight_path,
                "its experts lie outside the model's parameters",
            ),
            (
                offload.ple_offload_embedding or self._model_config.use_engram,
                "its embedding tables may lie in files or memory that the scheduler does not own",
            ),
            (any((size or 1) > 1 for size in sharing), "DWDP moves weights between ranks"),
        ):
            if applies:
                raise ForkError(Reason.UNSUPPORTED_MODEL, feature)
