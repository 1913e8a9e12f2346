"""Replacing a function of vLLM or torch. `hooks.py` says which."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from rfork.vllm import versions


@functools.cache
def patch_functions(patches: tuple[tuple[str, str, Callable[..., Any]], ...]) -> None:
    """Each is a module, a path in it, and what is called instead, with the original as its first argument.

    A function that does not exist is passed over, and a second call with the same patches does nothing.
    """
    for module, path, wrapper in patches:
        if original := versions.find(module, path):
            owner_path, _, name = path.rpartition(".")
            owner = versions.find(module, owner_path) if owner_path else sys.modules[module]
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            wrapped = _in_place_of(original, wrapper)
            setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def _in_place_of(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
