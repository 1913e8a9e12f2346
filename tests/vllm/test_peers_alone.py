"""A pod with empty caches starts from its peers, whether or not the hub answers."""

import itertools
import json
import re
import shutil
from contextlib import ExitStack

import pytest

from testbed.hub import COMMIT, MODEL, at_the_hub, running_hub
from testbed.processes import eventually
from testbed.real_vllm import options
from testbed.real_vllm.forks import Forks, assert_forked, status
from testbed.real_vllm.processes import VllmError
from testbed.warm_seed.processes import running_seed

ALONE = {"serve": False}
DRAFT, WORDS, CODE = "acme/draft", "acme/words", "acme/code"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pod(tmp_path):
    """The options of an instance whose caches are empty."""
    homes = (tmp_path / f"home-{number}" for number in itertools.count())

    def fresh(hub, *, offline=False, **env):
        home = next(homes)
        return at_the_hub(hub.env(home, offline=offline) | {"VLLM_CACHE_ROOT": str(home / "vllm")} | env)

    return fresh


@pytest.fixture
def warm_seed(stack, tmp_path, host_tmpdir):
    def start(hub, *arguments):
        env = hub.env(tmp_path / "seed") | {"TMPDIR": str(host_tmpdir)}
        return stack.enter_context(running_seed(*arguments, env=env))

    return start


def offering(instance, count):
    eventually(lambda: len(instance.rpc(status)[0]["file_offers"]) >= count, 60)
    return instance


def sources(instance):
    caches = instance.reports()[-1]["caches"]
    return caches["model_files"]["source"], caches["model_info"]["source"]


