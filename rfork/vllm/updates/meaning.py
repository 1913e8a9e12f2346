"""What a checkpoint's small files mean to vLLM, so that saving a model again changes nothing."""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig
from vllm.config import ModelConfig

from rfork.checkpoint.file_digests import file_digests
from rfork.checkpoint.locations import Location
from rfork.protocol.configs import as_json, without_origin
from rfork.protocol.identity import digest_of
from rfork.settings import Settings
from rfork.updates.compatibility import CHAT_TEMPLATE, GENERATION_CONFIG, OPTIONAL, PROCESSOR, TOKENIZER
from rfork.util import signatures

_TOKENIZER_FILES = re.compile(
    r"tokenizer[^/]*|(special_tokens_map|added_tokens|tekken|vocab)\.json|(vocab|merges)\.txt|[^/]*\.(model|tiktoken)"
)
_TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")
_PROCESSOR_FILES = re.compile(r"[^/]*processor_config\.json")
_GENERATION_FILE = "generation_config.json"
# vLLM looks for these, so it matters if only one side has one.
_LOOKED_FOR = re.compile(
    r"modules\.json|sentence_.*|config_sentence_transformers\.json|\d+_[^/]*/.*|.*quant.*|.*\.py"
)
_ONLY_TRANSFORMERS_READS = {"_from_model_config", "use_cache", "output_attentions", "output_hidden_states"}
_TOKENIZER_SETTINGS = (
    "special_tokens_map",
    "model_max_length",
    "truncation_side",
    "clean_up_tokenization_spaces",
)


def of_config(config: Any, running: ModelConfig) -> Any:
    """Return a config.json with transformers' defaults, and the type in which this replica would run it."""
    try:
        completed = type(running.hf_config).from_dict(dict(config)).to_dict()
    except Exception:  # noqa: BLE001 - another model's configuration may fail in any way, and then differs
        return config
    return _without_dtypes(completed) | {"dtype": str(_dtype_of(completed, running))}


def of_small_files(
    location: Location, running: ModelConfig, settings: Settings, *, every_file: bool
) -> dict[str, str]:
    """Return a digest for each part of what a checkpoint's small files mean.

    No code of the checkpoint runs: a part that needs some goes by its files' bytes.
    """
    names = location.names()
    weights = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    digests = file_digests(location, settings, every_file=every_file, weights=weights)
    kinds = (_TOKENIZER_FILES, _TEMPLATE_FILES, _PROCESSOR_FILES)
    tokenizer, templates, processor = ([name for name in names if kind.fullmatch(name)] for kind in kinds)
    parsed = {*tokenizer, *templates, *processor, _GENERATION_FILE, "config.json"}
    found = {
        ("" if every_file or _LOOKED_FOR.fullmatch(name) else OPTIONAL) + name: digest
        for name, digest in digests.items()
        if name not in parsed
    }
    with tempfile.TemporaryDirectory(prefix="rfork-files-") as scratch:
        folder = Path(scratch)
        for name in parsed.intersection(names):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(location.locate(name).absolute())

        def add(part: str, files: list[str], parse: Callable[[Path], object]) -> None:
            found[part] = digest_of({name: digests.get(name) for name in files})
            with suppress(Exception):  # transformers does not know it.
                found[part] = digest_of(as_json(parse(folder)))

        if tokenizer and running.tokenizer == running.model:
            add(TOKENIZER, tokenizer, _tokenizer)
        if (tokenizer or templates) and running.tokenizer == running.model:
            found[CHAT_TEMPLATE] = digest_of(_templates(folder))
        if processor:
            add(PROCESSOR, processor, _processor)
        add(GENERATION_CONFIG, [_GENERATION_FILE], _generation_config)
    return found


def _dtype_of(config: dict[str, Any], running: ModelConfig) -> object:
    """With `--dtype auto`, it is the checkpoint's. Nothing says whether that was given, so it is assumed if it fits."""
    resolve = signatures.find("vllm.config.model", "_resolve_auto_dtype")

    def automatic(level: dict[str, Any]) -> object:
        name = str(level.get("dtype") or (level.get("text_config") or {}).get("dtype") or "float32")
        stored = getattr(torch, name.removeprefix("torch."), name)
        return resolve(level.get("model_type"), stored, is_pooling_model=running.runner_type == "pooling")

    return automatic(config) if automatic(running.hf_config.to_dict()) == running.dtype else running.dtype


def _without_dtypes(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_dtypes(value)
        if key.endswith("_config") and isinstance(value, dict) and "model_type" in value
        else value
        for key, value in config.items()
        if key not in ("dtype", "torch_dtype")
    }


def _tokenizer(folder: Path) -> object:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Each call sets these two anew.
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return rules, {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}


def _templates(folder: Path) -> list[str]:
    """Wherever transformers has kept them, in one release or another."""
    texts = [path.read_text() for path in folder.glob("**/*.jinja")]
    for path in (folder / "chat_template.json", *([] if texts else [folder / "tokenizer_config.json"])):
        kept = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
        texts += [each["template"] for each in kept] if isinstance(kept, list) else [kept] if kept else []
    return sorted(set(texts))


def _processor(folder: Path) -> object:
    return without_origin(AutoProcessor.from_pretrained(folder, trust_remote_code=False).to_dict())  # type: ignore[no-untyped-call]


def _generation_config(folder: Path) -> object:
    if (folder / _GENERATION_FILE).exists():
        config = GenerationConfig.from_pretrained(folder)
    else:
        config = GenerationConfig.from_model_config(
            AutoConfig.from_pretrained(folder, trust_remote_code=False)
        )
    values = without_origin(config.to_diff_dict())
    return {key: value for key, value in values.items() if key not in _ONLY_TRANSFORMERS_READS}
