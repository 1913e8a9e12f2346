"""The settings in vLLM's load config, and the vLLM loader that reads storage."""

import copy

from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.checkpoint.object_stores import is_object_uri
from rfork.engine.addresses import FrontEndAddresses
from rfork.errors import SettingsError
from rfork.settings import Settings
from rfork.vllm.small_files.summary import SUMMARY_KEY

# In the loader's extra config, which reaches workers on any machine.
ADDRESSES_KEY = "_front_end_addresses"
AGENT_KEY = "_worker_agent"
"""In a worker, this key of the extra config names the worker's agent to its loaders."""


def settings_of(load_config: LoadConfig) -> Settings:
    """Return the settings in `--model-loader-extra-config` and the environment. It raises SettingsError."""
    given = load_config.model_loader_extra_config or {}
    if not isinstance(given, dict):
        raise SettingsError("--model-loader-extra-config must be a JSON object of rfork's settings")
    own = {key: value for key, value in given.items() if key not in (SUMMARY_KEY, ADDRESSES_KEY, AGENT_KEY)}
    settings = Settings.resolve(own)
    if ADDRESSES_KEY in given:
        inherited = FrontEndAddresses.model_validate_json(given[ADDRESSES_KEY])
        if replacements := inherited.replacements(settings):
            return Settings.resolve(own | replacements)
    return settings


def note_front_end_addresses(load_config: LoadConfig, settings: Settings) -> None:
    """Tell the workers whose `host` and `bind_host` these are, unless the front end has done so."""
    given, noted = load_config.model_loader_extra_config or {}, FrontEndAddresses.of(settings)
    if noted.addresses and ADDRESSES_KEY not in given:
        load_config.model_loader_extra_config = {**given, ADDRESSES_KEY: noted.model_dump_json()}


def weights_location(model_config: ModelConfig) -> str:
    """Return the path, id or URI of the model's weights.

    For an object-store model, `model` is a local directory that has only the configuration.
    """
    return str(model_config.model_weights or model_config.model)


def storage_loader(load_config: LoadConfig, settings: Settings, model_config: ModelConfig) -> BaseModelLoader:
    """Return the loader of `storage_format`. It raises SettingsError."""
    config = copy.copy(load_config)
    config.load_format = settings.storage_format
    config.model_loader_extra_config = dict(settings.storage_config)
    if config.load_format == "auto" and is_object_uri(weights_location(model_config)):
        config.load_format = "runai_streamer"
    try:
        return get_model_loader(config)
    except ValueError as error:
        raise SettingsError(f"bad rfork setting `storage_format` or `storage_config`: {error}") from error
