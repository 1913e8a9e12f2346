"""A seed is withdrawn before its weights change, and offered again only when they are known to match."""

import pytest
import torch

from testbed.real_vllm import workers
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked, assert_read_storage, status
from testbed.transfer import recording

LAYOUTS = {"loaded": {"prepare": workers.without_onednn}, "processed": {"prepare": as_on_a_gpu}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def offers(instance):
    return instance.rpc(status)[0]["offers"]


def reload_and_watch(worker, path):
    """The number of offers at the moment when the first new tensor is loaded."""
    model, seen = worker.get_model(), []
    load_weights = model.load_weights
    model.load_weights = lambda weights: (seen.append(len(status(worker)["offers"])), load_weights(weights))[
        1
    ]
    worker.reload_weights(weights_path=path)
    return seen


@each_layout
def test_reloading_a_new_checkpoint_withdraws_the_old_identity(layout, checkpoint, forks, expected):
    old, new, kwargs = checkpoint("llama"), checkpoint("llama", seed=1), LAYOUTS[layout]
    first = forks.seed(old, **kwargs)
    replica = forks(old, **kwargs)
    assert_forked(replica, layout)
    first.close()
    assert replica.rpc(reload_and_watch, str(new)) == [[0]]
    assert replica.answers() == expected.answers(new, **kwargs)
    assert offers(replica) == []
    why = replica.reports()[0]["not_seeding"]
    assert why["reason"] == "weights_changed" and "a restart would load MODEL again" in why["remedy"]
    assert_read_storage(forks(old, **kwargs), "no_seed")


@each_layout
def test_a_replica_starts_one_engine_and_registers_each_byte_once(layout, checkpoint, forks):
    def prepare():
        LAYOUTS[layout]["prepare"]()
        recording.record("mooncake")

    model, settings = checkpoint("llama"), {"transport": "mooncake"}
    forks.seed(model, settings, prepare=prepare)
    replica = forks(model, settings, prepare=prepare)
    assert_forked(replica, layout)
    [recorded], [offer] = replica.rpc(lambda _: recording.so_far()), offers(replica)
    assert recorded.starts == 1 and len(set(recorded.regions)) == len(recorded.regions)
    assert 0.98 * offer["bytes"] < recorded.nbytes <= offer["bytes"]  # Small tensors move over `stream`.
    assert offer["transports"] == ["mooncake", "stream"]


@each_layout
def test_reloading_the_same_checkpoint_offers_it_again(layout, checkpoint, forks):
    seed = forks.seed(checkpoint("llama"), **LAYOUTS[layout])
    [before] = offers(seed)
    seed.rpc("reload_weights")
    [after] = offers(seed)
    assert after["generation"] != before["generation"]
    assert_forked(forks(checkpoint("llama"), **LAYOUTS[layout]), layout)


def update_nothing(worker):
    worker.reload_weights(weights_iterator=iter([]), is_checkpoint_format=False)


def test_a_retained_copy_does_not_outlive_an_update(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"))
    assert seed.reports()[0]["retained_bytes"] > 0
    seed.rpc(update_nothing)
    assert offers(seed) == []


def lose_the_weights(worker):
    worker.get_model().model.norm.weight.data.zero_()


def test_sleep_withdraws_and_waking_offers_only_unchanged_weights(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"))
    seed.rpc("sleep", level=1)
    assert offers(seed) == []
    seed.rpc("wake_up", tags=["kv_cache"])
    assert offers(seed) == []
    seed.rpc("wake_up", tags=["weights"])
    assert_forked(forks(checkpoint("llama"), {"serve": False}))

    seed.rpc("sleep", level=1)
    seed.rpc(lose_the_weights)
    seed.rpc("wake_up")
    assert offers(seed) == []


def with_discard():
    """A CPU worker refuses it."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    CPUWorker.discard = lambda self, tags: None


def test_a_seed_is_withdrawn_only_while_its_weights_are_away(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"), prepare=with_discard)
    seed.rpc(lambda _: setattr(torch.accelerator, "synchronize", lambda: None))
    for method, arguments, on_offer in [
        ("discard", [("kv_cache",)], True),
        ("wake_up", [["kv_cache"]], True),
        ("discard", [("kv_cache", "weights")], False),
        ("wake_up", [["kv_cache"]], False),
        ("wake_up", [["weights"]], True),
        ("checkpoint_prepare", [], False),
        ("checkpoint_restore", [], True),
        ("sleep", [1], False),
        ("checkpoint_prepare", [], False),
        ("checkpoint_restore", [], False),
        ("wake_up", [], True),
    ]:
        seed.rpc(method, *arguments)
        assert len(offers(seed)) == on_offer, (method, arguments)


def start_an_update(worker):
    with pytest.raises(RuntimeError, match=r"[Ww]eight transfer"):
        worker.start_weight_update()


@pytest.mark.smoke
def test_a_weight_update_withdraws_before_it_starts(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"), prepare=as_on_a_gpu)
    seed.rpc(start_an_update)
    assert offers(seed) == []


@pytest.mark.parametrize("prepare", [None, workers.without_onednn], ids=["needs-a-copy", "needs-none"])
def test_retain_never_seeds_only_without_a_copy(prepare, checkpoint, forks):
    instance = forks(checkpoint("llama"), {"retain": "never"}, prepare=prepare)
    [report] = instance.reports()
    assert report["retained_bytes"] == 0
    assert len(offers(instance)) == (1 if prepare else 0)
    assert prepare or report["not_seeding"]["reason"] == "not_retained"


def with_no_way_to_copy():
    from rfork.weights import snapshot

    workers.without_onednn()
    snapshot._host_copies = None


def test_a_replica_makes_no_copy_if_its_seed_needed_none(checkpoint, forks, expected):
    seed = forks.seed(checkpoint("llama"), prepare=workers.without_onednn)
    replica = forks(checkpoint("llama"), prepare=with_no_way_to_copy)
    assert_forked(replica)
    [report] = replica.reports()
    assert len(offers(replica)) == 1 and report["not_seeding"] is None
    replica.close()

    # Where that expectation is wrong, only the seeding is lost.
    surprised = forks(checkpoint("llama"))
    assert_forked(surprised)
    assert surprised.reports()[0]["not_seeding"]["reason"] == "weights_changed"
    assert surprised.answers() == expected.answers(checkpoint("llama"))
    assert len(offers(seed)) == 1


def with_little_memory():
    from rfork.loading import retention

    retention.available_memory = lambda: 1 << 20


def test_a_copy_that_does_not_fit_is_not_made(checkpoint, forks, expected):
    instance = forks(checkpoint("llama"), prepare=with_little_memory)
    assert "1.00 MiB is available" in instance.reports()[0]["not_seeding"]["detail"]
    assert instance.answers() == expected.answers(checkpoint("llama"))


def test_offloaded_weights_are_not_offered(checkpoint, forks):
    instance = forks(checkpoint("llama"), cpu_offload_gb=0.001)
    assert_read_storage(instance, "unsupported_model")
    assert offers(instance) == []
