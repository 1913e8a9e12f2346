import json
import socket
import time

import pytest

import rfork
from rfork.report import Report
from testbed.cli import lines_with, load, model, run
from testbed.planner.processes import running_planner
from testbed.processes import eventually, free_port


def test_status_lists_this_hosts_models_seeds_and_loads(keep):
    first, second = keep(load("llama")), keep(load("llama"))
    other = keep(rfork.serve(model(), "qwen"))
    done = run("status")
    assert done.returncode == 0
    assert lines_with(done, f"llama 0 {first.key[:12]} module 256.00 KiB 2 0 0")
    assert lines_with(done, f"{other.url} seeding qwen 0 {other.key[:12]} 0/4 0 0 B stream")
    assert lines_with(done, f"{first.url} llama 0 storage", "no_seed")
    assert lines_with(done, f"{second.url} llama 0 peer")
    assert lines_with(done, f"rfork explain {first.url}")


def test_no_seeds_is_no_failure():
    done = run("status")
    assert (done.returncode, done.output) == (0, "No seeds found. Asked: this host.\n")


def test_status_counts_readers(being_read):
    seed, _ = being_read(seconds=30)
    assert lines_with(run("status"), seed.url, "seeding", "1/4")


def test_status_shows_who_reads_storage(keep):
    during = []
    seed = keep(rfork.load(model(), "m", lambda _: during.append(run("status"))))
    assert lines_with(during[0], f"{seed.url} reading storage", seed.key[:12])


def test_status_follows_siblings_and_lists_a_seed_with_two_names_once(keep):
    first, sibling, _stranger = (keep(rfork.serve(model(), name)) for name in "abc")
    first._node.seeder.siblings = [first.url, sibling.url, None]
    alias = first.url.replace("http://127.0.0.1", "localhost")
    listed = json.loads(run("status", "--json", env={"RFORK_SEEDS": f"{first.url}/,{alias}"}).stdout)
    assert [seed["url"] for seed in listed["seeds"]] == [first.url, sibling.url]


def test_an_old_storage_load_outlasts_newer_forks(keep):
    seed = keep(load("m"))
    for node in [keep(rfork.serve(model(), "m"))._node.seeder for _ in range(2)]:
        for _ in range(12):
            node.record(Report(source="peer", model="m", started_at=time.time()))
    done = run("status")
    assert lines_with(done, seed.url, "storage", "no_seed")
    assert len(lines_with(done, "m 0 peer")) == 20
    assert lines_with(done, "4 earlier loads")


@pytest.mark.slow
def test_dead_and_silent_seeds_are_rows_and_are_asked_together(keep):
    seed = keep(load("m"))
    dead = f"http://127.0.0.1:{free_port()}"
    silent = [
        f"http://127.0.0.1:{keep(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}" for _ in range(60)
    ]
    started = time.monotonic()
    done = run("status", "--seeds", ",".join([*silent, dead, seed.url]), "--stall-timeout", 1)
    assert time.monotonic() - started < 30  # One after another, they would take a minute.
    assert done.returncode == 1
    assert lines_with(done, seed.url, "seeding")
    assert lines_with(done, f"{dead} unreachable")
    assert all(lines_with(done, f"{url} stalled") for url in silent)


@pytest.mark.slow
def test_status_asks_the_planner_and_says_when_that_is_down(keep):
    planner = keep(running_planner())
    seed = keep(load("m", planner=planner.url))
    keep(load("unannounced"))

    def listed():
        return json.loads(run("status", "--json", "--planner", planner.url).stdout)

    (found,) = eventually(lambda: listed()["seeds"])
    assert (found["url"], found["offers"][0]["model"]) == (seed.url, "m")
    assert Report(**found["reports"][0]) == seed.report
    assert lines_with(run("status", "--seeds", planner.url), "bad_response", "a planner")
    planner.kill()
    assert [failure["reason"] for failure in listed()["failures"]] == ["discovery_failed"]
