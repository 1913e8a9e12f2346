"""Under HF_HUB_OFFLINE, a cache that has the small files and no weights forks, with no cache key."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm import options
from testbed.real_vllm.forks import assert_forked
from testbed.real_vllm.processes import VllmError
from testbed.warm_seed.processes import running_seed

ALONE = {"serve": False}


@pytest.fixture
def offline(tmp_path):
    """The options of a pod that has downloaded all but `lacking`, and is now offline."""

    def prepare(hub, home="pod", lacking="*.safetensors"):
        env = hub.env(tmp_path / home, offline=True)
        snapshot_download(
            MODEL, endpoint=env["HF_ENDPOINT"], cache_dir=env["HF_HUB_CACHE"], ignore_patterns=lacking
        )
        return at_the_hub(env)

    return prepare


def test_an_offline_snapshot_forks_only_from_its_own_commit(checkpoint, forks, expected, offline, tmp_path):
    folder = checkpoint("tied_with_stored_head")
    with running_hub(folder) as hub:
        pod = offline(hub)
        forks.seed(MODEL, **offline(hub, "seed", lacking=None))
        hub.push(checkpoint("tied_with_stored_head", seed=1), "b" * 40)
        later = offline(hub, "later")
    replica = forks(MODEL, ALONE, **pod)
    assert_forked(replica)
    assert replica.answers() == expected.answers(folder)
    with pytest.raises(VllmError, match=r"no_seed.*it offers other weights"):
        forks(MODEL, ALONE, **later).wait_ready()


def test_an_offline_snapshot_learns_the_headers_from_a_checkpoint_seed(
    checkpoint, forks, expected, offline, tmp_path, host_tmpdir
):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "repository")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with (
        running_hub(folder) as hub,
        running_seed(MODEL, env=hub.env(tmp_path / "seed") | {"TMPDIR": str(host_tmpdir)}),
    ):
        replica = forks(MODEL, ALONE, **offline(hub))
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(checkpoint("llama"))


def test_a_dense_layer_is_not_left_out(checkpoint, forks, offline, tmp_path, host_tmpdir):
    without_small_files = {"TMPDIR": str(host_tmpdir), "RFORK_CACHES": "off"}
    with (
        running_hub(checkpoint("with_dense")) as hub,
        running_seed(MODEL, env=hub.env(tmp_path / "seed") | without_small_files),
        pytest.raises(VllmError, match="files of a Dense layer"),
    ):
        forks(MODEL, ALONE, **offline(hub), **options.EMBEDDING).wait_ready()
