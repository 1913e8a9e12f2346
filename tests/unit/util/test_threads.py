import threading

import pytest

from rfork.errors import ForkError, Reason
from rfork.util import threads


def test_a_thread_is_a_named_daemon_and_gives_its_result():
    thread, argument = threads.start("job", lambda x: (threading.current_thread(), x), 7).result(10)
    assert (thread.name, thread.daemon, argument) == ("rfork-job", True, 7)


@pytest.mark.parametrize(("expected", "logged"), [(None, True), (OSError, True), (ValueError, False)])
def test_only_an_unexpected_exception_is_logged(caplog, expected, logged):
    assert isinstance(threads.start("job", int, "x", expected=expected).exception(10), ValueError)
    assert ("rfork-job failed" in caplog.text) == logged


def test_work_that_overruns_is_left_behind():
    release = threading.Event()
    with pytest.raises(ForkError) as caught:
        threads.within(0.01, lambda _: release.wait(10))
    release.set()
    assert caught.value.reason is Reason.STALLED


def test_a_parallel_map_runs_at_once_and_keeps_the_order():
    barrier = threading.Barrier(3, timeout=10)
    assert threads.map_parallel("job", lambda n: (barrier.wait(), n)[1], [3, 1, 2], 3) == [3, 1, 2]
