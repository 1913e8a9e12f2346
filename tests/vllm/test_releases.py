"""Each tested release, through its official wheel, and a newer one that has changed something."""

import os
import shutil

import pytest
import torch

from testbed.cli import lines_with, run
from testbed.real_vllm.forks import Forks, assert_forked, assert_read_storage
from testbed.real_vllm.official_wheel import NEWEST, WHEELS, wheel_environment


def missing_in_each_worker(engine):
    from vllm.v1.worker import cpu_worker, gpu_worker, xpu_worker

    from rfork.vllm.self_check import missing_features

    return [missing_features(w) for w in (gpu_worker.Worker, cpu_worker.CPUWorker, xpu_worker.XPUWorker)]


@pytest.mark.parametrize("version", WHEELS)
def test_a_release_forks_and_its_workers_have_every_feature(version, checkpoint, start_official, tmp_path):
    forks, model = Forks(start_official, tmp_path), checkpoint("llama")
    seed = forks.seed(model, version=version)
    replica = forks(model, version=version)
    assert_forked(replica)
    assert replica.digests() == start_official(model, version=version).digests()
    assert replica.reports()[0]["identity"]["torch_version"] == torch.__version__
    assert seed.call(missing_in_each_worker) == [{}] * 3


def with_a_new_required_argument():
    from vllm.model_executor.model_loader.reload import direct

    record = direct.record_checkpoint_layout
    direct.record_checkpoint_layout = lambda model, *, strict: record(model)
    direct.direct_reload_enabled = lambda: False


def test_a_changed_signature_leads_to_storage(checkpoint, start_official, expected, tmp_path):
    forks, model = Forks(start_official, tmp_path), checkpoint("llama")
    forks.seed(model)
    replica = forks(model, prepare=with_a_new_required_argument)
    assert_read_storage(replica, "unsupported_vllm")
    assert "has changed the parameters of vllm.model_executor" in replica.reports()[0]["detail"]
    assert replica.digests() == expected.official_digests(model)


@pytest.fixture
def newer_release(tmp_path):
    """The newest wheel's Python files, under a version that rfork has not been tested with."""
    (site := tmp_path / "site").mkdir()
    shutil.copytree(WHEELS[NEWEST] / "vllm", site / "vllm", copy_function=os.symlink)
    (site / "vllm-0.99.0.dist-info").mkdir()
    (site / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    return site


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.unlink()
    file.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (None, "note vLLM 0.99.0 is untested, but has all that forking relies on"),
        (
            ("model_executor/model_loader/utils.py", "target_device: torch.device\n)", "where\n)"),
            "FAIL vLLM 0.99.0 is untested, and replicas will read storage: ",
        ),
        (
            ("v1/worker/gpu_worker.py", "    def sleep(", "    def nap_weights(self): ...\n    def sleep("),
            "FAIL vLLM replicas will do without seeding: ",
        ),
    ],
    ids=["unchanged", "a signature", "a worker's method"],
)
def test_the_doctor_says_whether_a_newer_release_forks(newer_release, change, finding):
    if change:
        edit(newer_release / "vllm" / change[0], *change[1:])
    env = wheel_environment(NEWEST) | {"PYTHONPATH": str(newer_release), "VLLM_TARGET_DEVICE": "cpu"}
    done = run("doctor", "--no-transfers", env=env)
    assert lines_with(done, finding), done.output
    assert done.returncode == bool(change)
