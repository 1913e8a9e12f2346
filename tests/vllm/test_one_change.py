"""Beside a seed whose weights and graph fork, one input changes at a time. Each result is that of a fresh start.

The model stays at one path, as a mounted volume does, so that vLLM's own key tells as little as it can.
"""

import json
import re
import shutil
from contextlib import contextmanager

import pytest

from testbed.real_vllm import checkpoints, plugins, workers
from testbed.real_vllm.pods import Pods
from testbed.real_vllm.processes import VllmError

pytestmark = pytest.mark.timeout(600)

SMALL_FILES = {
    "generation_config.json": {"eos_token_id": 7},
    "tokenizer_config.json": {"eos_token": "t7"},
    "tokenizer.json": {"normalizer": {"type": "Lowercase"}},
}
CONFIG_KEYS = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "float16",
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "rms_norm_eps": 0.5,
    "tie_word_embeddings": True,
    "bos_token_id": 3,
    "eos_token_id": 7,
    # The config leaves these at their defaults.
    "rope_theta": 50.0,
    "logit_scale": 2.0,
}
OPTIONS = {
    "dtype": "float16",
    "hf_overrides": {"rms_norm_eps": 0.5},
    "enable_prompt_embeds": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "block_size": 64,
    "compilation_config": {"custom_ops": ["none", "+rotary_embedding"]},
}


class Deployment:
    """A model, a directory of plugins, and a seed that has compiled them."""

    def __init__(self, pods, model, site):
        self.pods, self.model, self.site = pods, model, site
        self._options = {"prepare": plugins.with_site(site, workers.traced_only), "dtype": "auto"}
        self.answers = pods(model, **self._options).answers()
        assert self.sources() == ("peer", "peer")

    def sources(self, **options):
        """Where the weights and the graph of a replica come from that answers as the seed does."""
        with self._replica(**options) as replica:
            assert replica.answers() == self.answers
            [report] = replica.reports()
            return report["source"], report["caches"]["compiled"]["source"]

    def result(self, **options):
        """That of a new replica, once it has been found equal to that of vLLM's default loader on an empty disk."""
        home, options = self.pods.new_home(), self._options | options
        with (
            self._replica(**options) as replica,
            self.pods.with_default_loader(self.model, home, **options) as fresh,
        ):
            result = _result(replica)
            assert result == _result(fresh)
            return result

    @contextmanager
    def restored(self, backup):
        """Undo what is done to the files inside."""
        for folder in (self.model, self.site):
            shutil.copytree(folder, backup / folder.name)
        yield self
        for folder in (self.model, self.site):
            shutil.rmtree(folder)
            shutil.copytree(backup / folder.name, folder)

    def _replica(self, **options):
        return self.pods(self.model, {"serve": False}, **self._options | options)


def _result(instance):
    """Its answers, or the kind of error with which it does not start."""
    try:
        return instance.answers()
    except VllmError as error:
        return re.findall(r"^[\w.]+Error\b", str(error).partition("--- ")[0], re.MULTILINE)[-1]


def update(file, values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def deploy(tmp_path_factory, prepare):
    folder = tmp_path_factory.mktemp("deployment")
    model, site = checkpoints.llama(folder / "model"), folder / "site"
    (model / "generation_config.json").write_text("{}")
    site.mkdir()
    prepare(model, site)
    with Pods() as pods:
        yield Deployment(pods, model, site)


def add_steering(model, site):
    (model / "steering.json").write_text('{"gain": 1.25}')
    plugins.install(site, "steering", plugins.STEERING, {"gain.txt": "0.75"})


@pytest.fixture(scope="module")
def _plain(tmp_path_factory):
    yield from deploy(tmp_path_factory, lambda *_: None)


@pytest.fixture(scope="module")
def _steered(tmp_path_factory):
    yield from deploy(tmp_path_factory, add_steering)


@pytest.fixture
def plain(_plain, tmp_path):
    with _plain.restored(tmp_path) as deployment:
        yield deployment


@pytest.fixture
def steered(_steered, tmp_path):
    with _steered.restored(tmp_path) as deployment:
        yield deployment


def test_the_mutation_cases_cover_every_small_file_and_config_key(plain):
    assert {path.name for path in plain.model.iterdir()} == {*SMALL_FILES, "config.json", "model.safetensors"}
    assert json.loads((plain.model / "config.json").read_text()).keys() <= CONFIG_KEYS.keys()


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_changed_small_file_prevents_a_fork(plain, name):
    update(plain.model / name, SMALL_FILES[name])
    assert plain.result() == plain.answers


@pytest.mark.parametrize("key", CONFIG_KEYS)
def test_a_changed_config_key_prevents_a_fork(plain, key):
    update(plain.model / "config.json", {key: CONFIG_KEYS[key]})
    is_harmless = key in (
        "architectures",
        "model_type",
        "max_position_embeddings",
        "tie_word_embeddings",  # vLLM keeps a head that the checkpoint has.
        "bos_token_id",
        "eos_token_id",
    )
    assert (plain.result() == plain.answers) == is_harmless


@pytest.mark.parametrize("name", OPTIONS)
def test_a_changed_engine_option_prevents_a_fork(plain, name):
    result = plain.result(**{name: OPTIONS[name]})
    assert isinstance(result, list)
    assert result != plain.answers or name not in ("dtype", "hf_overrides")


def test_a_new_plugin_prevents_a_fork(plain):
    plugins.install(plain.site, "activation", plugins.ACTIVATION)
    assert plain.result() != plain.answers


def test_saving_the_model_again_changes_nothing(plain):
    from transformers import AutoConfig

    AutoConfig.from_pretrained(plain.model).save_pretrained(plain.model)
    for name in SMALL_FILES:
        file = plain.model / name
        file.write_text(json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True), newline="\r\n")
    for name in ("README.md", ".gitattributes", "training_args.bin"):
        (plain.model / name).write_text("new")
    assert plain.sources(served_model_name="another") == ("peer", "peer")


def replace(file, old, new):
    file.write_text(file.read_text().replace(old, new))


STEERING_CHANGES = {
    "source": lambda at: replace(at.site / "steering/__init__.py", "GAIN = 1.5", "GAIN = 2.5"),
    "data": lambda at: replace(at.site / "steering/gain.txt", "0.75", "0.25"),
    "side_file": lambda at: update(at.model / "steering.json", {"gain": 3}),
    "removal": lambda at: shutil.rmtree(at.site / "steering-1.0.dist-info"),
    "variable": lambda _: {"env": {"STEERING_GAIN": "2"}},
    "additional_config": lambda _: {"additional_config": {"gain": 2}},
}


@pytest.mark.parametrize("name", STEERING_CHANGES)
def test_a_changed_input_of_a_plugin_prevents_a_fork(steered, name):
    result = steered.result(**STEERING_CHANGES[name](steered) or {})
    assert isinstance(result, list)
    assert result != steered.answers


def test_the_same_plugin_at_another_path_changes_nothing(steered, tmp_path):
    elsewhere = shutil.copytree(steered.site, tmp_path / "elsewhere")
    assert steered.sources(prepare=plugins.with_site(elsewhere, workers.traced_only)) == ("peer", "peer")
