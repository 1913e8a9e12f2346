"""The small files beside a checkpoint that decide what is built from it."""

import hashlib
import posixpath
from typing import Any

from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import open_regular, read_json, unreadable_named
from rfork.protocol.configs import config_field
from rfork.protocol.identity import digest_of

_CONFIGS = {"config": "config.json", "params": "params.json"}
# vLLM takes any file whose name ends in one of these, such as hf_quant_config.json.
_QUANTIZATION = ("quant_config.json", "quantize_config.json", "quantization_config.json")
_DENSE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def config_traits(location: Location) -> dict[str, str]:
    """Return the model's configuration, in Hugging Face's form and in Mistral's. Empty if it has neither."""
    names = location.names()
    configs = {field: _json(location, name) for field, name in _CONFIGS.items() if name in names}
    traits = {field: config_field(config) for field, config in configs.items()}
    if isinstance(config := configs.get("config"), dict):
        # It outlasts saving the file again, and so leads a planner to such a seed.
        traits["architecture"] = str(config.get("model_type"))[:200]
    return traits


def side_files_digest(location: Location, quantization_files: tuple[str, ...] = ()) -> str:
    """Return a digest of the quantization settings, and of the Dense layers that a sentence-transformers
    pooler reads.
    """
    names = location.names()
    endings = _QUANTIZATION + quantization_files
    found = {name: _json(location, name) for name in names if "/" not in name and name.endswith(endings)}
    for number, (config, stored) in enumerate(dense_files(location)):
        found[f"dense {number}"] = [
            config and _json(location, config),
            stored and hashlib.sha256(_read(location, stored)).hexdigest(),
        ]
    return digest_of(found) if found else "none"


def dense_files(location: Location) -> list[tuple[str | None, str | None]]:
    """Return the names of each Dense layer's configuration and weights, or None for what is missing."""
    names, found = location.names(), []
    for folder in _dense_folders(location) if "modules.json" in names else ():
        paths = [posixpath.normpath(posixpath.join(folder, file)) for file in _DENSE_FILES]
        config, *weights = (path if path in names else None for path in paths)
        found.append((config, next(filter(None, weights), None)))
    return found


def check_dense_weights(location: Location) -> None:
    """Raise CheckpointError if a Dense layer's files are missing: vLLM would leave the layer out."""
    if not all(map(all, dense_files(location))):
        raise CheckpointError("the files of a Dense layer that modules.json names have not been downloaded")


def config_depends_on_weights(location: Location) -> bool:
    """Return whether vLLM takes the dtype, or the choice of Mistral's format, from the weight files."""
    names = location.names()
    if "params.json" in names or "config.json" not in names:
        return True
    config = _json(location, "config.json")
    levels = (config, config.get("text_config") or {})
    return not any(level.get(key) for level in levels for key in ("dtype", "torch_dtype"))


def _dense_folders(location: Location) -> list[str]:
    modules = _json(location, "modules.json")
    try:
        modules = modules.get("modules", []) if isinstance(modules, dict) else modules
        return [str(module.get("path", "")) for module in modules if "Dense" in str(module.get("type"))]
    except (TypeError, AttributeError):
        raise CheckpointError("modules.json is not a list of modules: download it again") from None


def _json(location: Location, name: str) -> Any:
    return read_json(location.locate(name))


def _read(location: Location, name: str) -> bytes:
    with unreadable_named(name), open_regular(location.locate(name)) as file:
        return file.read()
