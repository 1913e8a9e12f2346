"""vLLM's configuration of one model, as rfork asks about it."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import cast

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.transformers_utils.config import get_safetensors_params_metadata

from rfork.engine.interface import Configuration
from rfork.errors import ForkError, Reason
from rfork.protocol.identity import digest_of
from rfork.settings import Settings
from rfork.vllm import options, processed_layout, traits, versions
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
        return _stored_dtypes(self._vllm_config, self._model_config)

    def depends_on_dtypes(self, dtypes: dict[str, str]) -> bool:
        return _depends_on(dtypes, self._vllm_config, self._model_config)

    def apply_dtypes(self, dtypes: dict[str, str]) -> None:
        _apply(dtypes, self._vllm_config, self._model_config)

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


_STORED_HEAD = "lm_head.weight"


def _reads_headers(quant_config: QuantizationConfig | None) -> bool:
    return (
        quant_config is not None
        and type(quant_config).maybe_update_config is not QuantizationConfig.maybe_update_config
    )


def _depends_on(dtypes: dict[str, str], vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """Return whether vLLM would build another model if it had seen headers with these tensors."""
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    must_untie = bool(is_tied) and any(name.endswith(_STORED_HEAD) for name in dtypes)
    return must_untie or _reads_headers(vllm_config.quant_config)


def _stored_dtypes(vllm_config: VllmConfig, model_config: ModelConfig) -> dict[str, str]:
    """Return as much of the checkpoint's headers as vLLM has gone by."""
    if _reads_headers(vllm_config.quant_config):
        metadata = get_safetensors_params_metadata(model_config.model, revision=model_config.revision)
        return {name: str(info["dtype"]) for name, info in sorted(metadata.items()) if "dtype" in info}
    return {_STORED_HEAD: "F32"} if model_config.word_embeddings_untied_by_checkpoint else {}


def _apply(dtypes: dict[str, str], vllm_config: VllmConfig, model_config: ModelConfig) -> None:
    """Have vLLM draw its own conclusions, from a file that has the header alone."""
    header = {name: {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]} for name, dtype in dtypes.items()}
    encoded = json.dumps(header).encode()
    real_folder = model_config.model
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded)
        model_config.model = folder
        try:
            model_config.maybe_untie_word_embeddings()
        finally:
            model_config.model = real_folder
        if _reads_headers(vllm_config.quant_config):
            vllm_config.quant_config.maybe_update_config(folder, hf_config=model_config.hf_config)
