"""The official wheels: the newest, unless a test names one. They cannot generate here, so tensors are compared."""

import pytest

from testbed.real_vllm import options
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.forks import Forks, as_on_a_gpu, assert_forked, assert_read_storage, status
from testbed.real_vllm.official_wheel import NEWEST
from testbed.real_vllm.workers import overwrite_what_is_offered

VERSION = {"weights_version": "v1"}


@pytest.fixture
def official(start_official, tmp_path):
    return Forks(start_official, tmp_path / "official")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", "loaded"), ("gptq", "loaded"), ("llama", "processed"), ("tied_with_stored_head", "processed")],
)
def test_a_fork_has_the_default_loaders_tensors(kind, layout, checkpoint, official, expected, tmp_path):
    model, kwargs = (
        checkpoint(kind),
        options.KINDS[kind] | ({"prepare": as_on_a_gpu} if layout == "processed" else {}),
    )
    official.seed(model, VERSION, **kwargs)
    replica = official(without_weights(model, tmp_path / "empty"), VERSION, **kwargs)
    assert_forked(replica, layout)
    assert replica.reports()[0]["identity"]["vllm_version"] == f"{NEWEST}.0"
    assert replica.digests() == expected.official_digests(model, **kwargs)


def test_an_official_wheel_falls_back_to_storage(checkpoint, official, expected):
    official.seed(checkpoint("llama")).rpc(overwrite_what_is_offered)
    replica = official(checkpoint("llama"))
    assert_read_storage(replica, "digest_mismatch")
    assert replica.digests() == expected.official_digests(checkpoint("llama"))


def test_versions_do_not_fork_from_each_other(checkpoint, official, forks):
    forks.seed(checkpoint("llama"))
    replica = official(checkpoint("llama"))
    assert_read_storage(replica, "identity_mismatch")
    assert f"vllm_version is '{NEWEST}.0' here" in replica.reports()[0]["detail"]


def reload_through_the_bound_loader(engine, path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

    config, model = engine.vllm_config, engine.get_model()
    config.model_config.model = path
    with set_current_vllm_config(config):
        get_bound_model_loader(model).reload_model(config, config.model_config, model)


def test_reloading_withdraws(checkpoint, official, expected):
    seed = official.seed(checkpoint("llama"))
    seed.rpc(reload_through_the_bound_loader, str(checkpoint("llama", seed=1)))
    assert seed.rpc(status)[0]["offers"] == []
    assert seed.digests() == expected.official_digests(checkpoint("llama", seed=1))


def load_a_draft_as_the_model_runner_does(engine):
    from vllm.config import set_current_vllm_config
    from vllm.distributed.parallel_state import single_pp_stage
    from vllm.model_executor.model_loader import get_model

    config = engine.vllm_config
    draft = config.speculative_config.draft_model_config
    with set_current_vllm_config(config), single_pp_stage():
        get_model(vllm_config=config, model_config=draft, prefix="draft_model")


def test_the_last_stage_loads_a_draft_alone(checkpoint, official, tmp_path):
    kwargs = options.PP2 | options.speculate(checkpoint("llama", seed=1))
    stages = [
        official(checkpoint("llama"), stage=stage, rendezvous=str(tmp_path / "stages"), **kwargs)
        for stage in (0, 1)
    ]
    stages[1].rpc(load_a_draft_as_the_model_runner_does, timeout=30)
    outcomes = [(r["identity"]["role"], r["source"], r["not_seeding"]) for r in stages[1].reports()]
    assert outcomes == [("draft:draft_model", "storage", None), ("target", "storage", None)]
