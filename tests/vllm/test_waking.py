"""A replica restores its weights after a level-2 sleep, and `reload_weights` takes from peers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.real_vllm import options, workers
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked, status
from testbed.real_vllm.processes import VllmError
from testbed.warm_seed.processes import running_seed


@pytest.fixture
def model(checkpoint, tmp_path):
    """A checkpoint that the test may remove or replace."""
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def sleep(instance):
    instance.call(lambda llm: llm.sleep(2))
    instance.rpc(workers.wipe)


def wake(instance, tags=None):
    instance.call(lambda llm: llm.wake_up(tags))


def sources(instance, occasion="wake"):
    return [(report["source"], report["layout"]) for report in instance.reports(occasion)]


def fail_to_identify_files(worker):
    from rfork.engine.inputs import Inputs

    def identify(*_):
        raise OSError("the volume does not answer")

    Inputs.identify = identify


def remove_weights(model):
    (model / "model.safetensors").unlink()


def replace_weights(model, other):
    shutil.copy(other / "model.safetensors", model)


@pytest.mark.parametrize(
    ("layout", "prepare", "settings"),
    [
        pytest.param("processed", as_on_a_gpu, {}, marks=pytest.mark.smoke),
        ("loaded", None, {}),
        ("loaded", None, {"serve": False}),
    ],
)
def test_waking_takes_the_weights_from_a_peer_at_the_same_addresses(layout, prepare, settings, model, forks):
    seed, sleeper = forks.seed(model, prepare=prepare), forks(model, settings, prepare=prepare)
    answers, addresses = sleeper.answers(), sleeper.rpc(workers.addresses)
    remove_weights(model)
    for _ in range(2):
        sleep(sleeper)
        wake(sleeper)
        assert (sleeper.answers(), sleeper.rpc(workers.addresses)) == (answers, addresses)
    assert sources(sleeper) == [("peer", layout)] * 2
    if not settings:
        sleep(seed)
        wake(seed)
        assert (sources(seed), seed.answers()) == ([("peer", layout)], answers)


def test_sleepers_that_wake_together_read_storage_once_and_seed_again(model, forks):
    sleepers = [forks(model, prepare=as_on_a_gpu) for _ in range(3)]
    answers = sleepers[0].answers()
    with ThreadPoolExecutor() as pool:
        list(pool.map(sleep, sleepers))
        list(pool.map(wake, sleepers))
    assert sorted(source for each in sleepers for source, _ in sources(each)) == ["peer", "peer", "storage"]
    assert [each.answers() for each in sleepers] == [answers] * 3
    assert [len(each.rpc(status)[0]["offers"]) for each in sleepers] == [1] * 3


def test_sleepers_relay_to_each_other(checkpoint, forks):
    model, more = checkpoint("llama_135m"), options.BFLOAT16 | {"prepare": as_on_a_gpu}
    sleepers = [forks(model, **more) for _ in range(2)]
    nbytes = max(each.reports()[0]["bytes"] for each in sleepers)
    seed = forks(model, {"max_rate": nbytes // 4}, **more)
    url = seed.rpc(status)[0]["url"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(sleep, sleepers))
        list(pool.map(wake, sleepers))
    assert sum(each.reports("wake")[0]["seeds"].get(url, 0) for each in sleepers) < 1.7 * nbytes
    assert [each.digests() for each in sleepers] == [seed.digests()] * 2


@pytest.mark.parametrize("kind", ["tied", "gptq", "moe"])
def test_a_lone_replica_wakes_from_a_checkpoint_seed_and_then_from_storage(
    kind, checkpoint, forks, host_tmpdir
):
    sleeper = forks.seed(checkpoint(kind), **options.KINDS[kind])
    answers = sleeper.answers()
    with running_seed(str(checkpoint(kind)), env={"TMPDIR": str(host_tmpdir)}):
        sleep(sleeper)
        wake(sleeper)
        assert sleeper.answers() == answers
    sleep(sleeper)
    wake(sleeper)
    assert sleeper.answers() == answers
    assert sources(sleeper) == [("peer", "checkpoint"), ("storage", "loaded")]
    assert_forked(forks(checkpoint(kind), **options.KINDS[kind]))


@pytest.mark.parametrize("parallel", [{}, options.TP2], ids=["one-rank", "two-ranks"])
def test_waking_fails_with_the_reason_and_can_be_tried_again(parallel, model, checkpoint, forks):
    sleeper = forks.seed(model, **parallel)
    answers = sleeper.answers()
    sleep(sleeper)
    for damage, reason in [
        (lambda: replace_weights(model, checkpoint("llama", seed=1)), "storage now holds other weights"),
        (lambda: remove_weights(model), "storage_failed"),
    ]:
        damage()
        with pytest.raises(VllmError, match=reason):
            wake(sleeper)
        assert sleeper.call(lambda llm: llm.llm_engine.is_sleeping())
        assert not any(each["offers"] for each in sleeper.rpc(status))
    replace_weights(model, checkpoint("llama"))
    wake(sleeper)
    assert sleeper.answers() == answers


def test_a_replica_that_could_not_wake_does_not_answer_when_it_is_resumed(model, forks):
    sleep(sleeper := forks.seed(model))
    remove_weights(model)
    wake(sleeper, ["weights"])
    with pytest.raises(VllmError, match="could not be restored"):
        wake(sleeper, ["kv_cache"])
    sleeper.call(lambda llm: llm.llm_engine.engine_core.engine_core.resume_scheduler())
    with pytest.raises(VllmError, match="could not be restored"):
        sleeper.answers()


def push(worker, folder):
    """As a trainer's worker extension does, with no call that rfork sees."""
    from safetensors.torch import load_file

    worker.get_model().load_weights(load_file(folder / "model.safetensors").items())


