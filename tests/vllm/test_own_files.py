"""A file that a model's own code reads is in its identity, however and wherever it is read."""

import re
import shutil
import sys
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_model

from rfork.vllm.versions import MODELS_THAT_READ_FILES, TESTED_VERSIONS
from testbed.real_vllm import plugins
from testbed.real_vllm.checkpoints import HIDDEN
from testbed.real_vllm.forks import assert_forked
from testbed.real_vllm.processes import VllmError
from testbed.warm_seed.processes import running_seed

# A model class from a plugin. It overwrites its last norm, so a fork that misses the file has the seed's.
MODEL = """
import os
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_model
from vllm import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM


def with_load_model(path):
    load_model(norm := torch.nn.RMSNorm({hidden}), path)
    return norm.weight.data


class Normed(LlamaForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.norm_values = self.read_norm() if {in_constructor} else None

    def read_norm(self):
        path = os.path.join(self.config.name_or_path, "{file}")
        return torch.as_tensor({read}).float().clone()

    def load_weights(self, weights):
        loaded = super().load_weights(weights)
        self.model.norm.weight.data.copy_(self.norm_values if {in_constructor} else self.read_norm())
        return loaded


def register():
    ModelRegistry.register_model("LlamaForCausalLM", Normed)
"""


def norm_module(values):
    norm = torch.nn.RMSNorm(HIDDEN, eps=0.1)
    norm.weight.data = values
    return norm


def as_text(values, path):
    numpy.savetxt(path, values.numpy())


def as_bytes(values, path):
    values.numpy().tofile(path)


READERS = {
    "Path.open": ("[float(line) for line in Path(path).open()]", as_text),
    "loadtxt": ("numpy.loadtxt(path)", as_text),
    "memmap": ("numpy.memmap(path, 'float32', 'c')", as_bytes),
    "from_file": (f"torch.from_file(path, size={HIDDEN}, dtype=torch.float32)", as_bytes),
    "jit.load": (
        "torch.jit.load(path).weight.data",
        lambda values, path: torch.jit.save(torch.jit.script(norm_module(values)), path),
    ),
    "load_model": ("with_load_model(path)", lambda values, path: save_model(norm_module(values), str(path))),
}


def last_norm(worker):
    return worker.get_model().model.norm.weight[0].item()


@pytest.fixture
def deploy(reader, checkpoint, forks, tmp_path):
    """`deploy(name, value)` starts a replica on its own copy of the model, whose file holds that value."""
    read, write = READERS[reader]

    def deploy(name, value, *, is_outside=False, in_constructor=False):
        file = "../norm.data" if is_outside else "norm.data"
        source = MODEL.format(read=read, file=file, hidden=HIDDEN, in_constructor=in_constructor)
        site = plugins.install(tmp_path / "site", "normed", source)
        model = shutil.copytree(checkpoint("llama"), tmp_path / name / "model")
        write(torch.full((HIDDEN,), value), model / file)
        replica = forks(model, prepare=plugins.with_site(site))
        assert replica.rpc(last_norm) == [value]
        return replica

    return deploy


@pytest.mark.parametrize("reader", READERS)
def test_a_file_in_the_models_directory_counts(deploy):
    deploy("seed", 1.0)
    assert_forked(deploy("same", 1.0))
    assert "small_files.norm.data is" in deploy("other", 2.0).reports()[0]["detail"]


@pytest.mark.parametrize("reader", READERS)
def test_a_load_that_reads_a_file_elsewhere_is_not_offered(deploy):
    why = deploy("seed", 1.0, is_outside=True).reports()[0]["not_seeding"]
    deploy("other", 2.0, is_outside=True)
    assert "norm.data while it loaded" in why["detail"]


@pytest.mark.parametrize("reader", ["loadtxt", "from_file"])
def test_a_file_that_the_constructor_reads_elsewhere_counts(deploy):
    options = {"is_outside": True, "in_constructor": True}
    deploy("seed", 1.0, **options)
    assert_forked(deploy("same", 1.0, **options))
    assert "files_read is" in deploy("other", 2.0, **options).reports()[0]["detail"]


OPTIONAL_HEAD = """
import os

import torch
from vllm import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM


class Normed(LlamaForCausalLM):
    def load_weights(self, weights):
        loaded = super().load_weights(weights)
        if os.path.exists(path := os.path.join(self.config.name_or_path, "norm.pt")):
            self.model.norm.weight.data.copy_(torch.load(path))
        return loaded


def register():
    ModelRegistry.register_model("LlamaForCausalLM", Normed)
"""


def test_a_model_that_looks_for_weights_itself_is_fed_only_where_it_has_its_files(
    checkpoint, forks, host_tmpdir, tmp_path
):
    prepare = plugins.with_site(plugins.install(tmp_path / "site", "optional", OPTIONAL_HEAD))
    model, version = shutil.copytree(checkpoint("llama"), tmp_path / "model"), {"weights_version": "v1"}
    torch.save(torch.full((HIDDEN,), 3.0), model / "norm.pt")
    empty = shutil.copytree(model, tmp_path / "empty", ignore=shutil.ignore_patterns("*.pt", "*.safetensors"))
    with running_seed(model, "--weights-version=v1", env={"TMPDIR": str(host_tmpdir)}):
        with pytest.raises(VllmError, match=r"looks for .*norm\.pt itself"):
            forks(empty, version, prepare=prepare).wait_ready()
        replica = forks(model, version, prepare=prepare)
        assert_forked(replica, "checkpoint")
        assert replica.rpc(last_norm) == [3.0]


READS_WEIGHTS = re.compile(
    r"\b(get_hf_file_bytes|hf_hub_download|snapshot_download|download_weights_from_hf|load_file|safe_open|fromfile"
    r"|(torch|np|numpy)\.load|\w*Model\w*\.from_pretrained)\("
)
# Dense modules are side files, and the other two are a loader and a command that no model calls.
NOT_MODELS = {"adapters", "gguf_nvfp4", "expert_placement_plan"}


def test_every_model_of_a_tested_release_that_opens_weight_files_is_listed():
    releases = [Path(sys.prefix, "official-vllm", version, "vllm") for version in TESTED_VERSIONS]
    sources = (
        path
        for root in releases
        for part in ("models", "model_executor/models")
        for path in (root / part).rglob("*.py")
    )
    readers = {path.stem for path in sources if READS_WEIGHTS.search(path.read_text())}
    assert readers - NOT_MODELS == set(MODELS_THAT_READ_FILES)
