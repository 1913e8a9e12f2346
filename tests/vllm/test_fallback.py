"""When a fork fails, the replica equals a storage load and says why."""

import os
import signal
import threading
from pathlib import Path

import pytest

from testbed.cli import scrape, value
from testbed.planner.processes import running_planner
from testbed.processes import eventually, free_port
from testbed.real_vllm import options, workers
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked, assert_read_storage, status
from testbed.real_vllm.processes import VllmError
from testbed.real_vllm.workers import overwrite_what_is_offered
from testbed.swarm.checks import offer_at

LAYOUTS = {"loaded": {"prepare": workers.without_onednn}, "processed": {"prepare": as_on_a_gpu}}
SLOW = {"max_rate": "1MB"}


def wait_for_a_reader(seed, rank=0):
    eventually(lambda: seed.rpc(status)[rank]["offers"][0]["readers"], 60)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param("llama", "loaded", marks=pytest.mark.smoke),
        pytest.param("llama", "processed", marks=pytest.mark.smoke),
        ("gptq", "loaded"),
        ("w8a8", "loaded"),
        ("moe", "loaded"),
    ],
)
def test_a_replica_reads_storage_when_its_seeds_memory_has_changed(kind, layout, checkpoint, forks):
    model, kwargs = checkpoint(kind), options.KINDS[kind] | LAYOUTS[layout]
    seed = forks.seed(model, **kwargs)
    storage = seed.answers()
    seed.rpc(overwrite_what_is_offered)
    replica = forks(model, **kwargs)
    assert_read_storage(replica, "digest_mismatch")
    assert replica.answers() == storage
    assert_forked(forks(model, **kwargs), layout)


def test_a_draft_falls_back_beside_its_living_target(checkpoint, forks):
    kwargs = options.speculate(checkpoint("llama", seed=1))
    seed = forks.seed(checkpoint("llama"), **kwargs)
    storage = seed.answers()
    seed.rpc(overwrite_what_is_offered)
    replica = forks(checkpoint("llama"), **kwargs)
    assert_read_storage(replica, "digest_mismatch", "digest_mismatch")
    assert replica.answers() == storage


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_fall_back_together_when_one_loses_its_seed(layout, checkpoint, forks):
    model, kwargs = checkpoint("llama"), options.TP2 | LAYOUTS[layout]
    seed = forks.seed(model, SLOW, **kwargs)
    storage, pids = seed.answers(), seed.worker_pids()
    replica = forks(model, {"stall_timeout": 2}, **kwargs)
    wait_for_a_reader(seed, rank=1)
    os.kill(pids[1], signal.SIGSTOP)
    assert_read_storage(replica, "rank_failed", "stalled")
    assert replica.answers() == storage


def test_a_seed_frozen_mid_read_and_resumed_changes_nothing(checkpoint, forks):
    model, settings = checkpoint("llama"), {"transport": "mooncake", "stall_timeout": 2}
    seed = forks.seed(model, settings | SLOW, prepare=workers.without_onednn)
    storage = seed.answers()
    replica = forks(model, settings, prepare=workers.without_onednn)
    wait_for_a_reader(seed)
    seed.signal(signal.SIGSTOP)
    assert_read_storage(replica, "stalled")
    seed.signal(signal.SIGCONT)
    assert seed.answers() == replica.answers() == storage


