"""What vLLM learns from a checkpoint's headers: whether it stores a tied head, and which layers are quantized.

A replica with no weight files would build another model than storage does, so it borrows this from a seed.
"""

import json
import tempfile
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from rfork.errors import ForkError
from rfork.loading.search import Search
from rfork.protocol.identity import COMMIT_NAME
from rfork.swarm.finder import Candidate
from rfork.vllm.built_model import BuiltModel
from rfork.weights.manifest import TensorManifest

_STORED_HEAD = "lm_head.weight"
_FLOATS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_SAME_CHECKPOINT = {
    "content",
    "weights_version",
    "model_config",
    "role",
    "model_url",
    "storage_format",
    "content_rule",
}


def _reads_headers(quant_config: QuantizationConfig | None) -> bool:
    return (
        quant_config is not None
        and type(quant_config).maybe_update_config is not QuantizationConfig.maybe_update_config
    )


def learn_from_seeds(built: BuiltModel, search: Search[TensorManifest]) -> bool:
    """Build the model anew if a seed's headers show that it must differ. Gives whether it had to."""
    asks = built.inputs.has_no_files and built.inputs.content is not None
    dtypes = max(built.ranks.gather("headers", _borrow_dtypes(search) if asks else {}), key=len)
    if not (dtypes and (_reads_headers(built.vllm_config.quant_config) or _must_untie(dtypes, built.config))):
        return False
    built.discard()
    _apply(dtypes, built.vllm_config, built.config)
    built.borrow_headers(dtypes)
    built.build()
    return True


def checkpoint_dtypes(built: BuiltModel) -> dict[str, str]:
    """What a seed passes on of the headers. Only a `weights_version` or a commit lets a replica lack the files."""
    origins = built.inputs.content.names.origins if built.inputs.content else ()
    if built.settings.weights_version is None and not any(name.startswith(COMMIT_NAME) for name in origins):
        return {}
    return built.borrowed_dtypes or _own_dtypes(built.vllm_config, built.config)


def _own_dtypes(vllm_config: VllmConfig, model_config: ModelConfig) -> dict[str, str]:
    if _reads_headers(vllm_config.quant_config):
        metadata = get_safetensors_params_metadata(model_config.model, revision=model_config.revision)
        return {name: str(info["dtype"]) for name, info in sorted(metadata.items()) if "dtype" in info}
    return {_STORED_HEAD: "F32"} if model_config.word_embeddings_untied_by_checkpoint else {}


def _borrow_dtypes(search: Search[TensorManifest]) -> dict[str, str]:
    """From any seed of the same checkpoint that the search came across."""
    differences, identity, checkpoint = (
        search.finder.differences,
        search.request.identity,
        search.request.checkpoint,
    )
    for url, status in search.survey.statuses.items():
        for offer in status.offers:
            is_checkpoint = checkpoint is not None and not differences(checkpoint, offer)
            if not is_checkpoint and differences(identity, offer).keys() & _SAME_CHECKPOINT:
                continue
            try:
                manifest = search.finder.manifest_of(Candidate(url, offer), offer.identity, TensorManifest)
            except ForkError as error:
                search.finder.give_up_on(url, offer.generation, error, 0)
                continue
            if is_checkpoint:
                return {view.name: _FLOATS.get(view.dtype, "U8") for view in manifest.views}
            return manifest.checkpoint_dtypes
    return {}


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


def _must_untie(dtypes: dict[str, str], model_config: ModelConfig) -> bool:
    tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    return bool(tied) and any(name.endswith(_STORED_HEAD) for name in dtypes)
