"""Whatever starts with vLLM's default loader starts with rfork, whatever the Hub does meanwhile."""

import os

import pytest
from huggingface_hub import snapshot_download

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.processes import eventually
from testbed.real_vllm import options
from testbed.real_vllm.forks import assert_forked, assert_read_storage, status
from testbed.warm_seed.processes import running_seed

ALONE = {"serve": False}
ADAPTER = "acme/adapter"


@pytest.fixture
def pod(tmp_path):
    """The options of an instance whose cache has only the files that match `cached`."""

    def prepare(hub, name="pod", *, cached=None, offline=False):
        env = hub.env(tmp_path / name, offline=offline)
        if cached:
            snapshot_download(MODEL, endpoint=hub.url, cache_dir=env["HF_HUB_CACHE"], allow_patterns=cached)
        return at_the_hub(env)

    return prepare


@pytest.fixture
def daemon(tmp_path, host_tmpdir):
    return lambda hub, **env: running_seed(
        MODEL, env=hub.env(tmp_path / "seed") | {"TMPDIR": str(host_tmpdir)} | env
    )


def is_offline(_llm_or_worker):
    from huggingface_hub import is_offline_mode

    return is_offline_mode(), os.environ["HF_HUB_OFFLINE"]


@pytest.mark.parametrize(
    "cached", [None, "config.json"], ids=["an empty cache", "a download that was cut short"]
)
def test_the_first_replica_waits_out_an_outage_and_offers_everything(
    cached, checkpoint, forks, expected, pod
):
    with running_hub(folder := checkpoint("tied_with_stored_head")) as hub:
        arguments = pod(hub, cached=cached)
        hub.fail(504, seconds=2)
        hub.fail(429, seconds=1, on="cdn", header="Retry-After")
        hub.fail(429, seconds=1, on="cdn", after=3, header="Retry-After")
        first = forks.seed(MODEL, **arguments)
        assert first.answers() == expected.answers(folder)
        assert first.reports()[0]["identity"]["content"].startswith("hub:")
        eventually(lambda: len(first.rpc(status)[0]["file_offers"]) == 3, 60)
        assert hub.downloads == []


def test_a_gated_model_is_read_with_vllms_token(checkpoint, forks, expected, pod):
    with running_hub(folder := checkpoint("llama")) as hub:
        hub.token = "hf_private"
        # vLLM does not give that token to the tokenizer.
        first = forks.seed(MODEL, hf_token=hub.token, skip_tokenizer_init=True, **pod(hub))
        assert first.answers() == expected.answers(folder)
    assert {request.authorization for request in hub.log if request.route == "cdn"} == {None}


def test_a_replica_that_started_in_an_outage_later_loads_an_adapter(checkpoint, forks, expected, pod):
    folder, adapter = checkpoint("llama"), checkpoint("lora")
    with running_hub(folder) as hub:
        hub.push(adapter, "a" * 40, ADAPTER)
        arguments, hub.outage = pod(hub, cached="*"), 503
        replica = forks(MODEL, ALONE, **arguments, **options.LORA).wait_ready()
        assert "Retrying" not in replica.output
        hub.outage = None
        assert replica.answers(ADAPTER) == expected.answers(folder, lora=adapter, **options.LORA)
        assert [replica.call(is_offline), *replica.rpc(is_offline)] == [(False, "0")] * 2


def test_small_files_from_a_peer_do_not_shorten_the_wait_for_weights(
    checkpoint, forks, expected, pod, daemon
):
    with running_hub(folder := checkpoint("sharded")) as hub, daemon(hub, RFORK_WEIGHTS_VERSION="other"):
        hub.outage = 503
        replica = forks(MODEL, ALONE | {"shared_reading": "never"}, **pod(hub))
        eventually(lambda: "Retrying" in replica.output, 60)
        hub.outage = None
        assert_read_storage(replica, "identity_mismatch")
        assert replica.reports()[0]["caches"]["model_files"]["source"] == "peer"
    assert replica.answers() == expected.answers(folder)


def test_a_peer_spares_the_wait_if_the_hub_fails_after_its_first_answer(
    checkpoint, forks, expected, pod, daemon
):
    with running_hub(folder := checkpoint("tied_with_stored_head")) as hub, daemon(hub):
        hub.fail(429, seconds=600, after=1, header="RateLimit")
        replica = forks(MODEL, ALONE, **pod(hub))
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder)


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "in an outage"])
def test_mistrals_format_with_no_config_json_starts_from_a_peer(
    offline, checkpoint, forks, expected, pod, daemon
):
    with running_hub(folder := checkpoint("mistral")) as hub, daemon(hub):
        hub.outage = 503
        replica = forks(MODEL, ALONE, **pod(hub, offline=offline))
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder)
    assert replica.call(is_offline) == (offline, str(int(offline)))


@pytest.mark.parametrize("caches", ["auto", "off"])
def test_a_cache_with_one_shard_starts_offline_from_a_peer(caches, checkpoint, forks, expected, pod, daemon):
    with running_hub(folder := checkpoint("sharded")) as hub, daemon(hub):
        arguments = pod(hub, cached=["*.json", "model-00001-*"], offline=True)
        replica = forks(MODEL, ALONE | {"caches": caches}, **arguments)
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder)
