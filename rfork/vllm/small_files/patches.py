"""What stands in for vLLM's functions once rfork is chosen. Each gets the original first."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT, hooks, patching, versions
from rfork.vllm.patches import PATCHES, Feature, When

if TYPE_CHECKING:
    from vllm.config import VllmConfig


_put_off: set[str] = set()


def is_hub_id(name: object) -> bool:
    """Return whether vLLM would ask the Hugging Face Hub for it."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils._validators import validate_repo_id
    from vllm import envs
    from vllm.transformers_utils.utils import maybe_model_redirect

    try:
        validate_repo_id(name)  # type: ignore[arg-type]
    except HFValidationError:
        return False
    return isinstance(name, str) and not (
        envs.VLLM_USE_MODELSCOPE or Path(name).exists() or maybe_model_redirect(name) != name
    )


def snapshot_path(original: Callable[..., str], name: str, *args: Any, **kwargs: Any) -> str:
    """Offline, `EngineArgs` looks a Hub id up in the cache at once. `configure` does so, after asking peers.

    `EngineArgs` may be loading this plugin at that very moment, so its own method cannot be patched. To log
    the arguments, `vllm.LLM` then makes a second one that has only the model.
    """
    engine_args = hooks.callers_options()
    if getattr(engine_args, "load_format", None) == LOAD_FORMAT and is_hub_id(name):
        _put_off.add(name)
    return name if name in _put_off else original(name, *args, **kwargs)


def configure(original: Callable[..., "VllmConfig"], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `EngineArgs.create_engine_config`, so that peers supply the small files."""
    _put_off.clear()
    if obstacle := versions.unsupported(Feature.SMALL_FILES):
        logger.warning("rfork: small files are not taken from peers: %s", obstacle.detail)
        return original(engine_args, *args, **kwargs)
    from rfork.vllm.small_files.front_end import FrontEnd

    with closing(FrontEnd(engine_args)) as front_end, ExitStack() as patches:
        for patch in (each for each in PATCHES if each.when is When.WHILE_CONFIGURING):
            patching.install(patch, patching.wrapper_of(patch, front_end))
            patches.callback(patching.uninstall, patch)
        front_end.prepare_arguments(engine_args)
        config = original(engine_args, *args, **kwargs)
        front_end.summary().attach(config.load_config)
    return config


def hub_client() -> object:
    """Return a client to use in place of the one that vLLM keeps for the Hub."""
    from rfork.vllm.small_files.recorded_hub import RecordedHub

    return RecordedHub(library_name="vllm", library_version=versions.vllm_version())
