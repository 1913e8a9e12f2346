"""A fork gives exactly the default loader's tokens and log-probabilities."""

import pytest

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.processes import eventually
from testbed.real_vllm import options, workers
from testbed.real_vllm.checkpoints import without_weights
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked, assert_read_storage

VERSION = {"weights_version": "v1"}
LAYOUTS = {"loaded": {}, "processed": {"prepare": as_on_a_gpu}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.mark.parametrize("kind", options.KINDS)
def test_replica_with_no_weight_files_equals_storage(kind, checkpoint, forks, expected, tmp_path):
    model, kwargs = checkpoint(kind), options.KINDS[kind]
    seed = forks.seed(model, VERSION, **kwargs)
    replica = forks(without_weights(model, tmp_path / "empty"), VERSION, **kwargs)
    assert_forked(replica)
    assert replica.answers() == seed.answers() == expected.answers(model, **kwargs)


@pytest.mark.parametrize("kind", ["llama", "tied", "tied_with_stored_head"])
def test_processed_layout_equals_storage_and_retains_nothing(kind, checkpoint, forks, expected):
    model = checkpoint(kind)
    first = forks.seed(model, prepare=as_on_a_gpu)
    second = forks(model, prepare=as_on_a_gpu)
    assert_forked(second, "processed")
    assert [instance.reports()[0]["retained_bytes"] for instance in (first, second)] == [0, 0]
    first.close()
    third = forks(model, prepare=as_on_a_gpu)
    assert_forked(third, "processed")
    assert third.answers() == second.answers() == expected.answers(model, prepare=workers.without_onednn)


@pytest.mark.parametrize("kind", ["gptq", "w8a8", "moe", "mla"])
def test_each_kind_forks_in_the_layout_that_its_kernels_allow(kind, checkpoint, forks, expected):
    model, kwargs = checkpoint(kind), options.KINDS[kind]
    seed = forks.seed(model, prepare=as_on_a_gpu, **kwargs)
    replica = forks(model, prepare=as_on_a_gpu, **kwargs)
    assert_forked(replica, seed.reports()[0]["layout"])
    assert replica.answers() == expected.answers(model, prepare=workers.without_onednn, **kwargs)


def head_is_the_embedding(worker):
    model = worker.get_model()
    return model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()


@each_layout
def test_a_head_that_the_checkpoint_stores_is_tied_again_and_not_retained(layout, checkpoint, forks):
    kwargs = {"prepare": workers.without_onednn} | LAYOUTS[layout]
    forks.seed(checkpoint("tied_with_stored_head"), **kwargs)
    replica = forks(checkpoint("tied_with_stored_head"), **kwargs)
    assert_forked(replica, layout)
    assert replica.rpc(head_is_the_embedding) == [True]
    assert replica.reports()[0]["retained_bytes"] == 0


@pytest.mark.parametrize(
    ("transport", "env"),
    [("mooncake", {}), ("nixl", {}), ("nixl", {"UCX_TLS": "tcp", "RFORK_INSECURE": "true"})],
    ids=["mooncake", "nixl", "nixl-tcp"],
)
def test_third_forks_from_second_over_an_engine(transport, env, checkpoint, forks, expected, tmp_path):
    model, settings = checkpoint("llama"), VERSION | {"transport": transport}
    empty = without_weights(model, tmp_path / "empty")
    first = forks.seed(model, settings, env=env)
    assert_forked(forks(empty, settings, env=env))
    first.close()
    third = forks(empty, settings, env=env)
    assert_forked(third)
    assert third.reports()[0]["transport"] == transport
    assert third.answers() == expected.answers(model)


@each_layout
def test_tensor_parallel_ranks_fork_their_own_shards(layout, checkpoint, forks, expected):
    model, kwargs = checkpoint("llama"), options.TP2 | LAYOUTS[layout]
    forks.seed(model, **kwargs)
    replica = forks(model, **kwargs)
    assert_forked(replica, layout, count=2)
    assert replica.answers() == expected.answers(model, **kwargs)


@pytest.mark.parametrize(
    ("kind", "parallel"), [("llama", options.PP2), ("moe", options.EP2)], ids=["pp", "ep"]
)
def test_pipeline_and_expert_shards_are_equal_tensor_by_tensor(kind, parallel, checkpoint, forks, expected):
    model, kwargs = checkpoint(kind), parallel | {"prepare": workers.without_onednn}
    forks.seed(model, **kwargs)
    replica = forks(model, **kwargs)
    assert_forked(replica, count=2)
    first, second = replica.digests()
    assert first != second
    assert [first, second] == expected.digests(model, **kwargs)


@each_layout
@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_target_and_draft_each_fork_their_own(method, layout, checkpoint, forks, expected):
    model = checkpoint("llama")
    draft = checkpoint("llama", seed=1) if method == "draft_model" else checkpoint("eagle")
    kwargs = options.speculate(draft, method) | {"prepare": workers.without_onednn} | LAYOUTS[layout]
    forks.seed(model, **kwargs)
    replica = forks(model, **kwargs)
    assert_forked(replica, layout, count=2)
    assert [report["not_seeding"] for report in replica.reports()] == [None, None]
    assert replica.digests(draft=True) == expected.digests(model, draft=True, **kwargs)
    assert replica.answers() == expected.answers(model, **kwargs)


@each_layout
def test_a_lora_adapter_works_on_top_of_a_fork(layout, checkpoint, forks, expected):
    model, adapter, kwargs = checkpoint("llama"), checkpoint("lora"), options.LORA | LAYOUTS[layout]
    seed = forks.seed(model, **kwargs)
    adapted = seed.answers(lora=adapter)
    replica = forks(model, **kwargs)
    assert_forked(replica, layout)
    assert replica.answers() != adapted
    assert replica.answers(lora=adapter) == adapted == expected.answers(model, lora=adapter, **kwargs)


def test_a_real_embedding_model(public_model, forks, expected):
    model = public_model("sentence-transformers/all-MiniLM-L6-v2")
    forks.seed(model, **options.EMBEDDING)
    replica = forks(model, **options.EMBEDDING)
    assert_forked(replica)
    assert replica.embed() == expected.embed(model, **options.EMBEDDING)


def test_a_hub_model_forks_and_downloads_no_weights(checkpoint, forks, expected, tmp_path):
    downloads = tmp_path / "downloads"
    with running_hub(checkpoint("llama")) as hub:
        kwargs = at_the_hub(hub.env(tmp_path / "home")) | options.EMBEDDING
        forks.seed(MODEL, **kwargs)
        replica = forks(MODEL, download_dir=str(downloads), **kwargs)
        assert_forked(replica)
        assert replica.embed() == expected.embed(checkpoint("llama"), **options.EMBEDDING)
        assert not list(downloads.rglob("*.safetensors"))

        # The same folder does fill when storage is read.
        reader = forks(MODEL, {"weights_version": "2"}, download_dir=str(downloads), **kwargs)
        assert_read_storage(reader, "identity_mismatch")
        eventually(lambda: list(downloads.rglob("*.safetensors")), 60)