def test_weights_that_somebody_else_brings_are_left_alone(model, checkpoint, forks, expected):
    other, hooks = checkpoint("llama", seed=1), {"prepare": workers.without_onednn}
    reloading, pushed = forks(model, **hooks), forks(model, **hooks)
    for each in (reloading, pushed):
        sleep(each)
    replace_weights(model, other)
    for each, bring in [(reloading, ("reload_weights",)), (pushed, (push, other))]:
        for _ in range(2):
            wake(each, ["weights"])
            each.rpc(*bring)
            wake(each, ["kv_cache"])
            assert each.answers() == expected.answers(other, **hooks)
            each.call(lambda llm: llm.sleep(2))
        assert len(each.reports("wake")) <= 1


def test_a_change_that_no_event_showed_is_not_undone_by_waking(model, checkpoint, forks):
    forks.seed(model, prepare=as_on_a_gpu)
    sleeper = forks(model, prepare=as_on_a_gpu)
    sleeper.rpc(push, checkpoint("llama", seed=1))
    sleep(sleeper)
    wiped = sleeper.digests()
    wake(sleeper)
    assert (sleeper.digests(), sources(sleeper)) == (wiped, [])


def test_a_draft_and_an_adapter_survive_a_sleep(checkpoint, forks):
    model = checkpoint("llama")
    for more, adapter in [
        (options.speculate(checkpoint("llama", seed=1)), None),
        (options.LORA, checkpoint("lora")),
    ]:
        seed, sleeper = (forks(model, prepare=as_on_a_gpu, **more) for _ in range(2))
        before = sleeper.answers(adapter), sleeper.digests(draft=not adapter)
        seed.wait_ready()
        sleep(sleeper)
        wake(sleeper)
        assert (sleeper.answers(adapter), sleeper.digests(draft=not adapter)) == before
        assert [source for source, _ in sources(sleeper)] == ["peer"]
        assert len(sleeper.rpc(status)[0]["offers"]) == (1 if adapter else 2)


def wipe_parameters(worker):
    """Leave the buffers, which vLLM's GPU worker puts back itself after a sleep."""
    for parameter in worker.get_model().parameters():
        parameter.data.zero_()


def test_a_reload_takes_its_own_weights_from_a_peer_and_others_from_their_seed(
    model, checkpoint, forks, expected, host_tmpdir
):
    forks.seed(model, prepare=as_on_a_gpu)
    replica, other = forks(model, prepare=as_on_a_gpu), checkpoint("llama", seed=1)
    answers = replica.answers()
    remove_weights(model)
    replica.rpc(wipe_parameters)
    replica.rpc("reload_weights")
    assert replica.answers() == answers
    with running_seed(str(other), env={"TMPDIR": str(host_tmpdir)}):
        replica.rpc("reload_weights", weights_path=str(other))
    assert replica.answers() == expected.answers(other, prepare=as_on_a_gpu)
    assert sources(replica, "reload") == [("peer", "processed"), ("peer", "checkpoint")]
    assert replica.rpc(lambda worker: worker.model_config.model) == [str(other)]


def test_bytes_that_a_failed_reload_has_written_are_never_served(model, forks):
    seed, replica = forks.seed(model, prepare=as_on_a_gpu), forks(model, prepare=as_on_a_gpu)
    replica.wait_ready()
    seed.rpc(workers.overwrite_what_is_offered)
    remove_weights(model)
    with pytest.raises(VllmError, match="storage_failed"):
        replica.rpc("reload_weights")
    with pytest.raises(VllmError, match="left the weights incomplete"):
        replica.answers()


def without_a_method_that_waking_needs():
    from vllm.v1.worker.cpu_worker import CPUWorker

    workers.without_onednn()
    CPUWorker.get_draft_model = lambda worker: None


def test_a_vllm_that_rfork_cannot_wake_fails_to_wake_until_it_is_given_weights(model, forks):
    sleeper = forks(model, prepare=without_a_method_that_waking_needs)
    answers = sleeper.answers()
    for bring in [("reload_weights",), (push, model)]:
        sleeper.call(lambda llm: llm.sleep(2))
        sleeper.rpc(wipe_parameters)
        with pytest.raises(VllmError, match=r"could not be restored: .*get_draft_model"):
            wake(sleeper)
        sleeper.rpc(*bring)
        wake(sleeper)
        assert sleeper.answers() == answers


def test_a_reload_does_not_take_the_old_weights_in_place_of_files_that_it_cannot_identify(model, forks):
    forks.seed(model, prepare=as_on_a_gpu)
    replica = forks(model, prepare=as_on_a_gpu)
    replica.wait_ready()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "absent.safetensors"}}')
    with pytest.raises(VllmError, match=r"storage_failed|absent|Cannot find"):
        replica.rpc("reload_weights")
    assert ("peer", "processed") not in sources(replica, "reload")


def test_files_that_cannot_be_identified_do_not_wake_a_replica_with_other_weights(model, checkpoint, forks):
    sleeper = forks.seed(model)
    answers = sleeper.answers()
    sleep(sleeper)
    sleeper.rpc(fail_to_identify_files)
    replace_weights(model, checkpoint("llama", seed=1))
    with pytest.raises(VllmError, match="differ from what they were"):
        wake(sleeper)
    replace_weights(model, checkpoint("llama"))
    wake(sleeper)
    assert sleeper.answers() == answers
