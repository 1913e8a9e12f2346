"""Keeping Python's garbage collector out of work that makes a few objects for every tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 10_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """None of those objects is garbage, and each full collection walks all of torch and vLLM."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This makes them old without a visit. It would also thaw a heap that was frozen on purpose, as vLLM's is.
            if gc.get_count()[0] > _MANY_OBJECTS > gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
