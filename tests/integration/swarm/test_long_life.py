"""A seed lives inside somebody's process, which moves its memory, forks, runs short and is interrupted."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import trustme

import rfork
from rfork.discovery.local import local_records
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.util.files import private_folder
from testbed import ROOT
from testbed.mounted_secret import MountedSecret, certificate
from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually
from testbed.swarm import host_program, models, roles
from testbed.swarm.checks import holds, offer_at, refusal


def forks(**settings):
    module = models.weights(variant=0)
    rfork.fork(module, "m", **settings)
    return models.digest(module) == models.digest(models.weights())


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    mount = MountedSecret(tmp_path / "tls", certificate(authority) | {"ca.crt": authority.cert_pem.bytes()})
    return {"tls_cert": mount / "tls.crt", "tls_key": mount / "tls.key", "tls_ca": mount / "ca.crt"}


@pytest.mark.parametrize("move", [host_program.share_memory, host_program.free_memory])
def test_memory_that_has_moved_is_withdrawn(spawn, transport, tls, move):
    seed = spawn()
    seed.call(roles.build, host_program.large, 1)
    url = seed.call(roles.serve, **tls)
    seed.call(move)
    assert refusal(host_program.large(0), seeds=url, **tls).reason == "withdrawn"
    assert seed.alive and "its memory has moved" in seed.output


@pytest.mark.parametrize("encrypted", [True, False])
def test_memory_that_moves_under_a_reader_fails_the_read_alone(spawn, tls, encrypted):
    seed, replica, settings = spawn(), spawn(), tls if encrypted else {}
    seed.call(roles.build, host_program.large, 1)
    url = seed.call(roles.serve, max_rate="8MB", **settings)
    replica.call(roles.build, host_program.large, 0)
    reading = replica.start(roles.fork, seeds=url, **settings)
    eventually(lambda: seed.call(host_program.sent_bytes), PATIENCE)
    seed.call(host_program.share_memory)
    with pytest.raises(rfork.ForkError):
        reading.result(PATIENCE)
    assert seed.call(roles.url) == url


def test_a_forked_child_that_exits_does_not_close_its_parents_seed(spawn, transport):
    with running_planner() as planner:
        seed = spawn()
        url = seed.call(roles.serve, 2, planner=planner.url)
        assert seed.call(host_program.close_in_a_child) == 0
        assert [record.url for record in local_records()] == [url]
        replica = spawn()
        replica.call(roles.fork, 2, planner=planner.url)
        assert holds(replica, 2)


def test_a_forked_child_keeps_none_of_the_seeds_sockets_or_locks(spawn, transport):
    seed, replica = spawn(), spawn()
    url = seed.call(roles.serve, 8, max_rate="1MB")
    reading = replica.start(roles.fork, 8, seeds=url, stall_timeout=3600)
    replica.call(roles.await_mib, 1)
    child = psutil.Process(seed.call(host_program.start_a_child))
    try:
        eventually(lambda: not [c for c in child.net_connections() if c.status == "LISTEN"], PATIENCE)
        os.kill(seed.pid, signal.SIGKILL)
        with pytest.raises(rfork.ForkError):
            reading.result(PATIENCE)
        eventually(lambda: not local_records(), PATIENCE)
        assert refusal(seeds=url).reason == "unreachable" and child.is_running()
    finally:
        child.kill()


@pytest.mark.parametrize("spare", [1, 2, 5, 12, 64])
def test_with_few_descriptors_the_model_loads_and_says_why_it_is_no_seed(spawn, spare):
    replica = spawn()
    report = replica.call(host_program.load_with_spare_descriptors, spare)
    assert holds(replica, 2) and not report.failed
    assert (report.not_seeding and report.not_seeding.reason) == (
        None if spare == 64 else "out_of_descriptors"
    )


def test_a_model_that_cannot_be_described_loads_and_says_why_it_is_no_seed():
    module = models.weights(variant=0)
    module.scales = {"k" * 5000: 0.5, "zero": torch.zeros(1)}
    with rfork.load(module, "m", lambda module: models.fill(module, 1)) as seed:
        assert seed.url is None and seed.report.not_seeding.reason == "unsupported_model"
        assert "4096 characters" in seed.report.not_seeding.detail
    with pytest.raises(rfork.ForkError, match="unsupported_model"):
        rfork.serve(module, "m")
    del module.scales
    assert models.digest(module) == models.digest(models.weights())


@pytest.mark.parametrize("thread", ["listen", "http", "upkeep"])
def test_a_seed_that_gets_no_thread_loads_and_leaves_nothing_open(monkeypatch, thread):
    def start(name, *args, real=threads.start, **options):
        if name == thread:
            raise RuntimeError("can't start new thread")
        return real(name, *args, **options)

    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = listening()
    monkeypatch.setattr(threads, "start", start)
    with rfork.load(models.weights(variant=0), "m", lambda module: models.fill(module, 1)) as seed:
        assert (seed.url, seed.report.not_seeding.reason) == (None, "seeding_failed")
        assert listening() <= before and not local_records()


@pytest.mark.parametrize("source", ["peer", "storage"])
def test_an_error_in_announcing_fails_no_load(serve, monkeypatch, source):
    def announce(_):
        raise MemoryError

    if source == "peer":
        serve()
    with monkeypatch.context() as patch:
        patch.setattr(Seeder, "_announce", lambda seeder: seeder.offered() and announce(seeder))
        seed = rfork.load(module := models.weights(variant=0), "m", lambda module: models.fill(module, 1))
    with seed:
        assert (seed.report.source, seed.report.not_seeding.reason) == (source, "out_of_memory")
    assert models.digest(module) == models.digest(models.weights())


def test_a_same_host_record_is_written_again_after_it_is_deleted(serve):
    seed = serve()
    shutil.rmtree(private_folder())
    assert [record.url for record in eventually(local_records, PATIENCE)] == [seed.url]
    assert forks()
    seed.close()
    assert not list(private_folder().iterdir())


@pytest.mark.slow
def test_an_interrupted_fork_reports_that_it_failed(serve, tmp_path):
    url = serve(models.weights(8), max_rate="100KB").url
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from testbed.swarm import roles; roles.fork(8, report_dir={str(tmp_path)!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE) as replica:
        eventually(lambda: offer_at(url).readers, 2 * PATIENCE)
        replica.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in replica.communicate(timeout=PATIENCE)[1]
    report = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert report["failed"] and "KeyboardInterrupt" in report["detail"]
