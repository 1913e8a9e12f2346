"""Replicas that load from rfork-seed."""

import pytest
from huggingface_hub import snapshot_download

from testbed.processes import eventually
from testbed.real_vllm import options, quirks, workers
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked
from testbed.warm_seed.processes import running_seed

VERSION = {"weights_version": "v1"}


@pytest.fixture
def warm_seed(host_tmpdir):
    return lambda *arguments: running_seed(*arguments, env={"TMPDIR": str(host_tmpdir)})


def test_one_checkpoint_seed_serves_any_parallel_size_and_model(
    checkpoint, forks, expected, warm_seed, tmp_path
):
    cases = [
        ("sharded", {}),
        ("sharded", options.TP2),
        ("gptq", options.BFLOAT16),
        ("tied_with_stored_head", {}),
    ]
    with warm_seed(*{checkpoint(kind) for kind, _ in cases}, "--weights-version=v1"):
        for number, (kind, kwargs) in enumerate(cases):
            replica = forks(without_weights(checkpoint(kind), tmp_path / str(number)), VERSION, **kwargs)
            assert_forked(replica, "checkpoint", count=kwargs.get("tensor_parallel_size", 1))
            assert replica.answers() == expected.answers(checkpoint(kind), **kwargs)
        # These replicas are seeds now, and a live seed is preferred.
        assert_forked(forks(checkpoint("sharded"), VERSION), "loaded")


def test_a_real_model_with_no_weight_files(public_model, forks, expected, warm_seed, tmp_path):
    model = public_model("distilbert/distilgpt2")
    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt"])
    with warm_seed(model, "--weights-version=v1"):
        replica = forks(without_weights(folder, tmp_path / "empty"), VERSION)
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(model)


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [("llama", options.PP2), ("moe", options.EP2 | {"enable_ep_weight_filter": True})],
    ids=["pp", "ep"],
)
def test_a_rank_skips_what_it_does_not_need(kind, kwargs, checkpoint, forks, expected, warm_seed):
    kwargs = kwargs | {"prepare": workers.without_onednn}
    with warm_seed(checkpoint(kind)) as seed:
        replica = forks(checkpoint(kind), **kwargs)
        assert_forked(replica, "checkpoint", count=2)
        assert all(report["bytes"] < seed.offers()[0].bytes for report in replica.reports())
    assert replica.digests() == expected.digests(checkpoint(kind), **kwargs)


def test_a_model_that_no_layout_fits_forks_from_a_checkpoint_seed(checkpoint, forks, expected, warm_seed):
    prepare = quirks.with_quirk(quirks.loading_adds_a_tensor, "loaded")
    with warm_seed(checkpoint("llama")):
        replica = forks(checkpoint("llama"), prepare=prepare)
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(checkpoint("llama"), prepare=prepare)


def test_storage_supplies_the_rest_when_the_checkpoint_seed_dies(checkpoint, forks, expected, warm_seed):
    model = checkpoint("llama_135m")
    with warm_seed(model, "--max-rate=40MB"):
        replica = forks(model)
        eventually(lambda: replica.output.count("rfork: forking") > 1, 60)
    [report] = replica.reports()
    assert report["source"] == "storage"
    assert sum(report["seeds"].values()) > 100 << 20
    assert replica.answers() == expected.answers(model)


@pytest.mark.parametrize(
    ("layout", "kwargs"),
    [("loaded", options.TP2), ("processed", {"prepare": as_on_a_gpu})],
    ids=["tp2", "processed"],
)
def test_scale_to_zero_and_back_through_a_mirror(layout, kwargs, checkpoint, forks, warm_seed, tmp_path):
    ranks = kwargs.get("tensor_parallel_size", 1)
    with warm_seed("--mirror") as mirror:
        last = forks.seed(checkpoint("llama"), VERSION, **kwargs)
        answers = last.answers()
        eventually(lambda: len(mirror.offers()) == ranks, 60)
        last.close()
        replica = forks(without_weights(checkpoint("llama"), tmp_path / "empty"), VERSION, **kwargs)
        assert_forked(replica, layout, count=ranks)
    assert replica.answers() == answers
