"""The small files beside a checkpoint that decide what is built from it."""

import hashlib
import json
import posixpath
from typing import Any

from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import unreadable_named
from rfork.protocol.identity import digest_of

_CONFIGS = ("config.json", "params.json")
# vLLM takes any file whose name ends in one of these, such as hf_quant_config.json.
_QUANTIZATION = ("quant_config.json", "quantize_config.json", "quantization_config.json")
_DENSE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def config_digest(location: Location) -> str | None:
    """Of the model's configuration, in Hugging Face's form and in Mistral's. None if it has neither."""
    names = location.names()
    configs = {name: _json(location, name) for name in _CONFIGS if name in names}
    return digest_of(configs) if configs else None


def side_files_digest(location: Location, quantization_files: tuple[str, ...] = ()) -> str:
    """Of quantization settings, and of the Dense layers that a sentence-transformers pooler reads itself."""
    names = location.names()
    endings = _QUANTIZATION + quantization_files
    found = {name: _json(location, name) for name in names if "/" not in name and name.endswith(endings)}
    for number, folder in enumerate(_dense_folders(location) if "modules.json" in names else ()):
        paths = [posixpath.normpath(posixpath.join(folder, file)) for file in _DENSE_FILES]
        config, *weights = (path if path in names else None for path in paths)
        stored = next(filter(None, weights), None)
        found[f"dense {number}"] = [
            config and _json(location, config),
            stored and hashlib.sha256(_read(location, stored)).hexdigest(),
        ]
    return digest_of(found) if found else "none"


def _dense_folders(location: Location) -> list[str]:
    modules = _json(location, "modules.json")
    try:
        modules = modules.get("modules", []) if isinstance(modules, dict) else modules
        return [str(module.get("path", "")) for module in modules if "Dense" in str(module.get("type"))]
    except (TypeError, AttributeError):
        raise CheckpointError("modules.json is not a list of modules: download it again") from None


def _json(location: Location, name: str) -> Any:
    try:
        return json.loads(_read(location, name))
    except ValueError as error:
        raise CheckpointError(f"{location.locate(name)} is not JSON ({error}): download it again") from None


def _read(location: Location, name: str) -> bytes:
    with unreadable_named(name):
        return location.locate(name).read_bytes()
