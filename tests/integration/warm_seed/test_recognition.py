"""Beside a seed, `read_checkpoint` gives what storage holds now, even where a file's metadata says little."""

import shutil
import tempfile
from pathlib import Path

import pytest

import rfork
from testbed.stores import running_store
from testbed.warm_seed import checkpoints
from testbed.warm_seed.readers import digests, stored_digests

pytestmark = pytest.mark.slow

SHARD = "model-2.safetensors"


def read(model, **settings):
    with rfork.read_checkpoint(str(model), serve=False, **settings) as tensors:
        return digests(tensors), tensors.report.source


@pytest.fixture
def store(monkeypatch):
    with running_store() as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        yield store


@pytest.fixture
def patched(folder, tmp_path):
    """A fine-tune that differs from `folder` in one byte, which no sample covers."""
    copy = shutil.copytree(folder, tmp_path / "patched")
    checkpoints.edit(copy / SHARD)
    return copy


@pytest.mark.parametrize("etag", ["0" * 32 + "-1", "0123456789abcdef" * 2, "1"])
def test_objects_that_share_an_etag_are_told_apart(etag, store, seed, folder, patched):
    store.etag = lambda _: etag
    base, tuned = store.upload(folder, "base"), store.upload(patched, "tuned")
    seeds = [seed(base, env=store.env).url]
    assert read(base, seeds=seeds) == (stored_digests(folder), "peer")
    assert read(tuned, seeds=seeds) == (stored_digests(patched), "storage")

    store.upload(patched, "base")
    store.modified[f"base/{SHARD}"] += 1
    assert read(base, seeds=seeds) == (stored_digests(patched), "storage")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_odd_keys_beside_the_model_do_not_matter(scheme, store, folder):
    model, store.page_size = store.upload(folder, scheme=scheme), 2
    for key in ("logs//run.txt", "/x", "../up", "./here", "tab\tbell\x07", "a b+c%2F&<é>", "directory/"):
        store.objects[f"model/{key}"] = b"other"
    assert read(model) == (stored_digests(folder), "storage")


@pytest.fixture(params=["a disk", "tmpfs"])
def volume(request, folder):
    if request.param == "a disk":
        yield folder
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield shutil.copytree(folder, Path(memory, "model"))


@pytest.mark.parametrize("was_open", [False, True], ids=["mapped later", "mapped all along"])
def test_an_edit_through_a_memory_map_is_detected(volume, was_open, seed):
    with checkpoints.mapped(volume / SHARD) as change_a_byte:
        if was_open:
            change_a_byte()  # Its page is now dirty, so the next write to it changes no time.
            seeds = [seed(volume).url]
            assert read(volume, seeds=seeds) == (stored_digests(volume), "peer")
            change_a_byte()
    if not was_open:
        seeds = [seed(volume).url]
        assert read(volume, seeds=seeds) == (stored_digests(volume), "peer")
        with checkpoints.mapped(volume / SHARD) as change_a_byte:
            change_a_byte()
    assert read(volume, seeds=seeds) == (stored_digests(volume), "storage")
