"""vLLM's configuration of one model, as rfork asks about it."""

import hashlib
from pathlib import Path
from typing import cast

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.utils import get_model_cls

from rfork.engine.interface import Configuration
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import digest_of
from rfork.settings import Settings
from rfork.vllm import headers, options, processed_layout, traits, versions
from rfork.vllm.storage import weights_location
from rfork.weights.model_code import classes_of, consults_its_tokenizer


class VllmConfiguration(Configuration):
    """This class answers from a `VllmConfig`, and the `ModelConfig` of its target or its draft."""

    def __init__(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str, settings: Settings
    ) -> None:
        self._vllm_config, self._model_config = vllm_config, model_config
        self._prefix, self._storage_format = prefix, settings.storage_format
        self.name, self.places = weights_location(model_config), traits.places_of(model_config)
        self.is_draft = traits.is_draft(vllm_config, model_config)
        self.seed, self.runs_remote_code = model_config.seed, model_config.trust_remote_code
        quantization = vllm_config.quant_config
        self.side_file_endings = tuple(quantization.get_config_filenames()) if quantization else ()

    def traits(self) -> dict[str, str]:
        return traits.config_traits(self._vllm_config, self._model_config, self._prefix, self._storage_format)

    def surrounding_traits(self) -> dict[str, str]:
        return traits.surrounding_traits(self._vllm_config)

    def processing_traits(self) -> dict[str, str]:
        return traits.processing_traits(self._vllm_config)

    def plugin_modules(self) -> list[str]:
        return list(options.plugin_modules().values())

    def model_class(self) -> type:
        return cast(type, get_model_cls(self._model_config))

    def knows_its_models(self) -> bool:
        return versions.is_tested_release()

    def reads_own_files(self, model: nn.Module) -> bool:
        names = [
            f"vllm.model_executor.models.{module}.{start}"
            for module, start in versions.MODELS_THAT_READ_FILES.items()
        ]
        return any(
            f"{kind.__module__}.{kind.__name__}".startswith(tuple(names)) for kind in classes_of(model)
        )

    def allows_processed_layout(self, model: nn.Module, device: torch.device) -> bool:
        return processed_layout.is_possible(model, device)

    def stored_dtypes(self) -> dict[str, str]:
        return headers.stored_dtypes(self._vllm_config, self._model_config)

    def depends_on_dtypes(self, dtypes: dict[str, str]) -> bool:
        return headers.depends_on(dtypes, self._vllm_config, self._model_config)

    def apply_dtypes(self, dtypes: dict[str, str]) -> None:
        headers.apply(dtypes, self._vllm_config, self._model_config)

    def tokenizer_digest(self, model: nn.Module) -> str:
        from vllm.tokenizers import get_tokenizer

        configs = self._model_config.hf_config, self._model_config.hf_text_config
        tokens = [
            token for config in configs for token in getattr(config, "classifier_from_token", None) or ()
        ]
        whole = not self._model_config.skip_tokenizer_init and consults_its_tokenizer(model)
        if not tokens and not whole:
            return "unused"
        tokenizer = get_tokenizer(
            self._model_config.tokenizer,
            revision=self._model_config.tokenizer_revision,
            tokenizer_mode=self._model_config.tokenizer_mode,
            trust_remote_code=self._model_config.trust_remote_code,
        )
        return digest_of(
            [list(map(tokenizer.convert_tokens_to_ids, tokens)), whole and tokenizer.get_vocab()]
        )

    def named_files(self) -> list[str]:
        overrides = (
            self._model_config.hf_overrides if isinstance(self._model_config.hf_overrides, dict) else {}
        )
        paths = (
            overrides.get("quantization_config_file"),
            getattr(self._model_config.multimodal_config, "mm_encoder_fp8_scale_path", None),
        )
        return [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths if path]

    def check_weights_stay_put(self) -> None:
        check_weights_stay_put(self._vllm_config)


def check_weights_stay_put(vllm_config: VllmConfig) -> None:
    """Raise ForkError if vLLM moves the weights, or keeps them where a fork cannot put them."""
    offload, engram = vllm_config.offload_config, getattr(vllm_config, "engram_config", None)
    for applies, feature in (
        (
            vllm_config.parallel_config.enable_eplb,
            "expert load balancing moves weights while serving",
        ),
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "offloading moves weights while serving",
        ),
        (
            getattr(engram, "peer_group_size", 0),
            "each engine of an Engram peer group holds the rows that its order of arrival gave it",
        ),
        (
            getattr(engram, "disk_offload", False) or getattr(engram, "dp_shared_memory", False),
            "its Engram tables lie in files or memory that the worker does not own",
        ),
    ):
        if applies:
            raise ForkError(Reason.UNSUPPORTED_MODEL, feature)
