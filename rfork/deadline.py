"""A deadline for work that takes no time-out, such as resolving a name."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from rfork.errors import ForkError, Reason

_MAX_AT_ONCE = 128
# Lets a call's own time-out, which says more, come first.
_MARGIN_SECONDS = 1

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def within(seconds: float, work: Callable[[float], _Result]) -> _Result:
    """Run `work(deadline)` on a thread, which is left behind if it overruns."""
    deadline = time.monotonic() + seconds
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(deadline))
        except Exception as error:  # noqa: BLE001 - raised again, in the caller
            outcome.set_exception(error)

    threading.Thread(target=run, name="rfork-call", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise ForkError(Reason.STALLED, f"no answer within {seconds:.3g} s")
    return outcome.result()


def ask_each(
    items: Iterable[_Item], ask: Callable[[_Item], _Result], seconds: float
) -> dict[_Item, _Result | ForkError]:
    """Each item's answer, or why it gave none within `seconds`."""

    def attempt(item: _Item) -> _Result | ForkError:
        try:
            return within(seconds + _MARGIN_SECONDS, lambda _: ask(item))
        except ForkError as error:
            return error

    distinct = list(dict.fromkeys(items))
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:
        return dict(zip(distinct, pool.map(attempt, distinct), strict=True))
