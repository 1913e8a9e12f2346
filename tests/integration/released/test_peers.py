"""Old and new side by side, as during a rolling upgrade."""

import json

import pytest

from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.warm_seed.processes import running_seed
from tests.integration.released.trees import TRANSPORTS, assert_forked, wait_until_listed


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_fork_from_a_fixed_seed(pair, transport):
    first, second = pair
    settings = {"transport": transport, "insecure": transport == "nixl"}
    seed = first.call("replica:load", **settings)
    replica = second.call("replica:fork", seeds=[seed["url"]], **settings)
    assert_forked(replica, seed)
    assert replica["report"]["transport"] == transport


def test_nixl_with_and_without_tcp_fall_back_and_neither_crashes(pair):
    first, second = pair
    seeds = [(seed := first.call("replica:load", transport="nixl"))["url"]]
    refusal = second.call("replica:fork", seeds=seeds, transport="nixl")
    assert refusal["reason"] in ("transport_unavailable", "transfer_failed")
    assert_forked(second.call("replica:fork", seeds=seeds, transport="stream"), seed)


def test_a_load_finds_a_seed_on_its_host_and_seeds_in_turn(pair):
    first, second = pair
    seed = first.call("replica:load")
    relay = second.call("replica:load")
    assert_forked(relay, seed)
    first.call("replica:close")
    assert_forked(first.call("replica:fork"), seed, relay["url"])


@pytest.mark.parametrize("age", ["old", "new"])
def test_forks_both_ways_through_a_planner(trees, age, http):
    with running_planner(env=trees[age].env) as planner:
        for name, (first, second) in {"up": ("old", "new"), "down": ("new", "old")}.items():
            settings = {"planner": planner.url, "host": "127.0.0.1", "weights_version": "v1"}
            seed = trees[first].call("replica:load", name, **settings)
            wait_until_listed(http, planner, seed)
            assert_forked(trees[second].call("replica:load", name, **settings), seed)
        for tree in trees.values():
            tree.call("replica:close")


def test_status_explain_and_drain_work_on_the_others_seed(pair):
    first, second = pair
    seed = first.call("replica:load", "some-model")
    (listed,) = json.loads(second.run("rfork", "status", "--json"))["seeds"]
    assert listed["url"] == seed["url"]
    assert [(offer["model"], offer["complete"]) for offer in listed["offers"]] == [("some-model", True)]
    story = second.run("rfork", "explain", seed["url"])
    assert all(words in story for words in ("some-model", "read storage", seed["report"]["reason"]))
    assert f"{seed['url']}: drained" in second.run("rfork", "drain")
    assert second.call("replica:fork", "some-model", seeds=[seed["url"]]).keys() == {"reason"}


@pytest.mark.slow
def test_a_new_mirror_keeps_an_old_seeds_weights_for_an_old_replica(old, new):
    seed = old.call("replica:load")
    with running_seed("--mirror", env=new.env, ready=False) as mirror:
        eventually(mirror.offers, 60)
        old.call("replica:close")
        assert_forked(old.call("replica:fork"), seed, mirror.url)
