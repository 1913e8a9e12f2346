"""Keeping Python's garbage collector out of work that makes a few objects for every tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """None of those objects is garbage, and each full collection walks all of torch and vLLM."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
