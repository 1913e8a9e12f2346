"""Looking things up in an engine whose release may lack them, or may have changed their parameters."""

import importlib
import inspect
from typing import Any


def find(module: str, path: str) -> Any:
    """Return what is at a dotted path in a module, or None."""
    try:
        return follow(importlib.import_module(module), path)
    except (ImportError, AttributeError):
        return None


def follow(found: Any, path: str) -> Any:
    """Return what is at a dotted path in an object. It raises AttributeError."""
    for name in path.split("."):
        # A dataclass field with a default factory is no attribute of its class.
        found = getattr(found, "__dataclass_fields__", {}).get(name) or getattr(found, name)
    return found


def names_used_by(function: Any) -> tuple[str, ...]:
    """Return the attributes and globals that a function's code refers to."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def takes(function: Any, expected: str, *, is_exact: bool) -> bool:
    """Return whether a function's first parameters are `expected`, such as `self, model`.

    After `...` any may follow. Otherwise optional ones may, unless the match `is_exact`.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False
    for name in filter(None, expected.split(", ")):
        # What another plugin's wrapper hides behind `*args` cannot be checked.
        if name == "..." or (parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL):
            return True
        if (
            not parameters
            or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY
            or parameters.pop(0).name != name
        ):
            return False
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return not any(is_exact or p.default is p.empty for p in named)
