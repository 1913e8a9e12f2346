"""Compile caches between real vLLM instances, each with a home of its own."""

import shutil
import signal
from functools import partial

import pytest

from testbed.real_vllm import workers
from testbed.real_vllm.options import TP2
from testbed.real_vllm.pods import Pods

COMPILED, LOADED = (1, 0), (0, 1)
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def pods():
    with Pods() as pods:
        yield pods


def outcomes(pod):
    pairs = zip(pod.caches(), pod.rpc(workers.compilations), strict=True)
    return [(caches["source"], caches["reason"], counts) for caches, counts in pairs]


def kernels_built_for(pod):
    """When each was built."""
    return {path.name: path.stat().st_mtime_ns for path in (pod.home / ".cache").rglob("*.so")}


@pytest.fixture(scope="module")
def cold_start(checkpoint, tmp_path_factory):
    """Three replicas that start together. Then all have gone, and one home is left."""
    model = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("mount") / "model")
    with Pods() as pods:
        started = [pods(model) for _ in range(3)]
        seen, answers = [outcomes(pod) for pod in started], [pod.answers() for pod in started]
        first = next(pod for pod in started if pod.caches()[0]["source"] == "origin")
        home = shutil.copytree(first.home, tmp_path_factory.mktemp("kept") / "home")
    return model, home, seen, answers


@pytest.fixture
def warm(cold_start, pods):
    """The model, a replica that restarted on its own caches, and what vLLM's default loader answers."""
    model, home, _, answers = cold_start
    seed = pods(model, home=shutil.copytree(home, pods.new_home(), dirs_exist_ok=True))
    assert outcomes(seed) == [("local", None, LOADED)]
    return model, seed, answers[0]


def test_three_cold_replicas_compile_once_and_answer_as_the_default_loader(cold_start, pods):
    model, home, seen, answers = cold_start
    assert sorted(seen) == [[("origin", "no_seed", COMPILED)], *[[("peer", None, LOADED)]] * 2]
    assert answers == [pods.with_default_loader(model, pods.new_home(kernels_of=home)).answers()] * 3


def test_a_fine_tune_takes_the_graphs_wherever_it_lies(warm, pods, checkpoint):
    model, seed, answers = warm
    tuned = checkpoint("llama", seed=1)
    elsewhere = pods(tuned)
    assert outcomes(elsewhere) == [("peer", None, LOADED)]
    default = pods.with_default_loader(tuned, pods.new_home(kernels_of=elsewhere.home))
    assert default.answers() == elsewhere.answers() != answers

    longer = pods(model, max_num_seqs=3)
    assert outcomes(longer) == [("origin", "identity_mismatch", COMPILED)]
    assert longer.caches()[0]["differences"] == {"scheduler_config.max_num_seqs": ("3", "4")}
    assert "scheduler_config.max_num_seqs is '3' here and '4' on the seed" in longer.output
    assert kernels_built_for(longer) == kernels_built_for(seed) != {}


def test_without_the_key_weights_fork_and_one_line_says_how_to_get_caches(warm, pods):
    model, seed, answers = warm
    stranger = pods(model, key="", home=pods.new_home(kernels_of=seed.home))
    assert outcomes(stranger) == [("origin", "no_cache_key", COMPILED)]
    assert (stranger.reports()[0]["source"], stranger.caches()[0]["entries"]) == ("peer", {})
    assert stranger.output.count("RFORK_CACHE_KEY") == 1
    assert stranger.answers() == answers


def on_another_cpu():
    from rfork.engine import forked_caches

    traits = forked_caches.platform_traits
    forked_caches.platform_traits = lambda: traits() | {"cpu": "another"}


def with_a_full_disk():
    from rfork.caches import install

    def fail(*_):
        raise OSError(28, "No space left on device")

    install._stage = fail


@pytest.mark.parametrize(
    ("prepare", "reason", "own_artifact"),
    [
        (on_another_cpu, "identity_mismatch", True),
        (with_a_full_disk, "cannot_install", False),
    ],
)
def test_a_replica_compiles_when_a_peers_caches_cannot_be_used(warm, pods, prepare, reason, own_artifact):
    model, seed, answers = warm
    home = pods.new_home(kernels_of=seed.home)
    if own_artifact:  # As on a volume that has moved to another host.
        shutil.copytree(seed.home, home, dirs_exist_ok=True)
    replica = pods(model, home=home, prepare=prepare)
    assert outcomes(replica) == [("origin", reason, COMPILED)]
    assert replica.answers() == answers


def test_a_replica_compiles_once_the_peer_that_it_waits_for_has_died(cold_start, pods):
    model, home, _, answers = cold_start
    first = pods(model, prepare=workers.never_finish_compiling)
    first.wait_output("compiling for ever")
    second = pods(model, {"heartbeat_interval": 1}, home=pods.new_home(kernels_of=home))
    second.wait_output("which compiles")
    first.signal(signal.SIGKILL)
    assert [(source, counts) for source, _, counts in outcomes(second)] == [("origin", COMPILED)]
    assert second.answers() == answers[0]


def fork_after_the_first_home_is_gone(pods, model, **options):
    ranks = options.get("tensor_parallel_size", 1)
    first = pods(model, **options)
    assert outcomes(first) == [("origin", "no_seed", COMPILED)] * ranks
    answers = first.answers()
    shutil.rmtree(first.home)
    second = pods(model, **options)
    assert outcomes(second) == [("peer", None, LOADED)] * ranks
    assert second.answers() == answers
    assert not first.home.exists()
    return second


def test_each_rank_takes_its_own_caches(checkpoint, pods):
    fork_after_the_first_home_is_gone(pods, checkpoint("llama"), **TP2)


def test_piecewise_graphs_fork_but_never_with_another_checkpoints_constants(checkpoint, pods):
    model, scaled = checkpoint("llama"), partial(partial, workers.piecewise_with_a_scale)
    replica = fork_after_the_first_home_is_gone(pods, model, prepare=scaled(0.5))
    # vLLM's key is the same, and both a peer and its own disk have the graph.
    other = pods(model, home=replica.home, prepare=scaled(8.0))
    assert outcomes(other) == [("origin", "identity_mismatch", COMPILED)]
    assert "attributes after loading.LlamaMLP" in other.caches()[0]["differences"]
    assert other.answers() != replica.answers()
