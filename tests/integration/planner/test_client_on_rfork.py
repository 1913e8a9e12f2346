"""The client with a planner that speaks only RFork's routes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rfork.ascend.planner import AscendRoutes
from rfork.errors import ForkError, Reason
from testbed.planner.rfork_only import rfork_only_planner
from testbed.planner.samples import new_identity, new_url, status_of, versioned
from testbed.processes import eventually


@pytest.fixture
def theirs():
    with rfork_only_planner() as planner:
        yield planner


@pytest.fixture
def seed_of(theirs, connect):
    def start(identity, **fields):
        seed, status = connect(theirs), status_of(identity, **fields)
        seed.announce(status)
        seed.release(identity)
        return status.url

    return start


def test_repeated_finds_give_several_seeds_and_leave_no_lease(theirs, connect, seed_of):
    identity = new_identity()
    urls = [seed_of(identity, readers=2), seed_of(identity)]
    seed_of(identity, complete=False)
    replica = connect(theirs)
    for _ in range(3):
        assert replica.find(identity) == urls
        assert theirs.leases == {}
    assert replica.find(new_identity()) == []


def test_replicas_that_ask_together_all_find_the_one_seed(theirs, connect, seed_of):
    identity = new_identity()
    url = seed_of(identity)
    replicas = [connect(theirs) for _ in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda replica: replica.find(identity), replicas)) == [[url]] * 24


def test_a_replica_that_holds_a_lease_hides_the_seed_from_nobody(theirs, connect, seed_of):
    identity = new_identity()
    url = seed_of(identity)
    theirs.leases["another"] = next(seed for seed in theirs.seeds if seed[0] == identity.key)
    assert connect(theirs).find(identity) == [url]


def test_dead_seeds_do_not_hide_a_live_one(theirs, connect, seed_of):
    identity = new_identity()
    for port in range(1, 21):
        seed_of(identity, url=f"http://127.0.0.1:{port}")
    url = seed_of(identity)
    assert url in connect(theirs).find(identity)


def test_a_second_offer_does_not_hide_the_first(theirs, connect):
    target, draft, url = new_identity(), new_identity(), new_url()
    seed, status = connect(theirs), status_of(target, url)
    seed.announce(status.model_copy(update={"offers": status.offers + status_of(draft, url).offers}))
    seed.release(target)
    assert connect(theirs).find(target) == connect(theirs).find(draft) == [url]


def test_seeds_of_one_version_are_kept_apart_by_content(theirs, connect, seed_of):
    ours, other, no_files = versioned("ours", "other", None)
    others = [seed_of(other) for _ in range(4)]
    wanted = seed_of(ours)
    assert connect(theirs).find(ours) == [wanted]
    assert connect(theirs).find(no_files) == [*others, wanted]


@pytest.mark.parametrize(("failures", "leases_left"), [(2, 0), (9, 1)])
def test_a_release_is_tried_three_times(theirs, connect, seed_of, failures, leases_left):
    identity = new_identity()
    url = seed_of(identity)
    theirs.failures["/put_seed"] = failures
    replica = connect(theirs)
    assert replica.find(identity) == [url]
    replica.release(identity)
    assert (theirs.requests["/put_seed"], len(theirs.leases)) == (3, leases_left)


def test_an_ascend_planner_lacks_elections_and_listings_which_is_not_an_outage(theirs, connect, seed_of):
    identity = new_identity()
    url = seed_of(identity)
    replica = connect(theirs)
    assert replica.elect(identity, new_url()) is None
    with pytest.raises(ForkError, match="cannot list"):
        replica.everyone()
    assert replica.find(identity) == [url]


@pytest.mark.parametrize("older", [False, True])
def test_a_withdrawn_offer_is_removed_where_the_planner_can(connect, older):
    first, second, url = new_identity(), new_identity(), new_url()
    with rfork_only_planner(older) as theirs:
        seed = connect(theirs)
        for identity in (first, second):
            seed.announce(status_of(identity, url))
            seed.release(identity)
        assert seed.find(second) == [url]
        assert seed.find(first) == []
        seed.close()
        assert bool(theirs.seeds) == older


def test_heartbeats_keep_to_its_limit_whatever_the_setting(theirs, connect, monkeypatch):
    monkeypatch.setattr(AscendRoutes, "longest_silence", 0.1)
    connect(theirs, heartbeat_interval=3600).announce(status_of(new_identity()))
    eventually(lambda: theirs.requests["/add_seed"] >= 12)


def test_a_stuck_planner_with_a_healthy_probe_is_waited_for_once(theirs, connect):
    replica, waits = connect(theirs, stall_timeout=0.5), 0
    with theirs.lock:
        for _ in range(12):
            started = time.monotonic()
            with pytest.raises(ForkError) as failure:
                replica.find(new_identity())
            assert failure.value.reason is Reason.DISCOVERY_FAILED
            waits += time.monotonic() - started > 0.4
            time.sleep(0.05)
    assert waits == 1


def test_an_invalid_seed_address_is_an_error_and_its_lease_is_returned(theirs, connect):
    identity = new_identity()
    theirs.seeds[identity.key, "127.0.0.1", "no port", "0"] = 0
    with pytest.raises(ForkError, match="SEED_PORT"):
        connect(theirs).find(identity)
    assert theirs.leases == {}


def test_a_lease_that_comes_after_the_deadline_still_goes_back(theirs, connect, seed_of):
    identity = new_identity()
    seed_of(identity)
    with theirs.lock:
        with pytest.raises(ForkError):
            connect(theirs, stall_timeout=0.2).find(identity)
        time.sleep(0.1)
    eventually(lambda: theirs.requests["/put_seed"] == 1 and not theirs.leases)