def with_config(model, folder, **changes):
    config = json.loads((shutil.copytree(model, folder) / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return folder


def model_name(llm):
    return llm.llm_engine.model_config.model


def test_small_files_come_from_a_replica_whatever_the_hub_does(
    checkpoint, forks, expected, pod, stack, tmp_path
):
    folder = checkpoint("tied_with_stored_head")
    hub = stack.enter_context(running_hub(folder))
    first = offering(forks.seed(MODEL, **pod(hub)), 3)
    assert sources(first) == ("origin", "origin")
    # It reads the file's header last, in the background, to complete its own cache.
    eventually(lambda: list(tmp_path.glob("home-0/hub/*/snapshots/*/model.safetensors")), 60)
    for outage in (None, "offline", 503, "silent"):
        hub.outage, hub.requests, hub.small_downloads, hub.ranges = outage, [], [], []
        replica = forks(MODEL, ALONE | {"stall_timeout": 5}, **pod(hub, offline=outage == "offline"))
        assert_forked(replica)
        assert replica.answers() == expected.answers(folder)
        assert (sources(replica), replica.call(model_name)) == (("peer", "peer"), MODEL)
        assert hub.small_downloads == hub.ranges == []
        assert outage is None or sum(MODEL in request for request in hub.requests) <= 2
        replica.close()


@pytest.mark.parametrize(
    ("kind", "changes", "arguments"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("gptq", {"dtype": None}, {"dtype": "auto"}),
        ("with_dense", {}, options.EMBEDDING),
        ("both_forms", {}, {}),
    ],
    ids=["a stored head", "quantized layers and a dtype", "a Dense layer", "Mistral's format"],
)
def test_what_vllm_learns_from_weight_files_comes_from_the_daemon(
    kind, changes, arguments, checkpoint, forks, expected, pod, warm_seed, tmp_path
):
    folder = with_config(checkpoint(kind), tmp_path / "repository", **changes)
    with running_hub(folder) as hub:
        warm_seed(hub, MODEL)
    replica = forks(MODEL, ALONE, **pod(hub), **arguments)
    assert_forked(replica, "checkpoint")
    ask = "embed" if kind == "with_dense" else "answers"
    assert getattr(replica, ask)() == getattr(expected, ask)(folder, **arguments)


def test_the_hub_says_what_main_is_and_else_the_peer_that_heard_it_last(
    checkpoint, forks, expected, pod, stack
):
    old, new = checkpoint("llama"), checkpoint("llama", seed=1)
    hub = stack.enter_context(running_hub(old))
    offering(forks.seed(MODEL, **pod(hub)), 3)
    hub.push(new, "b" * 40)
    assert offering(forks.seed(MODEL, **pod(hub)), 3).answers() == expected.answers(new)
    assert forks(MODEL, ALONE, **pod(hub, offline=True)).answers() == expected.answers(new)
    assert forks(MODEL, ALONE, revision=COMMIT, **pod(hub, offline=True)).answers() == expected.answers(old)


def test_peers_supply_a_revision_a_tokenizer_a_draft_and_a_download_dir(
    checkpoint, forks, pod, stack, tmp_path
):
    hub = stack.enter_context(running_hub(checkpoint("sharded")))
    hub.push(checkpoint("llama", seed=2), "a" * 40)
    hub.push(checkpoint("llama", seed=1), "d" * 40, DRAFT)
    shutil.copytree(
        checkpoint("llama"), tmp_path / "words", ignore=lambda _, n: [x for x in n if "token" not in x]
    )
    hub.push(tmp_path / "words", "e" * 40, WORDS, ("v2",))
    arguments = {"revision": "v2", "tokenizer": WORDS, **options.speculate(DRAFT)}
    first = offering(forks.seed(MODEL, **pod(hub), **arguments), 7)
    replica = forks(
        MODEL, ALONE, download_dir=str(tmp_path / "weights"), **pod(hub, offline=True), **arguments
    )
    assert_forked(replica, count=2)
    assert replica.answers() == first.answers()


def test_peers_supply_remote_code_from_another_repository(checkpoint, forks, pod, stack, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "config.json").write_text("{}")
    (code / "acme.py").write_text(
        "from transformers import LlamaConfig\nclass AcmeConfig(LlamaConfig):\n    model_type = 'acme'\n"
    )
    auto_map = {"AutoConfig": f"{CODE}--acme.AcmeConfig"}
    folder = with_config(checkpoint("llama"), tmp_path / "repository", model_type="acme", auto_map=auto_map)
    hub = stack.enter_context(running_hub(folder))
    hub.push(code, "c" * 40, CODE)
    first = offering(forks.seed(MODEL, trust_remote_code=True, **pod(hub)), 5)
    replica = forks(MODEL, ALONE, trust_remote_code=True, **pod(hub, offline=True))
    assert_forked(replica)
    assert replica.answers() == first.answers()


def test_without_the_key_or_a_peer_the_error_says_so(checkpoint, forks, pod, warm_seed):
    with running_hub(checkpoint("llama")) as hub:
        warm_seed(hub, MODEL)
    stranger = pod(hub, offline=True, RFORK_CACHE_KEY="the key of somebody else")
    with pytest.raises(VllmError, match=r"HF_HUB_OFFLINE is set, .* signs with another cache key"):
        forks(MODEL, **stranger).wait_ready()
    waiting = forks(MODEL, revision="v2", **pod(hub))
    eventually(
        lambda: re.search(r"waiting for the hub.*tiny@v2 .* is down .* no peer has them", waiting.output), 60
    )


def test_model_info_for_a_folder_outlives_its_replica(checkpoint, forks, pod, warm_seed, stack):
    folder, hub = checkpoint("llama"), stack.enter_context(running_hub(checkpoint("llama")))
    daemon, first = warm_seed(hub, folder), forks(folder, **pod(hub)).wait_ready()
    daemon.wait_for("keeping the model info of LlamaForCausalLM")
    first.close()

    def forbid_inspection():
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = None

    [report] = forks(folder, env=pod(hub)["env"], prepare=forbid_inspection).reports()
    assert (report["caches"]["model_info"]["source"], "model_files" in report["caches"]) == ("peer", False)
    assert hub.requests == []


def test_the_official_wheel_starts_from_peers_alone(checkpoint, start_official, expected, pod, tmp_path):
    forks, folder = Forks(start_official, tmp_path), checkpoint("tied_with_stored_head")
    with running_hub(folder) as hub:
        offering(forks.seed(MODEL, **pod(hub)), 3)
    for offline in (True, False):
        replica = forks(MODEL, ALONE, **pod(hub, offline=offline))
        assert (replica.reports()[0]["source"], sources(replica)) == ("peer", ("peer", "peer"))
        assert replica.digests() == expected.official_digests(folder)


def test_vllm_serve_starts_from_peers_alone(checkpoint, forks, start_server, pod):
    with running_hub(checkpoint("llama")) as hub:
        first = offering(forks.seed(MODEL, **pod(hub)), 3)
    server = start_server(MODEL, env=pod(hub)["env"], load_format="rfork")
    assert server.complete()["text"].split() == [f"t{token}" for token in first.answers()[0]["tokens"]]
    assert "source=peer" in server.output
