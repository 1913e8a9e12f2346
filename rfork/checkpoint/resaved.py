"""Telling a config.json that transformers has only saved again from that of another model."""

import copy
import json
from functools import lru_cache
from importlib import import_module
from typing import Any

from rfork.errors import Differences
from rfork.protocol.configs import ABRIDGED, differing_keys, flattened, parse_config, without_origin

FIELD = "config"
_HARMLESS = {"null", "true", "false", "0", "{}", "[]"}


@lru_cache(64)
def real_differences(our_field: str | None, their_field: str | None) -> Differences:
    """Return the keys that differ once defaults are filled in and old keys renamed.

    Without transformers, all that differ.
    """
    as_they_are = {FIELD: (our_field, their_field)}
    ours, theirs = parse_config(our_field), parse_config(their_field)
    if not (ours and theirs and (ours_saved := _saved_again(ours))):
        return as_they_are
    # A peer's values could make transformers allocate or download anything, so it gets none that ours lacks.
    known = flattened(ours_saved) | flattened(ours)
    safe = {*known.values(), *_HARMLESS}
    if foreign := {key: value for key, value in flattened(theirs).items() if value not in safe}:
        return {f"{FIELD}.{key}": (known.get(key), value) for key, value in foreign.items()}
    theirs_saved = _saved_again(theirs)
    return differing_keys(FIELD, ours_saved, theirs_saved) if theirs_saved else as_they_are


def _saved_again(config: dict[str, Any]) -> dict[str, Any] | None:
    abridged = {key: value for key, value in config.items() if str(value).startswith(ABRIDGED)}
    rest = {key: copy.deepcopy(value) for key, value in config.items() if key not in abridged}
    try:
        saved = import_module("transformers").AutoConfig.for_model(**rest).to_json_string(use_diff=False)
    except Exception:  # noqa: BLE001 - it is not installed, does not know the model, or refuses a value
        return None
    return dict(without_origin(json.loads(saved))) | abridged
