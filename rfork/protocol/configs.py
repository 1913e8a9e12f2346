"""A configuration, or another mapping, as a field of an identity. It stays JSON, so that its keys can be named."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from rfork.errors import Differences

SMALL_FILES = "small_files"
CONFIG_FIELDS = (
    *("config", "params", "model_config", SMALL_FILES),
    *("options", "compilation_options", "variables", "plugins", "code", "attributes"),
)
ABRIDGED = "sha256:"
"""Begins a value that stands for a long one."""

_MAX_LENGTH = 4096
_MAX_DEPTH = 8
_WHERE_IT_CAME_FROM = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}


def config_field(config: object) -> str:
    """Return a configuration as a field of an identity. Those that differ give different texts, however long
    they are.
    """
    values = without_origin(config)
    if isinstance(values, dict):
        for key in sorted(values, key=lambda key: (-len(as_json(values[key])), key))[:64]:
            if len(as_json(values)) > _MAX_LENGTH:
                values[key] = _abridged(values[key])
    return text if len(text := as_json(values)) <= _MAX_LENGTH else _abridged(values)


def without_origin(config: Any) -> Any:
    """Return a copy that does not say where it was read, or who wrote it."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, dict):
        return config
    return {str(k): without_origin(value) for k, value in config.items() if k not in _WHERE_IT_CAME_FROM}


def as_json(value: object) -> str:
    """Return a value as JSON, such that equal values give equal texts."""
    return json.dumps(
        value,
        sort_keys=True,
        separators=(",", ":"),
        default=lambda odd: sorted(odd) if isinstance(odd, set) else str(odd),
    )


def parse_config(field: str | None) -> dict[str, Any] | None:
    """Parse a field that `config_field` made.

    Return None for a digest, and for whatever else a peer may have put there.
    """
    try:
        config = json.loads(field or "")
        as_json([[[[config]]]])  # So that no later use of it is the one to run out of stack.
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def is_part_of(our_field: str | None, their_field: str | None) -> bool:
    """Return whether both are mappings, and theirs has each of our keys with the same value."""
    ours, theirs = parse_config(our_field), parse_config(their_field)
    return ours is not None and theirs is not None and ours.items() <= theirs.items()


def flattened(config: Mapping[str, Any], depth: int = _MAX_DEPTH) -> dict[str, str]:
    """Return each value as JSON, by its dotted key."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value and depth:
            flat |= {f"{key}.{inner}": text for inner, text in flattened(value, depth - 1).items()}
        else:
            flat[key] = as_json(value)
    return flat


def differing_keys(field: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Differences:
    """Named as `field.key`."""
    here, there = flattened(ours), flattened(theirs)
    keys = (key for key in here | there if here.get(key) != there.get(key))
    return {f"{field}.{key}": (here.get(key), there.get(key)) for key in keys}


def by_key(differences: Differences) -> Differences:
    """Return the differences, with each configuration replaced by the keys in which it differs."""
    named: dict[str, tuple[str | None, str | None]] = {}
    for field, values in differences.items():
        ours, theirs = map(parse_config, values) if field in CONFIG_FIELDS else (None, None)
        keys = differing_keys(field, ours, theirs) if ours is not None and theirs is not None else {}
        named |= keys or {field: values}
    return named


def _abridged(value: object) -> str:
    return ABRIDGED + hashlib.sha256(as_json(value).encode()).hexdigest()[:32]
