"""What decides the loaded values beside the loader's files: tokenizers, and files that vLLM opens elsewhere."""

import hashlib
from pathlib import Path

from torch import nn
from vllm.config import ModelConfig

from rfork.protocol.identity import digest_of
from rfork.weights.model_code import consults_its_tokenizer


def tokenizer_digest(model: nn.Module, model_config: ModelConfig) -> str:
    """Of the token ids that a head is built from, or of the vocabulary if the model's code consults it."""
    from vllm.tokenizers import get_tokenizer

    configs = model_config.hf_config, model_config.hf_text_config
    tokens = [token for config in configs for token in getattr(config, "classifier_from_token", None) or ()]
    whole = not model_config.skip_tokenizer_init and consults_its_tokenizer(model)
    if not tokens and not whole:
        return "unused"
    tokenizer = get_tokenizer(
        model_config.tokenizer,
        revision=model_config.tokenizer_revision,
        tokenizer_mode=model_config.tokenizer_mode,
        trust_remote_code=model_config.trust_remote_code,
    )
    return digest_of([list(map(tokenizer.convert_tokens_to_ids, tokens)), whole and tokenizer.get_vocab()])


def named_files(model_config: ModelConfig) -> list[str]:
    """The SHA-256 of each file of quantization settings or scales that an option names by its path."""
    overrides = model_config.hf_overrides if isinstance(model_config.hf_overrides, dict) else {}
    paths = (
        overrides.get("quantization_config_file"),
        getattr(model_config.multimodal_config, "mm_encoder_fp8_scale_path", None),
    )
    return [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths if path]
