"""Beside a seed with a compiled graph: what vLLM's own key leaves out, and what a seed may offer."""

import os
import socket

import pytest

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm import families, workers
from testbed.real_vllm.options import TP2
from testbed.real_vllm.pods import Pods

pytestmark = pytest.mark.timeout(600)

TRACED = {"prepare": workers.traced_only}


@pytest.fixture
def pods():
    with Pods() as pods:
        yield pods


def sources(pod):
    return [caches["source"] for caches in pod.caches()]


def traced_with_images():
    workers.without_pixtrals_image_processor()
    workers.traced_only()


def test_multimodal_settings_count(pods, tmp_path):
    model = families.paligemma(tmp_path / "model")
    text_only = {"prepare": traced_with_images, "limit_mm_per_prompt": {"image": 0}, "dtype": "float32"}
    pods(model, **text_only).wait_ready()
    assert sources(pods(model, **text_only)) == ["peer"]
    options = text_only | {"enable_mm_embeds": True}
    replica = pods(model, **options)
    assert replica.answers() == pods.with_default_loader(model, pods.new_home(), **options).answers()
    assert sources(replica) == ["origin"]


def on_host(name):
    """A `prepare` hook. With no name, each process is on a host of its own."""

    def prepare():
        socket.gethostname = lambda: name or f"host-{os.getpid()}"
        workers.traced_only()

    return prepare


def test_the_cache_identity_counts_which_ranks_share_a_host(pods, checkpoint):
    model, settings = checkpoint("llama"), {"host": "127.0.0.1"}
    pods(model, settings, prepare=on_host("first"), **TP2).wait_ready()
    with pods(model, settings, prepare=on_host("second"), **TP2) as alike:
        assert sources(alike) == ["peer"] * 2
    assert sources(pods(model, settings, prepare=on_host(None), **TP2)) == ["origin"] * 2


def test_another_programs_kernels_are_not_offered(pods, checkpoint):
    home = pods.new_home()
    (home / "inductor/ab").mkdir(parents=True)
    (home / "inductor/ab/foreign.py").write_text("# Another program's kernel.")
    pods(checkpoint("llama"), home=home, **TRACED).wait_ready()
    replica = pods(checkpoint("llama"), **TRACED)
    assert sources(replica) == ["peer"]
    assert list(replica.home.rglob("foreign.py")) == []


def test_a_graph_that_was_compiled_without_rfork_is_used_but_not_offered(pods, checkpoint):
    model, home = checkpoint("llama"), pods.new_home()
    with pods.with_default_loader(model, home, **TRACED) as plain:
        answers = plain.answers()
    seed = pods(model, home=home, **TRACED)
    assert (sources(seed), seed.answers()) == (["local"], answers)
    assert sources(pods(model, **TRACED)) == ["origin"]


def test_a_pod_that_is_offline_takes_the_graph_of_one_that_used_the_hub(pods, checkpoint, tmp_path):
    with running_hub(checkpoint("llama")) as hub:
        online = at_the_hub(hub.env(tmp_path / "online"))
        seed = pods(MODEL, env=online["env"], prepare=lambda: (online["prepare"](), workers.traced_only()))
        answers = seed.answers()
    offline = at_the_hub(hub.env(tmp_path / "online", offline=True))
    for model, hooks in [(MODEL, offline), (checkpoint("llama"), {"env": {}, "prepare": lambda: None})]:
        pod = pods(
            model, env=hooks["env"], prepare=lambda hooks=hooks: (hooks["prepare"](), workers.traced_only())
        )
        assert (sources(pod), pod.answers()) == (["peer"], answers), pod.caches()
