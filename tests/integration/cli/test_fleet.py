"""Following a scale-out, and asking about pods that have gone."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import rfork
from rfork.protocol.planner import SEEDS_ROUTE
from rfork.report import CacheOutcome, Report
from rfork.report.timeline import Timeline
from testbed.cli import COMMAND, HOSTILE_NAME, MODEL_BYTES, get, lines_with, load, model, run
from testbed.planner.processes import Server, running_planner, running_redis
from testbed.processes import eventually
from testbed.swarm import file_sets

pytestmark = pytest.mark.full

STUCK_POD = """
import socket, sys, time, torch, rfork
from rfork.loading import load
load.FIRST_NEWS_SECONDS, socket.gethostname = 0.1, lambda: "pod-stuck"
rfork.load(torch.nn.Linear(4, 4), "big", lambda _: (print("reading", flush=True), time.sleep(300)), planner=sys.argv[1])
"""


@contextmanager
def watching(*flags, terminal=False):
    """Gives a function for all that `rfork status --watch` has written. It ends with Ctrl-C."""
    ours, theirs = pty.openpty() if terminal else os.pipe()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50", "PYTHONIOENCODING": "utf-8"}
    command = [*COMMAND, "status", "--watch", "--interval=0.1", *flags]
    process, written = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env), bytearray()
    os.close(theirs)

    def read():
        with suppress(OSError):
            while piece := os.read(ours, 1 << 16):
                written.extend(piece)

    (reader := threading.Thread(target=read)).start()
    try:
        eventually(lambda: written, 60)
        yield lambda: written.decode(errors="replace")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
        reader.join()
        os.close(ours)
    assert b"Traceback" not in written


def test_a_watch_follows_a_scale_out_through_the_planner(keep):
    planner = keep(running_planner())
    cluster, go_on = {"planner": planner.url, "weights_version": "v7"}, threading.Event()
    with ThreadPoolExecutor() as pods, watching("--planner", planner.url) as told:
        try:
            reader = pods.submit(rfork.load, model(), "m", lambda _: go_on.wait(120), **cluster)
            eventually(lambda: "loading m rank 0: storage" in told(), 60)
            waiter = pods.submit(load, "m", **cluster)
            eventually(lambda: len(json.loads(get(planner.url + SEEDS_ROUTE).text)["seeds"]) == 2, 60)
            assert len(lines_with(run("status", "--planner", planner.url), os.uname().nodename, " m 0 ")) == 2
        finally:
            go_on.set()
        reader, waiter = keep(reader.result(60)), keep(waiter.result(60))
        eventually(lambda: f"{waiter.url}  seeding m version v7 rank 0; loaded from peer" in told(), 60)
        assert f"{waiter.url}  loading m rank 0: waiting" in told()
        reader.close()
        eventually(lambda: f"{reader.url}  gone" in told(), 60)
    assert told().count("watching") == 1


def test_a_terminal_gets_a_bar_and_none_of_a_peers_commands(keep):
    seed = keep(rfork.serve(model(), HOSTILE_NAME, max_rate=MODEL_BYTES / 60, stall_timeout=120))
    with ThreadPoolExecutor() as pods, watching(terminal=True) as screen:
        try:
            pod = pods.submit(load, HOSTILE_NAME, stall_timeout=120)
            eventually(lambda: re.search(r"transfer.* of 256.00 KiB.*━━", screen()), 60)
        finally:
            seed.close()
        keep(pod.result(60))
    assert r"m\x1b[2J" in screen() and "[/b][link=x]:x:" in screen()
    assert "\x1b[1A" in screen() and not re.search("\x1b]|\x1b\\[2J|\x07|\x9b|\u202e", screen())


def test_a_watch_gives_a_line_of_json_for_each_look(keep):
    seed = keep(load("m"))
    with watching("--json") as told:
        eventually(lambda: told().count("\n") >= 2, 60)
    assert [json.loads(line)["seeds"][0]["url"] for line in told().splitlines()[:2]] == [seed.url] * 2


def test_status_shows_versions_caches_and_who_warms_up(keep, tmp_path):
    old, new = (keep(rfork.serve(model(), "m", weights_version=version)) for version in ("v1", "v2"))
    files = file_sets.packed(tmp_path)
    for _ in range(2):  # As a warm seed offers its own set and a replica's. It is still one seed.
        new._node.seeder.publish(files.payload(), "compile caches of m")
    for seed, ready in ((old, True), (new, False)):
        timeline = Timeline(started_at=0, ready=ready, seconds=41, stages={"imports": 41})
        caches = {"compiled": CacheOutcome(source="origin")} if ready else {}
        seed._node.seeder.record(Report(source="peer", model="m", timeline=timeline, caches=caches))
    done = run("status")
    assert lines_with(done, old.key[:12], "1 0 0 v1") and lines_with(done, new.key[:12], "1 0 0 v2")
    assert lines_with(done, "compile caches of m 0", "1 0 m")
    assert [line.split()[1] for line in lines_with(done, "warming up")] == [new.url]
    assert lines_with(done, old.url, "compiled 41.0")


def test_the_planner_explains_pods_that_have_gone_even_after_its_own_restart(keep, tmp_path, monkeypatch):
    planner = keep(running_planner("--store", keep(running_redis()).url))
    stuck = Server([sys.executable, "-c", STUCK_POD, planner.url], "reading")
    try:
        stuck.start()
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: "pod-1")
            with load("m", planner=planner.url, weights_version="v1") as first:
                patch.setattr("socket.gethostname", lambda: "pod-10")
                rfork.fork(model(), "m", planner=planner.url, weights_version="v1")
        eventually(lambda: "phase storage" in run("explain", "--planner", planner.url, "big").stdout, 60)
    finally:
        stuck.close()
    status = run("status", "--json", "--planner", planner.url)
    assert (status.returncode, json.loads(status.stdout)["seeds"]) == (0, [])
    assert len(json.loads(status.stdout)["not_listening"]) == 1
    planner.restart()

    def told(*arguments):
        done = run("explain", *arguments, "--planner", env={"RFORK_PLANNER": planner.url})
        assert done.returncode == 0, done.output
        return re.findall(r"^\S+ rank 0 on (\S+): (\w+)", done.stdout, re.MULTILINE)

    assert sorted(told()) == [("pod-1", "read"), ("pod-10", "forked"), ("pod-stuck", "UNFINISHED")]
    assert told("pod-1", first.url) == [("pod-1", "read")]
    assert told("v?") == [("pod-1", "read"), ("pod-10", "forked")]
    assert told("m", "--last=1") == [("pod-10", "forked")]
    done = run("explain", "--planner", planner.url, "pod-1", "pod-2")
    assert lines_with(done, "not seeding withdrawn") and lines_with(done, "why no_seed")
    assert done.returncode == 1 and "no report of pod-2" in done.stderr
    assert run("explain", "--planner").returncode == 2


def test_a_drained_seed_leaves_the_planner_at_once(keep):
    planner = keep(running_planner())
    keep(load("m", planner=planner.url, heartbeat_interval=600))
    assert get(planner.url + SEEDS_ROUTE).json()["seeds"]
    assert run("drain").returncode == 0
    assert get(planner.url + SEEDS_ROUTE).json()["seeds"] == []
