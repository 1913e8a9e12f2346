"""`VLLM_USE_MODELSCOPE=1`. Only the download is ModelScope's here, and it is a stand-in."""

import os
import shutil
import sys
import types
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm.forks import assert_forked, assert_read_storage


def from_modelscope(repository, cache, prepare):
    from vllm.v1.worker.cpu_worker import CPUWorker

    def snapshot_download(model_id, ignore_file_pattern=None, **_):
        Path(cache, model_id).mkdir(parents=True, exist_ok=True)
        for file in repository.iterdir():
            target = Path(cache, model_id, file.name)
            if not (target.exists() or any(fnmatch(file.name, each) for each in ignore_file_pattern or ())):
                shutil.copyfile(file, target)
        return str(cache / model_id)

    def load_model(self, *args, original=CPUWorker.load_model, **kwargs):
        os.environ["VLLM_USE_MODELSCOPE"] = "1"
        original(self, *args, **kwargs)

    prepare()
    sys.modules["modelscope.hub.snapshot_download"] = types.SimpleNamespace(
        snapshot_download=snapshot_download
    )
    CPUWorker.load_model = load_model


def test_the_remedy_is_true_and_the_hubs_namesake_is_not_taken(checkpoint, forks, expected, tmp_path):
    model, version = checkpoint("llama", seed=1), {"weights_version": "v1"}
    with running_hub(checkpoint("llama")) as hub:

        def start(name, settings=None):
            options = at_the_hub(hub.env(tmp_path / name))
            options["prepare"] = partial(
                from_modelscope, model, tmp_path / name / "scope", options["prepare"]
            )
            return forks(MODEL, settings, **options)

        forks.seed(MODEL, **at_the_hub(hub.env(tmp_path / "namesake")))
        plain = start("plain")
        assert plain.answers() == expected.answers(model)
        assert_read_storage(plain, "no_identity")
        assert "on ModelScope" in plain.output and "set the same `weights_version`" in plain.output

        assert_read_storage(start("seed", version), "identity_mismatch")
        replica = start("replica", version)
        assert_forked(replica)
        assert replica.answers() == expected.answers(model)
        assert list((tmp_path / "replica").rglob("*.safetensors")) == []
