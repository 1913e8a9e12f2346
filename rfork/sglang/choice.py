"""Noticing that rfork has been chosen. Until then a process has two pass-through hooks and no other patch.

SGLang decides much by the load format: GGUF, Mistral's format, object stores, and which features it refuses. So rfork
puts `storage_format` in its own place before SGLang looks, and every such decision is the default loader's. The
choice travels to the schedulers beside the server's arguments. The rest of rfork is imported on use.
"""

import json
import time
from dataclasses import dataclass
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import add_load_format_choices

from rfork.errors import SettingsError
from rfork.sglang import LOAD_FORMAT
from rfork.util.log import logger

_ATTRIBUTE = "_rfork_choice"


@dataclass(frozen=True)
class Choice:
    """A choice is what a launcher that has chosen rfork tells its schedulers."""

    settings: dict[str, Any]
    """As `--model-loader-extra-config` gave them."""
    stages: list[tuple[str, float]]
    """The stages of the start so far, each with the Unix time at which it began."""


def install() -> None:
    """Add the load format, and hook the resolution of the arguments and their arrival in a process."""
    add_load_format_choices([LOAD_FORMAT])
    HookRegistry.register(
        "sglang.srt.server_args.ServerArgs.resolve_once", _before_resolving, HookType.BEFORE
    )
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publishing, HookType.AFTER)


def _before_resolving(arguments: Any, *_: object, **__: object) -> None:
    draft_chooses_rfork = getattr(arguments, "speculative_draft_load_format", None) == LOAD_FORMAT
    if getattr(arguments, "load_format", None) != LOAD_FORMAT:
        if draft_chooses_rfork:
            raise SettingsError(
                "rfork does not load a draft under SGLang: give `--load-format rfork` instead"
            )
        return
    from sglang.srt.arg_groups.choices import LOAD_FORMAT_CHOICES

    from rfork.engine.timeline import process_started_at
    from rfork.settings import Settings

    given = _parse(arguments.model_loader_extra_config)
    settings = Settings.resolve(given)
    if settings.storage_format not in (formats := [f for f in LOAD_FORMAT_CHOICES if f != LOAD_FORMAT]):
        raise SettingsError(f"bad rfork setting `storage_format`: SGLang has {', '.join(formats)}")
    arguments.load_format = settings.storage_format
    arguments.model_loader_extra_config = json.dumps(settings.storage_config)
    if draft_chooses_rfork:
        arguments.speculative_draft_load_format = None
    if getattr(arguments, "startup_weight_load_mode", "serial") != "serial":
        logger.warning(
            "rfork: the weights are loaded before graphs are captured, so that others can fork them"
        )
        arguments.startup_weight_load_mode = "serial"
    if getattr(arguments, "use_ray", False):
        logger.warning("rfork: SGLang's Ray actors load no plugins, so this replica reads storage")
    if settings.updates:
        logger.warning("rfork: `updates` has no effect under SGLang")
    setattr(
        arguments, _ATTRIBUTE, Choice(given, [("imports", process_started_at()), ("config", time.time())])
    )


def _parse(extra_config: object) -> dict[str, Any]:
    remedy = "--model-loader-extra-config must be a JSON object of rfork's settings"
    try:
        given = json.loads(extra_config or "{}") if isinstance(extra_config, str | None) else extra_config
    except ValueError as error:
        raise SettingsError(f"{remedy}: {error}") from None
    if not isinstance(given, dict):
        raise SettingsError(remedy)
    return given


def _after_publishing(
    _result: object, server_args: Any = None, *_: object, role: str = "", **__: object
) -> None:
    if role == "scheduler" and (choice := getattr(server_args, _ATTRIBUTE, None)):
        from rfork.sglang.scheduler_hooks import install

        install(choice)
