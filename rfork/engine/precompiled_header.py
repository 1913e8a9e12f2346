"""Inductor's precompiled C++ header, built for the first kernel that is really compiled.

torch builds it before it looks whether the kernel is in its cache, so a start with every kernel cached still
pays for it. Turning it off in torch's configuration would change every cache key.
"""

from collections.abc import Callable
from functools import partial
from typing import Any


class _Deferred(str):
    """The plain header's name, which is a correct argument of `-include` too, only a slower one."""

    precompile: Callable[[], str]


def defer(precompile: Callable[..., str], header: str, *args: Any, **kwargs: Any) -> str:
    """Stand in for torch's `_precompile_header`, and put its work off. Keys are computed before the header is named."""
    deferred = _Deferred(header)
    deferred.precompile = partial(precompile, header, *args, **kwargs)
    return deferred


def build_first(build: Callable[..., None], builder: Any) -> None:
    """Build the header before `CppBuilder.build`, which torch calls only for what its cache lacks."""
    header = getattr(getattr(builder, "_build_option", None), "precompiled_header", None)
    if isinstance(header, _Deferred) and hasattr(builder, "_include_dirs_args"):
        plain, precompiled = f"-include {header} ", f"-include {header.precompile()} "
        builder._include_dirs_args = builder._include_dirs_args.replace(plain, precompiled)
    build(builder)
