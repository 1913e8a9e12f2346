import logging
import tempfile

import pytest

import rfork
from testbed.cli import get, lines_with, model, run, seed_process


def test_no_seeds_is_a_success():
    done = run("drain")
    assert done.returncode == 0 and "No seeds" in done.stdout


def test_drain_withdraws_this_hosts_seeds_and_no_others(keep, monkeypatch, tmp_path):
    ours = [keep(rfork.serve(model(), name)) for name in "ab"]
    with monkeypatch.context() as another_host:
        another_host.setattr(tempfile, "tempdir", str(tmp_path))
        theirs = keep(rfork.serve(model(), "a"))
    for _ in range(2):
        done = run("drain", env={"RFORK_SEEDS": theirs.url})
        assert done.returncode == 0
        assert sorted(done.stdout.splitlines()) == sorted(f"{seed.url}: drained" for seed in ours)
    assert [get(f"{seed.url}/readyz").status_code for seed in (*ours, theirs)] == [503, 503, 200]
    assert lines_with(run("status"), f"{ours[0].url} drained")


def test_drain_needs_the_token_and_the_authority_of_a_guarded_seed(keep, token_file, tls):
    keep(rfork.serve(model(), "m", token_file=token_file, **tls))
    done = run("drain", "--token-file", token_file)
    assert done.returncode == 1 and lines_with(done, "not drained", "certificate")
    done = run("drain", "--tls-ca", tls["tls_ca"])
    assert done.returncode == 1 and lines_with(done, "not drained", "unauthorized")
    done = run("drain", env={"RFORK_TOKEN_FILE": str(token_file), "RFORK_TLS_CA": str(tls["tls_ca"])})
    assert done.returncode == 0 and lines_with(done, "https://", ": drained")


@pytest.mark.slow
def test_a_reader_finishes_first(being_read):
    seed, reading = being_read(seconds=4)
    assert run("drain", "--timeout", "60s").returncode == 0
    assert list(reading.result(30).seeds) == [seed.url]


@pytest.mark.slow
def test_a_reader_is_cut_off_at_the_time_out(being_read):
    _, reading = being_read(seconds=30)
    done = run("drain", "--timeout", 0.2)
    assert done.returncode == 1 and "readers were cut off" in done.stderr
    assert isinstance(reading.exception(30), rfork.ForkError)


@pytest.mark.slow
def test_a_frozen_seed_fails_alone_and_a_killed_one_is_forgotten(keep):
    apart, healthy = keep(seed_process()), keep(rfork.serve(model(), "m"))
    with apart.frozen():
        done = run("drain", "--timeout", 0)
    assert done.returncode == 1
    assert lines_with(done, apart.url, "stalled") and lines_with(done, f"{healthy.url}: drained")
    apart.kill()
    done = run("drain")
    assert done.returncode == 0 and apart.url not in done.output


def test_a_target_can_be_named_and_each_seed_logs_its_drain(keep, caplog):
    caplog.set_level(logging.INFO, "rfork")
    seeds = [keep(rfork.serve(model(), name)) for name in ("a", "a", "b", "c", "c", "d")]
    seeds[0]._node.seeder.siblings = [seeds[0].url, seeds[1].url]
    seeds[4]._node.seeder.takes_models = True

    def drained():
        found = [n for n, seed in enumerate(seeds) if get(f"{seed.url}/readyz").status_code == 503]
        assert found == [n for n, seed in enumerate(seeds) if f"{seed.url} was told to drain" in caplog.text]
        return found

    done = run("drain", "b", "mistyped")
    assert (done.returncode, drained()) == (1, []) and "is mistyped" in done.stderr
    assert (run("drain", seeds[0].url.rpartition(":")[2], "b").returncode, drained()) == (0, [0, 1, 2])
    assert (run("drain", "--replicas").returncode, drained()) == (0, [0, 1, 2, 3, 5])
    assert (run("drain", seeds[4].url).returncode, drained()) == (0, [0, 1, 2, 3, 4, 5])
