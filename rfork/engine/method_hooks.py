"""Running an engine's method inside one of the worker agent's context managers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

MethodContext = Callable[..., AbstractContextManager[Callable[[], None] | None]]
"""Is called with a method's arguments, and runs around it. It may give a function to call in that one's place."""


def run_within(owner: object, name: str, context: MethodContext) -> None:
    """Replace a method of a class, or of one instance, with one that runs inside `context`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs) as instead:
            return instead() if instead else method(*args, **kwargs)

    setattr(owner, name, wrapped)
