"""Each reason and remedy is true of the case in hand, and a healthy cluster logs no warning."""

import logging
import shutil
import threading

import pytest
import torch

import rfork
from rfork.loading import load as progress_log
from rfork.report import Report
from testbed.cli import lines_with, load, model, run
from testbed.planner.processes import running_planner
from testbed.processes import eventually, free_port
from testbed.warm_seed import checkpoints
from testbed.warm_seed.processes import running_seed


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.INFO, "rfork")
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_a_healthy_cluster_logs_no_warning(keep, warnings, tmp_path):
    """Models, versions and layouts come and go, beside a pod that does not listen yet."""
    planner = keep(running_planner())
    cluster = {"planner": planner.url, "seeds": f"dns://127.0.0.1:{free_port()}"}
    folder = checkpoints.sharded(tmp_path / "base")
    warm = keep(running_seed(folder, "--planner", planner.url))
    first = [keep(load(name, weights_version=v, **cluster)) for name, v in (("a", 1), ("b", 1), ("a", 2))]
    assert [(seed.report.source, seed.report.reason) for seed in first] == [("storage", "no_seed")] * 3
    assert keep(load("a", weights_version=2, **cluster)).report.source == "peer"
    with rfork.read_checkpoint(checkpoints.sharded(tmp_path / "tuned", seed=2), **cluster) as tuned:
        assert list(tuned) and tuned.report.reason == "no_seed"
    first[0].close()
    assert run("drain", "a").returncode == 0 and warm.stop() == 0
    assert warnings() == [] and "WARNING" not in warm.output + planner.output

    assert f"{first[0].url}: it offers another version, 1" in first[2].report.detail
    assert max(len(attempt.differences) for seed in first for attempt in seed.report.attempts) <= 2


def test_a_near_miss_is_a_warning_however_many_other_seeds_there_are(keep, warnings):
    for number in range(5):
        keep(rfork.serve(model(), f"other {number}"))
    near = keep(rfork.serve(model(), "m", model_url="s3://one"))
    report = keep(load("m", model_url="s3://two")).report
    assert report.reason == "identity_mismatch" and report.detail.startswith(f"{near.url}: model_url is")
    assert [attempt.reason for attempt in report.attempts] == ["identity_mismatch"] + ["no_seed"] * 3
    assert len(warnings()) == 1


@pytest.mark.slow
def test_the_remedy_for_different_files_under_one_name_is_about_the_files(keep, tmp_path):
    folder, reports = checkpoints.sharded(tmp_path / "model"), tmp_path / "reports"
    keep(running_seed(folder))
    shutil.rmtree(folder)
    list(rfork.read_checkpoint(checkpoints.sharded(folder, seed=2), report_dir=reports))
    done = run("explain", reports)
    assert lines_with(done, "why identity_mismatch") and lines_with(done, "remedy", "replaced on purpose")
    assert "equal" not in done.stdout


def test_the_remedy_for_an_unforkable_module_does_not_suggest_a_checkpoint_seed():
    with pytest.raises(rfork.ForkError, match=r"weight has no values.*read_checkpoint") as refusal:
        rfork.serve(torch.nn.Linear(4, 4, device="meta"), "m")
    sparse = model()
    sparse.register_buffer("odd", torch.eye(2).to_sparse())
    with rfork.load(sparse, "m", lambda _: None) as seed:
        story = run("explain", "-", input=seed.report.to_json()).stdout
    assert "read_checkpoint" in story and "rfork-seed" not in story + str(refusal.value)


@pytest.mark.parametrize("withdraw", [lambda _: run("drain"), rfork.Seed.close], ids=["drained", "closed"])
def test_a_saved_report_says_that_its_seed_was_withdrawn(keep, tmp_path, withdraw):
    def saved():
        return [Report.model_validate_json(file.read_bytes()).not_seeding for file in tmp_path.glob("*.json")]

    seeds = [keep(load("m", report_dir=tmp_path)) for _ in range(2)]
    assert saved() == [None, None]
    for seed in seeds:
        withdraw(seed)
    assert [(why.reason, why.detail) for why in saved()] == [
        ("withdrawn", "the seed was drained or stopped")
    ] * 2


def test_a_load_logs_its_progress_while_storage_is_silent(caplog, warnings, monkeypatch):
    def from_storage(_):
        eventually(lambda: caplog.text.count("m rank 0 is loading: phase=storage seconds=") >= 2)

    monkeypatch.setattr(progress_log, "FIRST_NEWS_SECONDS", 0.05)
    rfork.load(model(), "m", from_storage).close()
    eventually(lambda: "rfork-progress" not in [thread.name for thread in threading.enumerate()])
    assert warnings() == []


def test_a_variable_that_is_nearly_a_setting_is_warned_of_once(monkeypatch, warnings):
    monkeypatch.setattr("rfork.settings._warned", set())
    misspelt = {"RFORK_FALBACK": "FALLBACK", "rfork_serve": "SERVE", "RFORK_CACHE_KY": "CACHE_KEY"}
    meant = {
        "RFORK_CACHE_KEY": "k" * 32,
        "RFORK_MAX_MEMORY": "1GB",
        "RFORK_PLANNER_STORE": "memory",
        "RFORK_PLANNER_PORT": "tcp://127.0.0.1:1223",
        "RFORK_SEEDS_SERVICE_HOST": "127.0.0.1",
        "RFORK_SEED_BIND_HOST": "127.0.0.1",
        "RFORK_OF_MY_OWN": "1",
    }
    for name, text in (dict.fromkeys(misspelt, "a secret") | meant).items():
        monkeypatch.setenv(name, text)
    assert rfork.Settings.resolve() == rfork.Settings.resolve()
    assert set(warnings()) == {f"rfork: {n} is ignored: did you mean RFORK_{m}?" for n, m in misspelt.items()}
    assert len(warnings()) == 3
