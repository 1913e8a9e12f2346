"""Steps that look into a model, and that may fail without failing its load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rfork.errors import ForkError, Reason
from rfork.log import logger
from rfork.ranks import Ranks

_Result = TypeVar("_Result")


@contextmanager
def inspecting(what: str) -> Iterator[None]:
    """A model is arbitrary code. Whatever goes wrong in looking at one, storage must still be able to load it."""
    try:
        yield
    except ForkError:
        raise
    except Exception as error:
        logger.warning("rfork: %s failed", what, exc_info=True)
        raise ForkError(Reason.UNSUPPORTED_MODEL, f"{what} failed: {error!r}") from error


def attempt(what: str, step: Callable[[], _Result]) -> _Result | ForkError:
    """The step's result, or its failure without the traceback, whose frames would keep tensors alive."""
    try:
        with inspecting(what):
            return step()
    except ForkError as error:
        return error.detached()


def together(ranks: Ranks, what: str, step: Callable[[], _Result]) -> _Result | ForkError:
    """`attempt` on every rank. If one fails, all do."""
    result = attempt(what, step)
    return ranks.agree_on_failure(what, result if isinstance(result, ForkError) else None) or result
