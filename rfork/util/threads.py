"""The one way to run work in the background. Every thread is named `rfork-...`."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import TypeVar, TypeVarTuple

from rfork.errors import ForkError, Reason
from rfork.util.log import logger

_MAX_AT_ONCE = 128
# Lets a call's own timeout, which says more, come first.
_MARGIN_SECONDS = 1

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")


def worker_count() -> int:
    """Return how many threads are worth running on work that is bound by the CPU."""
    return max(2, min(8, len(os.sched_getaffinity(0))))


def start(
    name: str, function: Callable[[*_Args], _Result], *args: *_Args, expected: type[Exception] | None = None
) -> Future[_Result]:
    """Run `function(*args)` on a daemon thread, which never holds up the process's exit.

    The future gets its result or exception: `concurrent.futures.wait([future], seconds)` joins it. An
    exception is also logged, unless it is `expected`, that is, one that the caller takes from the future.
    """
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:  # noqa: BLE001 - kept in the future
            if not isinstance(error, expected or ()):
                logger.exception("rfork: the thread rfork-%s failed", name)
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"rfork-{name}", daemon=True).start()
    return outcome


def pool(name: str, workers: int) -> Executor:
    """Up to `workers` threads, for work that ends by itself: the process waits for them when it exits."""
    return ThreadPoolExecutor(workers, f"rfork-{name}")


def map_parallel(
    name: str, function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> list[_Result]:
    """Return `function` of each item, in order. No call is still running when it returns or raises."""
    with pool(name, workers) as executor:
        return list(executor.map(function, items))


def within(seconds: float, work: Callable[[float], _Result]) -> _Result:
    """Run `work(deadline)`, such as resolving a name, on a thread that is left behind if it overruns."""
    outcome = start("call", work, time.monotonic() + seconds, expected=Exception)
    if not wait([outcome], seconds).done:
        raise ForkError(Reason.STALLED, f"no answer within {seconds:.3g} s")
    return outcome.result()


def ask_each(
    items: Iterable[_Item], ask: Callable[[_Item], _Result], seconds: float
) -> dict[_Item, _Result | ForkError]:
    """Return each item's answer, or why it gave none within `seconds`."""

    def attempt(item: _Item) -> _Result | ForkError:
        try:
            return within(seconds + _MARGIN_SECONDS, lambda _: ask(item))
        except ForkError as error:
            return error

    distinct = list(dict.fromkeys(items))
    return dict(zip(distinct, map_parallel("ask", attempt, distinct, _MAX_AT_ONCE), strict=True))