def peak_anonymous_memory(instance):
    """Sampled until it is ready. The kernel's own peak would count the checkpoint's mapped pages."""
    samples, ready = [], threading.Event()

    def sample():
        while not ready.wait(0.01):
            lines = Path(f"/proc/{instance.pid}/status").read_text().splitlines()
            samples.extend(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        instance.wait_ready()
    finally:
        ready.set()
        sampler.join()
    return max(samples)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_falling_back_never_holds_two_models(layout, checkpoint, forks):
    model, kwargs = checkpoint("llama_135m"), LAYOUTS[layout]
    plain_peak = peak_anonymous_memory(forks(model, {"serve": False}, **kwargs))
    seed = forks.seed(model, {"max_rate": "100MB"}, **kwargs)
    size = seed.reports()[0]["bytes"]

    def kill_the_seed_late():
        replica.wait_output("rfork: forking")
        eventually(lambda: replica.output.count("rfork: forking") > 1, 60)
        seed.signal(signal.SIGKILL)

    replica = forks(model, {"serve": False}, **kwargs)
    killer = threading.Thread(target=kill_the_seed_late)
    killer.start()
    peak = peak_anonymous_memory(replica)
    killer.join()
    [report] = replica.reports()
    assert report["source"] == "storage"
    assert sum(report["seeds"].values()) > size / 2
    assert peak < plain_peak + size / 4


def test_fallback_false_stops_the_start(checkpoint, forks):
    with pytest.raises(VllmError, match="no_seed"):
        forks(checkpoint("llama"), {"fallback": False}).wait_ready()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trasnport": "stream"}, "did you mean `transport`"),
        ({"storage_format": "safetensor"}, "storage_format"),
        ({"storage_config": {"threads": 2}}, "storage_config"),
        ({"host": "0.0.0.0"}, "without a token"),
    ],
)
def test_a_bad_setting_stops_the_start(settings, message, checkpoint, forks):
    with pytest.raises(VllmError, match=message):
        forks(checkpoint("llama"), settings).wait_ready()


def test_an_engine_that_does_not_import_still_loads_and_serves(checkpoint, forks, expected, tmp_path):
    (tmp_path / "mooncake.py").write_text(
        "raise ImportError('libibverbs.so.1: cannot open shared object file')"
    )

    def shadow_the_engine():
        import sys

        sys.path.insert(0, str(tmp_path))

    forks.seed(checkpoint("llama"), {"transport": "mooncake"})
    replica = forks(checkpoint("llama"), {"transport": "mooncake"}, prepare=shadow_the_engine)
    assert_read_storage(replica, "transport_unavailable")
    assert "libibverbs1" in replica.output
    assert replica.answers() == expected.answers(checkpoint("llama"))


@pytest.mark.parametrize("parallel", [{}, options.TP2], ids=["tp1", "tp2"])
@pytest.mark.parametrize("discovery", ["same-host", "planner"])
def test_three_instances_from_cold_read_storage_once(discovery, parallel, checkpoint, forks, expected):
    with running_planner() as planner:
        settings = {"planner": planner.url} if discovery == "planner" else {}
        instances = [forks(checkpoint("llama"), settings, **parallel) for _ in range(3)]
        sources = sorted(instance.reports()[0]["source"] for instance in instances)
    assert sources == ["peer", "peer", "storage"]
    for instance in instances:
        assert instance.answers() == expected.answers(checkpoint("llama"), **parallel)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_replica_that_must_queue_reads_from_one_that_is_still_loading(layout, checkpoint, forks):
    model, kwargs = checkpoint("llama"), LAYOUTS[layout]
    seed = forks.seed(model, {"max_readers": 1, "max_rate": "700kB"}, **kwargs)
    port = free_port()
    forks(model, {"listen_port": port}, **kwargs)
    wait_for_a_reader(seed)
    second, relay = forks(model, **kwargs), f"http://127.0.0.1:{port}"
    eventually(lambda: value(scrape(relay), "rfork_stream_sent_bytes_total"), 60)
    assert not offer_at(relay).complete
    assert_forked(second, layout)
    assert second.reports()[0]["seeds"][relay] > second.reports()[0]["bytes"] / 2
    assert second.answers() == seed.answers()


def hang_in_storage():
    import time

    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    DefaultModelLoader.load_weights = lambda *_: time.sleep(600)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_instance_takes_over_from_the_elected_one(fate, checkpoint, forks):
    settings = {"stall_timeout": 2}
    elected = forks(checkpoint("llama"), settings, prepare=hang_in_storage)
    elected.wait_output("reads storage")
    others = [forks(checkpoint("llama"), settings) for _ in range(2)]
    for instance in others:
        instance.wait_output("waiting up to")
    elected.signal(fate)
    assert sorted(instance.reports()[0]["source"] for instance in others) == ["peer", "storage"]
