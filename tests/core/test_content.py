"""A checkpoint's content identity: copies share it and fine-tunes do not."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from rfork.weights.content import folder_content, hub_content
from rfork.weights.safetensors_file import CheckpointError

COMMIT = "0123456789abcdef" * 2 + "01234567"
SAVERS = {"model.safetensors": save_file, "pytorch_model.bin": torch.save}


def save(folder, file="model.safetensors", changed=None):
    tensors = {"small": torch.arange(100.0), "large": torch.arange(100_000.0), "last": torch.ones(50_000)}
    if changed:
        tensors[changed] += 1
    folder.mkdir(parents=True, exist_ok=True)
    SAVERS[file](tensors, folder / file)
    return folder / file


@pytest.mark.parametrize("file", SAVERS)
def test_a_copy_elsewhere_is_the_same_content(tmp_path, file):
    save(tmp_path / "a", file)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b" / file, (0, 0))
    (tmp_path / "b" / "README.md").write_text("mine")
    (tmp_path / "b" / "optimizer.pt").write_text("state")
    assert folder_content(tmp_path / "a") == folder_content(tmp_path / "b") is not None


@pytest.mark.parametrize("file", SAVERS)
@pytest.mark.parametrize("changed", ["small", "large", "last"])
def test_one_changed_tensor_shows_with_path_size_and_mtime_kept(tmp_path, file, changed):
    before, content = save(tmp_path, file).stat(), folder_content(tmp_path)
    path = save(tmp_path, file, changed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert folder_content(tmp_path) != content


def test_the_index_decides_which_tensors_load_so_it_counts(tmp_path):
    save(tmp_path / "shards")
    contents = set()
    for name in ("small", "large"):
        index = {"weight_map": {name: "shards/model.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        contents.add(folder_content(tmp_path))
    assert len(contents - {None}) == 2


def test_a_hub_snapshot_is_its_commit_until_someone_replaces_a_file(tmp_path):
    snapshot = tmp_path / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    save(tmp_path / "blobs").rename(tmp_path / "blobs" / "hash")
    (snapshot / "model.safetensors").symlink_to("../../blobs/hash")
    assert folder_content(snapshot) == hub_content(COMMIT)
    (snapshot / "model.safetensors").unlink()
    save(snapshot, changed="small")
    assert folder_content(snapshot).startswith("files:")


def test_a_folder_without_weights_or_with_only_lfs_pointers_has_no_content(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert folder_content(tmp_path) is None
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert folder_content(tmp_path) is None


@pytest.mark.parametrize("kept", [0, 20, 1000])
def test_a_truncated_file_is_named(tmp_path, kept):
    os.truncate(save(tmp_path), kept)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        folder_content(tmp_path)


def test_a_damaged_bin_is_named(tmp_path):
    path = save(tmp_path, "pytorch_model.bin")
    path.write_bytes(path.read_bytes().replace(b"PK\x01\x02", b"????"))
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
        folder_content(tmp_path)
