"""Models and options that only the official wheels have: what must differ, and what must match."""

import json

import pytest

from testbed.cuda_lane import models
from testbed.cuda_lane.cases import CASES, Case
from testbed.cuda_lane.instances import CudaInstance
from testbed.cuda_lane.state import differences, state_of
from testbed.real_vllm.forks import assert_forked, assert_read_storage
from testbed.real_vllm.official_wheel import NEWEST, OLDEST
from testbed.real_vllm.workers import without_pixtrals_image_processor

pytestmark = [pytest.mark.vllm, pytest.mark.full]


@pytest.fixture
def start(_launch):
    return lambda model, version=OLDEST, **options: _launch(
        CudaInstance, model, version=version, capability=90, **options
    )


def unlike(one, other):
    states = (each.call(lambda engine: state_of(engine.get_model())) for each in (one, other))
    return [path for path, *_ in differences(*states)]


def test_the_image_normalisation_counts(forks, start, tmp_path):
    def mistral3(name, mean):
        folder = Case(models.MISTRAL3).write(tmp_path / name)
        normalisation = {"image_mean": [mean] * 3, "image_std": [0.25] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(normalisation))
        return folder

    options = {"prepare": without_pixtrals_image_processor}
    seed = forks.seed(mistral3("seed", 0.5), **options)
    assert_forked(forks(mistral3("same", 0.5), **options), "processed")
    replica = forks(other := mistral3("other", 0.125), **options)
    assert unlike(replica, start(other, **options)) == []
    assert any("input_norm.bias" in path for path in unlike(replica, seed))
    assert "small_files.preprocessor_config.json is" in replica.reports()[0]["detail"]


@pytest.mark.parametrize("layout", ["auto", "loaded"])
def test_an_unused_parameter_on_the_meta_device_does_not_matter(layout, forks, start, tmp_path):
    model, options = Case(models.BLIP2).write(tmp_path / "model"), {"language_model_only": True}
    seed = forks.seed(model, {"layout": layout}, **options)
    assert seed.call(lambda engine: engine.get_model().query_tokens.is_meta)
    replica = forks(model, {"layout": layout}, **options)
    assert_forked(replica, "processed" if layout == "auto" else layout)
    assert unlike(replica, start(model, **options)) == []


def graph_stamp(engine):
    from rfork.protocol.identity import Identity
    from rfork.vllm import agents
    from rfork.vllm.cache_identity import compiled_for

    return compiled_for(Identity(content=None), engine.vllm_config, agents.of(engine.get_model()).models)[0]


@pytest.mark.parametrize("name", ["fp8_online", "fp8_tensor", "gptq", "deepseek_v32"])
def test_a_restart_and_a_fork_may_use_the_first_starts_graphs(name, forks, tmp_path):
    model, options = CASES[name].write(tmp_path / "model"), CASES[name].options | {"version": NEWEST}
    with forks.seed(model, **options) as first:
        stamp = first.call(graph_stamp)
    restarted = forks.seed(model, **options)
    replica = forks(model, **options)
    assert replica.reports()[0]["source"] == "peer"
    assert [restarted.call(graph_stamp), replica.call(graph_stamp)] == [stamp] * 2


def in_an_engram_peer_group():
    """vLLM accepts the option only for models that are too large to build here."""
    from vllm.config.engram import EngramConfig
    from vllm.engine.arg_utils import EngineArgs

    def configure(self, original=EngineArgs.create_engine_config):
        config = original(self)
        config.engram_config = EngramConfig(peer_group_size=2, peer_group_store="store")
        return config

    EngineArgs.create_engine_config = configure


def test_members_of_an_engram_peer_group_do_not_fork_from_each_other(forks, tmp_path):
    model = CASES["llama"].write(tmp_path / "model")
    for _ in range(2):
        member = forks(model, version="0.35", prepare=in_an_engram_peer_group)
        assert_read_storage(member, "unsupported_model")
        assert "Engram peer group" in member.reports()[0]["detail"]
