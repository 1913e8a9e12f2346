import json
import resource
import socket

import pytest
import torch
import trustme

import rfork
from rfork.cli.doctor import engines, network
from rfork.cli.doctor.finding import Level
from rfork.settings import Settings
from rfork.transfer.backends import ENGINES, is_installed
from testbed.cli import get, lines_with, model, run
from testbed.planner.processes import running_planner
from testbed.processes import free_port


def examine(*flags, env=None):
    return run("doctor", "--no-transfers", *flags, env=env)


def failures(done):
    """Also checks that each failure has its fix, and that the exit status tells."""
    lines = lines_with(done)
    failed = [number for number, line in enumerate(lines) if line.startswith("FAIL")]
    assert all(lines[number + 1].startswith("Fix: ") for number in failed)
    assert done.returncode == (1 if failed else 0)
    return [lines[number] for number in failed]


def with_distribution(folder, name, version):
    """An environment in which this distribution comes first."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.full
def test_a_healthy_host_forks_on_every_transport_and_tells_no_planner(keep):
    planner = keep(running_planner())
    done = run("doctor", env={"RFORK_PLANNER": planner.url})
    assert failures(done) == []
    for transport in filter(is_installed, ("stream", *ENGINES)):
        path = "shared_memory" if transport == "nixl" else "tcp"
        words = f"ok transfer {transport} on cpu: 256.00 MiB verified, by {transport} over {path} at"
        assert lines_with(done, words, "iB/s")
    assert lines_with(done, "ok vLLM") and lines_with(done, "ok plugin")
    assert "heartbeat" not in get(f"{planner.url}/metrics").text


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "stall_timeout", "finding"),
    [
        (
            "raise ImportError('libfoo.so.1: cannot open')",
            10,
            "transport_unavailable: Mooncake does not import (libfoo",
        ),
        (
            "import os; os.write(2, b'bad news'); os.kill(os.getpid(), 9)",
            10,
            "(Killed). Its last output: bad news",
        ),
        ("import time; time.sleep(600)", 0.3, "did not end within 2.7 s"),
    ],
    ids=["no library", "crash", "hang"],
)
def test_a_broken_engine_is_a_finding(tmp_path, engine, stall_timeout, finding):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").touch()
    (tmp_path / "mooncake/engine.py").write_text(engine)
    flags = ["--transport", "mooncake", "--stall-timeout", stall_timeout]
    (failure,) = failures(run("doctor", *flags, env={"PYTHONPATH": str(tmp_path)}))
    assert finding in failure


@pytest.mark.full
def test_the_doctors_trial_transfer_runs_over_tls(tls, tmp_path):
    trustme.CA().cert_pem.write_to_path(tls["tls_ca"])
    config = json.dumps({"transport": "stream"} | {key: str(path) for key, path in tls.items()})
    (failure,) = failures(run("doctor", "--model-loader-extra-config", config))
    assert "TLS certificate is not trusted" in failure


@pytest.mark.parametrize(("allowed", "hidden"), [("", True), ("other, rfork", True), ("other,rfork", False)])
def test_vllm_plugins_may_hide_the_loader(allowed, hidden):
    found = failures(examine(env={"VLLM_PLUGINS": allowed}))
    assert ["hides rfork" in failure for failure in found] == [True] * hidden


def test_a_missing_entry_point_fails(tmp_path):
    (failure,) = failures(examine(env=with_distribution(tmp_path, "rfork", "0.1.0")))
    assert "no entry point" in failure


def test_an_untested_vllm_that_does_not_import_fails(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcuda.so.1: cannot open')")
    (failure,) = failures(examine(env=with_distribution(tmp_path, "vllm", "0.320.1")))
    assert "0.320.1 is untested, and cannot be checked: ImportError: libcuda.so.1" in failure


def test_two_mooncake_wheels_fail(tmp_path):
    (failure,) = failures(examine(env=with_distribution(tmp_path, "mooncake-transfer-engine", "0.3.13")))
    assert "overwrite each other" in failure


@pytest.mark.full
def test_the_doctor_reads_a_named_peer_with_the_token(serve, token_file):
    seed = serve({"large": torch.ones(260 << 18), "next": torch.ones(8)}, token_file=token_file)
    done = run("doctor", "--peer", seed.url.removeprefix("http://"), "--token-file", token_file)
    assert failures(done) == []
    (line,) = lines_with(done, "ok transfer")
    assert f"auto from {seed.url}: 256.00 MiB verified, by stream over tcp at" in line
    (failure,) = failures(run("doctor", "--peer", seed.url))
    assert "unauthorized" in failure
    (failure,) = failures(examine("--peer", "no-port"))
    assert "bad --peer: the port is missing" in failure


def test_the_doctor_lets_the_trial_transfer_judge_expandable_segments():
    allocator = "max_split_size_mb:64,expandable_segments:True"
    done = examine("--transport", "nixl", env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert failures(done) == [] and lines_with(done, "note allocator PYTORCH_CUDA_ALLOC_CONF")


def test_the_doctor_fails_when_nics_matches_no_rdma_device():
    (failure,) = failures(examine("--nics", "no_such_0"))
    assert "`nics` leaves no device" in failure


@pytest.mark.parametrize(
    ("transport", "installed", "devices", "failing"),
    [
        ("auto", False, [], []),
        ("auto", False, ["mlx5_0"], []),
        ("nixl", False, [], ["nixl"]),
        ("auto", True, [], []),
        ("auto", True, ["mlx5_0"], ["memlock"]),
        ("stream", True, ["mlx5_0"], []),
    ],
)
def test_a_missing_transfer_engine_fails_the_doctor_only_if_the_settings_need_it(
    monkeypatch, transport, installed, devices, failing
):
    monkeypatch.setattr(engines, "is_installed", lambda _: installed)
    monkeypatch.setattr(engines, "rdma_devices", lambda _: devices)
    monkeypatch.setattr(engines, "_may_lock_any_amount", lambda: False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    findings = engines.check(Settings.resolve({"transport": transport}))
    assert [finding.subject for finding in findings if finding.level is Level.FAIL] == failing


def test_a_bad_setting_fails_and_a_misspelt_variable_is_a_note():
    (failure,) = failures(examine("--model-loader-extra-config", '{"seed": "x"}'))
    assert "did you mean `seeds`" in failure
    done = examine(env={"RFORK_PLANER": "x", "RFORK_PLANNER_PORT": "tcp://127.0.0.1:1223"})
    assert failures(done) == [] and lines_with(done, "note", "is ignored") == [
        "note settings RFORK_PLANER is ignored"
    ]


def test_a_report_folder_that_cannot_be_made_fails(token_file):
    (failure,) = failures(examine(env={"RFORK_REPORT_DIR": str(token_file / "reports")}))
    assert "report_dir cannot write" in failure


def test_listening_widely_with_no_token_fails():
    (failure,) = failures(examine(env={"RFORK_HOST": "127.0.0.1", "RFORK_BIND_HOST": "0.0.0.0"}))
    assert "without a token" in failure


def test_a_busy_port_fails_unless_our_own_seed_has_it(keep):
    stranger = keep(socket.create_server(("127.0.0.1", 0)))
    (failure,) = failures(examine("--listen-port", stranger.getsockname()[1]))
    assert "already in use" in failure
    assert failures(examine("--listen-port", keep(rfork.serve(model(), "m")).url.rpartition(":")[2])) == []


def test_advertising_loopback_to_other_hosts_fails():
    finding = next(network.check(Settings.resolve({"host": "127.0.0.1", "seeds": "elsewhere.invalid:1"})))
    assert finding.level is Level.FAIL and "other hosts cannot reach" in finding.text


@pytest.mark.full
def test_the_doctor_tries_each_seed_and_each_planner_with_the_token(keep, token_file):
    planner = keep(running_planner("--token-file", token_file))
    seed = keep(rfork.serve(model(), "m", token_file=token_file))
    peers = ["--seeds", seed.url, "--planner", planner.url]
    assert failures(examine(*peers, "--token-file", token_file)) == []
    assert ["unauthorized" in f for f in failures(examine(*peers, env={"RFORK_TOKEN": "wrong"}))] == [
        True
    ] * 2

    dead = f"127.0.0.1:{free_port()}"
    done = examine("--planner", f"{planner.url},{dead}", "--seeds", dead, "--token-file", token_file)
    assert [failure.split()[1] for failure in failures(done)] == ["discovery", "seed"]


def test_a_pod_that_does_not_listen_yet_is_a_note():
    done = examine("--seeds", f"dns://127.0.0.1:{free_port()}")
    assert failures(done) == [] and lines_with(done, "note seed", "unreachable")
