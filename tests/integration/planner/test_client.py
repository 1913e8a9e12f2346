"""The client with a planner that works, on both stores."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rfork.discovery.base import LeaseHolder
from rfork.discovery.planner.routes import OwnRoutes
from rfork.protocol.planner import HEARTBEAT_ROUTE
from testbed.planner.samples import metrics_of, new_identity, new_url, status_of, versioned
from testbed.processes import eventually

HOLDER = """
import sys, time
from rfork.discovery.planner.client import Planner
from rfork.protocol.identity import Identity
from rfork.settings import Settings

client = Planner(Settings.resolve({"planner": sys.argv[1], "stall_timeout": 1}))
print(client.elect(Identity(content=sys.argv[2]), "http://127.0.0.1:1").holder, flush=True)
time.sleep(60)
"""


def test_a_seed_is_found_without_waiting_for_a_heartbeat_and_gone_once_closed(planner, connect):
    identity = new_identity()
    status = status_of(identity)
    seed, replica = connect(planner, heartbeat_interval=3600), connect(planner)
    seed.announce(status.model_copy(update={"offers": []}))
    eventually(lambda: status.url in replica.everyone())
    assert status.url not in replica.find(identity)
    seed.announce(status)
    eventually(lambda: replica.find(identity) == [status.url])
    seed.announce(status.model_copy(update={"draining": True}))
    eventually(lambda: status.url not in replica.find(identity))
    seed.close()
    assert status.url not in replica.everyone()


def test_a_burst_of_announcements_is_coalesced_and_the_last_one_counts(planner, http, connect):
    identity, url = new_identity(), new_url()
    statuses = [status_of(new_identity(), url) for _ in range(499)] + [status_of(identity, url)]
    heartbeats = ("rfork_planner_request_seconds_count", HEARTBEAT_ROUTE, "200")
    before = metrics_of(http).get(heartbeats, 0)
    seed = connect(planner)
    for status in statuses:
        seed.announce(status)
    seed.release(identity)
    assert seed.find(identity) == [url]
    assert metrics_of(http)[heartbeats] - before < 50


def test_seeds_of_one_version_are_kept_apart_by_content(planner, connect):
    ours, other, no_files = versioned("ours", "other", None)
    wanted = status_of(ours, readers=4)
    for status in [wanted, *(status_of(other) for _ in range(9))]:
        seed = connect(planner)
        seed.announce(status)
        seed.release(ours)
    replica = connect(planner)
    assert replica.find(ours) == [wanted.url]
    assert len(replica.find(no_files)) == 8


def test_nobody_waits_for_a_reader_of_other_content(planner, connect):
    ours, other, no_files = versioned("ours", "other", None)
    first, second = new_url(), new_url()
    assert connect(planner).elect(no_files, None) == LeaseHolder(None)
    assert connect(planner).elect(other, first) == LeaseHolder(first)
    assert connect(planner).elect(ours, second) == LeaseHolder(second)
    assert connect(planner).elect(no_files, None) == LeaseHolder(first)


def test_one_of_eight_is_elected_and_its_offer_is_there_when_its_claim_goes(planner, connect, monkeypatch):
    def late_announce(*arguments, announce=OwnRoutes.announce):
        time.sleep(0.2)
        announce(*arguments)

    monkeypatch.setattr(OwnRoutes, "announce", late_announce)
    identity = new_identity()
    clients = {new_url(): connect(planner) for _ in range(8)}
    with ThreadPoolExecutor(8) as pool:
        (verdict,) = set(pool.map(lambda url: clients[url].elect(identity, url), clients))
        holder, watcher = clients.pop(verdict.holder), connect(planner)
        for loser in clients.values():
            loser.release(identity)
        assert watcher.elect(identity, None) == verdict

        holder.announce(status_of(identity, verdict.holder))
        pool.submit(holder.release, identity)
        eventually(lambda: watcher.elect(identity, None) == LeaseHolder(None), seconds=5)
        assert watcher.find(identity) == [verdict.holder]


def test_closing_gives_up_a_claim(planner, connect):
    identity, holder = new_identity(), connect(planner)
    holder.elect(identity, new_url())
    holder.close()
    assert connect(planner).elect(identity, None) == LeaseHolder(None)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fate: fate.name)
def test_a_holder_keeps_its_claim_until_it_is_killed_or_frozen(planner, connect, fate):
    identity, waiter, url = new_identity(), connect(planner, stall_timeout=60), new_url()
    command = [sys.executable, "-c", HOLDER, planner.url, identity.content]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            elected = LeaseHolder(holder.stdout.readline().strip())
            time.sleep(1.3)
            assert waiter.elect(identity, url) == elected
            holder.send_signal(fate)
            eventually(lambda: waiter.elect(identity, url) == LeaseHolder(url), seconds=5)
        finally:
            holder.kill()
