"""Plain Python values, as JSON that keeps their types."""

import json
from typing import Any

from rfork.errors import ForkError, Reason

SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAX_DEPTH = 8


def is_plain(value: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether it is made of scalars and built-in containers alone."""
    kind = type(value)
    if kind in SCALARS:
        return True
    if depth == 0 or kind not in (dict, list, tuple, set, frozenset):
        return False
    return all(is_plain(item, depth - 1) for item in (value.items() if kind is dict else value))


def holds(kind: type, value: Any) -> bool:
    """Return whether a plain value is, or contains, a scalar of this type."""
    if type(value) in SCALARS:
        return type(value) is kind
    return any(holds(kind, item) for item in (value.values() if type(value) is dict else value))


def encode(value: Any) -> str:
    """Return a plain value as text."""
    return json.dumps(_tagged(value))


def decode(text: str) -> Any:
    """Return a peer's text as a plain value. It raises ForkError."""
    try:
        return _untagged(json.loads(text))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ForkError(Reason.BAD_MANIFEST, f"malformed attribute value: {type(error).__name__}") from None


def _tagged(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    items = [_tagged(item) for item in (value.items() if type(value) is dict else value)]
    return [type(value).__name__, sorted(items, key=repr) if isinstance(value, set | frozenset) else items]


def _untagged(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    tag, items = value
    return (dict if tag == "dict" else _COLLECTIONS[tag])(_untagged(item) for item in items)
