"""A deadline for work that takes no time-out, such as resolving a name."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from rfork.errors import ForkError, Reason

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
