"""vLLM's own key for compiled graphs, apart from where the model lies, and the factors that went into it."""

import copy
import dataclasses
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch._inductor import config as inductor_config
from vllm import envs
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import ModelConfig, VllmConfig

from rfork.caches.factors import DIGESTS, Factors, factors_of
from rfork.engine.traits import changed_options, safe_to_show

_LOCATION = {"model": "", "model_weights": "", "revision": None, "code_revision": None}
_KEY_PARTS = ("variables", "configuration", "system", "torch", "Inductor's options", "functorch's options")


def without_location(config: VllmConfig) -> tuple[str, Factors]:
    """Return the key that vLLM would have for this model at any path and revision, and its factors.

    The path stands in for what the model's files hold, which rfork compares itself before a graph is used.
    """
    config = copy.copy(config)
    config.model_config = _nowhere(config.model_config)
    if getattr(config.speculative_config, "draft_model_config", None):
        config.speculative_config = speculation = copy.copy(config.speculative_config)
        speculation.draft_model_config = _nowhere(speculation.draft_model_config)
    parts = aot_compile_hash_factors(config)
    variables = envs.compile_factors()
    values: dict[str, object] = {
        **dict(_options_in_key(config)),
        "variables": {
            name: safe_to_show(name, variables[name]) for name in sorted(variables.keys() & os.environ)
        },
        "inductor": {
            name: safe_to_show(name, v) for name, v in inductor_config.save_config_portable().items()
        },
        **{
            DIGESTS + name: safe_to_show(name, str(part))
            for name, part in zip(_KEY_PARTS, parts, strict=False)
        },
    }
    return str(parts), factors_of(values)


def _nowhere(model_config: ModelConfig) -> ModelConfig:
    model_config = copy.copy(model_config)
    model_config.hf_config, model_config.hf_text_config = copy.deepcopy(
        (model_config.hf_config, model_config.hf_text_config)
    )
    vars(model_config).update(_LOCATION)
    pending = [model_config.hf_config, model_config.hf_text_config]
    for part in pending:
        vars(part).update({name: "" for name in ("_name_or_path", "_commit_hash") if name in vars(part)})
        pending += (value for value in vars(part).values() if hasattr(value, "to_json_string"))
    return model_config


def _options_in_key(config: VllmConfig) -> Iterator[tuple[str, object]]:
    """Yield each option that is not at its default, and would give its section another hash if it were."""
    for name, section in vars(config).items():
        if not (dataclasses.is_dataclass(section) and hasattr(section, "compute_hash")):
            continue
        before: Any = section
        digest, fields = before.compute_hash(), {field.name: field for field in dataclasses.fields(section)}
        yield DIGESTS + name, digest
        counts: dict[str, bool] = {}
        for path, value in changed_options(section, "", []):
            if (field := path.partition(".")[0]) not in counts:
                counts[field] = _hash_without(before, fields[field]) != digest
            if counts[field]:
                yield f"{name}.{path}", value


def _hash_without(section: Any, field: "dataclasses.Field[Any]") -> str | None:
    other = copy.copy(section)
    default = getattr(field.default, "default", field.default)
    vars(other)[field.name] = default if isinstance(default, bool | int | float | str) else None
    with suppress(Exception):  # The hash needs the field, then.
        return str(other.compute_hash())
    return None
