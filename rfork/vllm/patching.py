"""Making and undoing the patches that `patches.py` lists. Nothing else in rfork changes vLLM or torch."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, cast

from rfork.vllm import versions
from rfork.vllm.patches import PATCHES, Patch, When

Wrapper = Callable[..., Any]
"""Is called in place of a function, with the original as its first argument."""

_ABSENT = object()
_BY_CALLERS = {p.target.replace(":", ".").rpartition(".")[2] for p in PATCHES if p.when is When.BY_CALLER}
_undo: dict[Patch, Callable[[], None]] = {}


def wrapper_of(patch: Patch, owner: object = None) -> Wrapper:
    """Return what the row's `by` names, as one function. A name without a module is a path in `owner`."""
    *outer, wrapper = (_resolve(name, owner) for name in patch.by.split())
    for each in reversed(outer):
        wrapper = functools.partial(_nest, each, wrapper)
    return wrapper


def install(patch: Patch, wrapper: Wrapper) -> None:
    """Patch a module or a class, unless that has been done or the target differs from the row."""
    if patch in _undo or versions.difference(patch):
        return
    module, _, path = patch.target.partition(":")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        # Once undone, it may still be called by another plugin's wrapper.
        return wrapper(original, *args, **kwargs) if _undo.get(patch) is undo else original(*args, **kwargs)

    value = wrapper() if patch.is_value else functools.wraps(original)(patched)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    _undo[patch] = undo = _swap(owner, name, staticmethod(value) if is_static else value)


def uninstall(patch: Patch) -> None:
    """Undo `install`, if it was done."""
    if undo := _undo.pop(patch, None):
        undo()


def replace(owner: object, name: str, value: object) -> Callable[[], None]:
    """Make one of the patches that the table leaves to their callers. It returns a function that undoes it."""
    if name not in _BY_CALLERS:
        raise LookupError(f"{name} is not listed in rfork.vllm.patches")
    return _swap(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Do as `replace` does, for the length of a `with` block."""
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def _swap(owner: object, name: str, value: object) -> Callable[[], None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def undo() -> None:
        if vars(owner).get(name) is not value:
            return  # Someone else has patched it since, and their patch stays.
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    return undo


def _resolve(name: str, owner: object) -> Wrapper:
    module, _, path = name.rpartition(":")
    if module:
        owner = importlib.import_module(module if module.startswith("rfork.") else f"rfork.vllm.{module}")
    return cast(Wrapper, attrgetter(path)(owner))


def _nest(outer: Wrapper, inner: Wrapper, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return outer(functools.partial(inner, original), *args, **kwargs)
