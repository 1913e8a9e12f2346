"""What vLLM learns from a checkpoint's headers: whether it stores a tied head, and which layers are quantized."""

import json
import tempfile
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

_STORED_HEAD = "lm_head.weight"


def _reads_headers(quant_config: QuantizationConfig | None) -> bool:
    return (
        quant_config is not None
        and type(quant_config).maybe_update_config is not QuantizationConfig.maybe_update_config
    )


def depends_on(dtypes: dict[str, str], vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """Return whether vLLM would build another model if it had seen headers with these tensors."""
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    must_untie = bool(is_tied) and any(name.endswith(_STORED_HEAD) for name in dtypes)
    return must_untie or _reads_headers(vllm_config.quant_config)


def stored_dtypes(vllm_config: VllmConfig, model_config: ModelConfig) -> dict[str, str]:
    """Return as much of the checkpoint's headers as vLLM has gone by."""
    if _reads_headers(vllm_config.quant_config):
        metadata = get_safetensors_params_metadata(model_config.model, revision=model_config.revision)
        return {name: str(info["dtype"]) for name, info in sorted(metadata.items()) if "dtype" in info}
    return {_STORED_HEAD: "F32"} if model_config.word_embeddings_untied_by_checkpoint else {}


def apply(dtypes: dict[str, str], vllm_config: VllmConfig, model_config: ModelConfig) -> None:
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
