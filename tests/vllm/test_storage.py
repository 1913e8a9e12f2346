"""Reading storage through other load formats, and the loader's other duties."""

import pytest
from safetensors import safe_open

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm.forks import assert_forked, assert_read_storage


@pytest.mark.parametrize(
    "settings",
    [
        {"storage_config": {"enable_multithread_load": True, "num_threads": 2}},
        {"storage_format": "runai_streamer", "storage_config": {"concurrency": 2}},
    ],
    ids=["threads", "runai"],
)
def test_storage_format_and_storage_config_reach_the_storage_loader(settings, checkpoint, forks, expected):
    seed = forks.seed(checkpoint("sharded"), settings)
    replica = forks(checkpoint("sharded"))
    assert_forked(replica)
    assert seed.answers() == replica.answers() == expected.answers(checkpoint("sharded"))


def test_an_object_store_model_forks_until_its_objects_change(checkpoint, forks, expected, object_store):
    uri = object_store.upload(checkpoint("llama"))
    forks.seed(uri, env=object_store.env)
    replica = forks(uri, env=object_store.env)
    assert_forked(replica)
    assert replica.answers() == expected.answers(checkpoint("llama"))

    object_store.upload(checkpoint("llama", seed=1))
    later = forks(uri, env=object_store.env)
    assert_read_storage(later, "identity_mismatch")
    assert later.answers() == expected.answers(checkpoint("llama", seed=1))


def use_the_loader(worker):
    from vllm.model_executor.model_loader import get_model_loader

    loader = get_model_loader(worker.vllm_config.load_config)
    loader.download_model(worker.model_config)
    return sorted(name for name, _ in loader.get_all_weights(worker.model_config, worker.get_model()))


def test_download_model_and_get_all_weights_go_to_the_storage_loader(checkpoint, forks, tmp_path):
    with running_hub(checkpoint("llama")) as hub:
        kwargs = at_the_hub(hub.env(tmp_path / "home"))
        forks.seed(MODEL, **kwargs)
        replica = forks(MODEL, download_dir=str(tmp_path / "downloads"), **kwargs)
        assert_forked(replica)
        [names] = replica.rpc(use_the_loader)
    [file] = tmp_path.glob("downloads/*/snapshots/*/*.safetensors")
    with safe_open(file, "pt") as checkpoint:
        assert names == sorted(checkpoint.keys())
