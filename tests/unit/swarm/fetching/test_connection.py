"""What a source makes of the end of its stream of events."""

import queue
import time

import pytest

from rfork.errors import ForkError, Reason
from rfork.net.client import Client, Exchange
from rfork.net.security import Security
from rfork.swarm.fetching.connection import SeedConnection
from testbed.processes import PATIENCE


def listening_to(monkeypatch, lines):
    monkeypatch.setattr(Exchange, "lines", lambda *_: lines)
    heard, client = queue.SimpleQueue(), Client(Security(), PATIENCE)
    source = SeedConnection(
        "http://127.0.0.1:1", None, True, "f", None, client, lambda _, news: heard.put(news)
    )
    return source, heard


@pytest.mark.parametrize(
    ("lease", "reason", "expected"),
    [
        (0.05, Reason.TRANSFER_FAILED, True),
        (0.05, Reason.STALLED, False),
        (60, Reason.TRANSFER_FAILED, False),
    ],
)
def test_a_read_that_is_cut_after_the_lease_has_lapsed_is_a_lost_place(monkeypatch, lease, reason, expected):
    source, heard = listening_to(monkeypatch, (line for line in [b'{"lease_seconds": %g}\n' % lease]))
    for _ in range(2):
        heard.get(timeout=PATIENCE)
    time.sleep(0.1)
    assert source.has_lost_its_place(ForkError(reason, "")) is expected


def test_any_failure_of_the_watch_thread_is_reported_to_the_transfer(monkeypatch):
    _, heard = listening_to(monkeypatch, (1 / 0 for _ in range(1)))
    assert "ZeroDivisionError" in heard.get(timeout=PATIENCE).detail
