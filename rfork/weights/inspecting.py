"""Steps that look into a model, and that may fail without failing its load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from rfork.errors import ForkError, LocalError, Reason
from rfork.util.log import logger
from rfork.util.ranks import Ranks

_Result = TypeVar("_Result")


@contextmanager
def inspecting(what: str, reason: Reason = Reason.UNSUPPORTED_MODEL) -> Iterator[None]:
    """Turn whatever a model's code, torch or the device raises inside into a LocalError, so that the load can fall
    back.
    """
    try:
        yield
    except ForkError:
        raise
    except Exception as error:
        logger.warning("rfork: %s failed", what, exc_info=True)
        # Only CUDA's caching allocator has a class for it. The driver and the host allocator have words.
        full = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            words in str(error) for words in ("out of memory", "allocate memory")
        )
        raise LocalError(
            Reason.OUT_OF_MEMORY if full else reason, f"{what} failed here: {error!r}"
        ) from error


def attempt(what: str, step: Callable[[], _Result]) -> _Result | ForkError:
    """Return the step's result, or its failure without the traceback, whose frames would keep tensors alive."""
    try:
        with inspecting(what):
            return step()
    except ForkError as error:
        return error.detached()


def together(ranks: Ranks, what: str, step: Callable[[], _Result]) -> _Result | ForkError:
    """Run `attempt` on every rank. If one fails, all do."""
    result = attempt(what, step)
    return ranks.agree_on_failure(what, result if isinstance(result, ForkError) else None) or result


def together_or_raise(
    ranks: Ranks, what: str, step: Callable[[], object], reason: Reason = Reason.UNSUPPORTED_MODEL
) -> None:
    """Run a step on every rank. If it fails on one, raise ForkError on all. `reason` is given to any other error."""
    if isinstance(failure := together(ranks, what, inspecting(what, reason)(step)), ForkError):
        raise failure
