"""serve, fork and load from start to close."""

import gc
import json
import logging
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import rfork
from testbed import ROOT
from testbed.processes import PATIENCE, eventually
from testbed.swarm import models
from testbed.swarm.checks import refusal

EXAMPLES = ROOT / "examples"


def from_storage(module):
    models.fill(module, 1)


def blank():
    return models.weights(variant=0)


def test_a_fork_fills_a_real_module_in_place(serve):
    original, replica = (nn.TransformerEncoderLayer(16, 2, 32).eval() for _ in range(2))
    places = [(id(parameter), parameter.data_ptr()) for parameter in replica.parameters()]
    rfork.fork(replica, "m", seeds=[serve(original).url])
    given = torch.randn(3, 16)
    assert torch.equal(replica(given), original(given))
    assert [(id(parameter), parameter.data_ptr()) for parameter in replica.parameters()] == places


def test_a_module_with_no_tensors_forks(serve):
    assert rfork.fork(nn.ReLU(), "m", seeds=serve(nn.ReLU()).url).bytes == 0


def test_each_load_writes_one_report_and_one_log_line(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rfork")
    folder = tmp_path / "new" / "reports"
    with (
        rfork.load(blank(), "m", from_storage, report_dir=folder) as first,
        rfork.load(blank(), "m", pytest.fail, report_dir=folder) as second,
    ):
        written = {
            report["source"]: report for report in map(json.loads, map(Path.read_text, folder.iterdir()))
        }
        assert written == {
            seed.report.source: seed.report.model_dump(mode="json") for seed in (first, second)
        }
    assert written["storage"]["reason"] == "no_seed" and written["storage"]["detail"]
    expected = {"reason": None, "transport": "stream", "layout": "module", "bytes": 2 * models.MIB}
    assert written["peer"].items() >= expected.items()
    assert written["peer"]["seeds"] == {first.url: 2 * models.MIB}
    assert 0 < written["peer"]["phases"]["transfer"] <= written["peer"]["seconds"]
    assert caplog.text.count("source=peer") == 1


def test_a_report_that_cannot_be_written_does_not_fail_the_load(tmp_path, caplog):
    (tmp_path / "file").touch()
    rfork.load(blank(), "m", from_storage, report_dir=tmp_path / "file").close()
    assert "report_dir" in caplog.text


def test_without_fallback_storage_is_not_read(tmp_path):
    with pytest.raises(rfork.ForkError, match="no_seed"):
        rfork.load(blank(), "m", pytest.fail, fallback=False, report_dir=tmp_path)
    assert json.loads(next(tmp_path.glob("*.json")).read_text())["failed"]


def test_a_storage_error_reaches_the_caller_and_leaves_no_claim_behind(tmp_path):
    with pytest.raises(ZeroDivisionError):
        rfork.load(blank(), "m", lambda _: 1 / 0, report_dir=tmp_path)
    assert json.loads(next(tmp_path.glob("*.json")).read_text())["failed"]
    assert refusal(wait_timeout=5).reason == "no_seed"


def test_without_serve_nothing_is_offered():
    with rfork.load(blank(), "m", from_storage, serve=False) as seed:
        assert seed.url is None
        assert refusal().reason == "no_seed"


def test_a_port_in_use_fails_serve_but_not_load(serve):
    serve()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(rfork.ForkError, match="cannot_listen"):
            rfork.serve(blank(), "m", listen_port=port)
        with rfork.load(blank(), "m", pytest.fail, listen_port=port) as seed:
            assert (seed.url, seed.report.not_seeding.reason) == (None, "cannot_listen")


def test_closing_leaves_no_thread_descriptor_or_hold_on_the_weights():
    def cycle():
        modules = blank(), blank()
        with rfork.load(modules[0], "m", from_storage) as first:
            with rfork.load(modules[1], "m", pytest.fail) as second:
                second.close()
            return first, second, [weakref.ref(module.w0.untyped_storage()) for module in modules]

    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    *_seeds, storages = cycle()
    eventually(
        lambda: set(threading.enumerate()) <= threads and psutil.Process().num_fds() <= descriptors, 20
    )
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
    assert refusal().reason == "no_seed"


def test_a_name_is_only_ever_text(serve, caplog):
    caplog.set_level(logging.INFO, "rfork")
    name = 'модель "x"\r\nInjected: 1\x1b[2J'
    assert rfork.fork(blank(), name, seeds=serve(name=name).url).model == name
    assert all(message.isprintable() for message in caplog.messages)


@pytest.mark.parametrize("name", ["", None, "x" * 1025, "caf\udce9"], ids=lambda name: ascii(name)[:12])
def test_a_bad_name_is_a_settings_error(name):
    with pytest.raises(rfork.SettingsError, match="`name`"):
        rfork.serve(blank(), name)


@pytest.mark.slow
def test_the_example_runs():
    command = [sys.executable, EXAMPLES / "python_api.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, check=True).stdout
    assert output.splitlines() == ["first: from storage", "second: from peer", "same output: True"]


def test_a_state_dict_can_be_served():
    original, replica = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval() for _ in range(2))
    with rfork.serve(original.state_dict(), "m"):
        rfork.fork(replica, "m")
        with pytest.raises(rfork.SettingsError, match=r"expected an nn\.Module"):
            rfork.fork(replica.state_dict(), "m")
    assert torch.equal(replica(torch.ones(1, 4)), original(torch.ones(1, 4)))
    with pytest.raises(rfork.SettingsError, match="`step` is not a named tensor"):
        rfork.serve({"step": 3}, "m")
