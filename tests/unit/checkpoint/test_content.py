"""A checkpoint's names: copies share one, and no edit leaves one as it was."""

import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import save_file

from rfork.checkpoint import hashing
from rfork.checkpoint.content import Content, Selection, checkpoint_identity
from rfork.checkpoint.locations import LocalFolder
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats
from rfork.checkpoint.stamps import Stamp
from rfork.errors import ForkError
from rfork.protocol.identity import Identity
from rfork.settings import Settings
from testbed.hub import MODEL, running_hub
from testbed.warm_seed.checkpoints import BETWEEN_SAMPLES, edit

FILE = "model.safetensors"
SAVERS = {FILE: save_file, "pytorch_model.bin": torch.save}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return tmp_path / "user-cache"


@pytest.fixture
def hashed(monkeypatch):
    """The paths that were read through."""
    paths, real = [], hashing._hash
    monkeypatch.setattr(hashing, "_hash", lambda file, tell: paths.append(file.path) or real(file, tell))
    return paths


@pytest.fixture
def download(tmp_path):
    """`download(**options)`: huggingface_hub's own download of `tmp_path / "hub"`."""
    with running_hub(save(tmp_path / "hub").parent) as hub:
        api = HfApi(endpoint=hub.env(tmp_path)["HF_ENDPOINT"], token=False)
        yield (
            lambda **options: (
                tmp_path / api.snapshot_download(MODEL, cache_dir=tmp_path / "hub-cache", **options)
            )
        )


def save(folder, file=FILE, changed=None):
    tensors = {"small": torch.arange(100.0), "large": torch.arange(100_000.0), "last": torch.ones(50_000)}
    if changed:
        tensors[changed] += 1
    folder.mkdir(parents=True, exist_ok=True)
    SAVERS[file](tensors, folder / file)
    return folder / file


def content(folder, file=FILE, **settings):
    return Content(lambda: Selection(("auto",), LocalFolder(folder).describe([file])), Settings(**settings))


def matches_once_hashed(ours, names):
    ours.hash()
    return ours.matches(names)


def test_the_same_files_match_without_being_read(tmp_path, hashed):
    save(tmp_path / "a")
    (tmp_path / "mount").symlink_to("a")
    assert content(tmp_path / "mount").matches(content(tmp_path / "a").names)
    assert hashed == []


@pytest.mark.parametrize("file", SAVERS)
def test_a_copy_matches_after_one_hash_which_is_remembered(tmp_path, file, hashed):
    seed = content(save(tmp_path / "a", file).parent, file).all_names()
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    ours = content(copy, file)
    assert (ours.matches(seed), ours.might_match(seed)) == (False, True)
    assert matches_once_hashed(ours, seed)
    assert content(copy, file).matches(seed)
    assert hashed == [tmp_path / "a" / file, copy / file]


def test_any_one_byte_edit_changes_the_content_name(tmp_path):
    path = save(tmp_path / "a")
    for offset in random.Random(0).sample(range(1000, path.stat().st_size), 12):
        before = content(path.parent).all_names()
        edit(path, offset)
        assert not matches_once_hashed(content(path.parent), before)


@pytest.mark.parametrize(("tick", "turns"), [(10**7, 5), (10**9, 1)], ids=["10 ms", "1 s"])
def test_an_edit_within_the_clock_tick_of_a_stamp_is_detected(tmp_path, monkeypatch, tick, turns):
    real = Stamp.of
    monkeypatch.setattr(Stamp, "of", lambda f: (s := real(f))._replace(ctime=s.ctime // tick * tick))
    path = save(tmp_path / "a")
    for _ in range(turns):
        edit(path, BETWEEN_SAMPLES + 1)
        before = content(path.parent).names
        edit(path)
        assert not content(path.parent).matches(before)


def test_samples_rule_out_a_fine_tune_without_hashing_it(tmp_path):
    seed = content(save(tmp_path / "a").parent).all_names()
    assert not content(save(tmp_path / "b", changed="large").parent).might_match(seed)


def test_samples_count_as_a_match_only_with_content_check_sampled(tmp_path, hashed):
    base, patched = save(tmp_path / "a").parent, save(tmp_path / "b").parent
    edit(patched / FILE)
    sampled = content(patched, content_check="sampled")
    assert not matches_once_hashed(content(base), sampled.names)
    assert matches_once_hashed(sampled, content(base).all_names())
    assert hashed == [base / FILE]


@pytest.mark.parametrize("file", SAVERS)
@pytest.mark.parametrize("changed", ["small", "large", "last"])
def test_samples_see_a_changed_tensor(tmp_path, file, changed):
    before = content(save(tmp_path / "a", file).parent, file, content_check="sampled")
    after = content(save(tmp_path / "a", file, changed).parent, file, content_check="sampled")
    assert not after.matches(before.names)


def test_a_file_that_changes_while_it_is_hashed_gets_no_hash(tmp_path, monkeypatch, cache):
    ours, real = content(save(tmp_path / "a").parent), hashing._hash
    monkeypatch.setattr(hashing, "_hash", lambda file, _: real(file, lambda _: edit(file.path)))
    assert ours.all_names().sha256 is None
    assert [entry.read_text() for entry in cache.glob("rfork/*/*")] == [""]
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while"):
        ours.check_unchanged()


def test_a_damaged_or_unwritable_cache_is_harmless(tmp_path, cache):
    folder = save(tmp_path / "a").parent
    sha256 = content(folder).all_names().sha256
    [entry] = cache.glob("rfork/sha256-v2/*")
    for damage in (b"0" * 64 + entry.read_bytes()[64:], b"\xff\xfe", b""):
        entry.write_bytes(damage)
        assert content(folder).all_names().sha256 == sha256
    shutil.rmtree(cache)
    cache.touch()
    assert content(folder).all_names().sha256 == sha256


@pytest.mark.parametrize("age", [1, 3600], ids=["hashed at once", "hashed an hour later"])
def test_a_hash_of_format_1_opens_unless_the_file_could_still_change_unseen(tmp_path, cache, hashed, age):
    path = save(tmp_path / "a")
    sha256 = content(path.parent).all_names().sha256
    [entry] = (cache / "rfork/sha256-v2").rename(cache / "rfork/sha256-v1").iterdir()
    os.utime(entry, (path.stat().st_ctime + age,) * 2)
    assert content(path.parent).all_names().sha256 == sha256
    assert hashed == [path] * (2 if age == 1 else 1)


def test_ranks_of_one_host_hash_once(tmp_path, hashed):
    folder = save(tmp_path / "a").parent
    with ThreadPoolExecutor() as pool:
        names = list(pool.map(Content.all_names, [content(folder) for _ in range(4)]))
    assert len({name.sha256 for name in names} - {None}) == len(hashed) == 1


@pytest.mark.parametrize("local_dir", [None, "local"])
def test_a_download_is_known_without_reading_until_it_is_edited(tmp_path, download, hashed, local_dir):
    options = {"local_dir": local_dir and tmp_path / local_dir}
    folder = download(**options)
    pristine = content(folder).names
    assert pristine.origins[0].startswith("hub:")
    assert matches_once_hashed(content(tmp_path / "hub"), pristine)
    assert hashed == [tmp_path / "hub" / FILE]

    edit(folder / FILE)
    assert not matches_once_hashed(content(folder), pristine)
    assert not matches_once_hashed(content(download(**options)), pristine)


def test_an_edit_within_the_clock_tick_of_a_download_is_detected(download):
    link = download() / FILE
    pristine = content(link.parent).names
    edit(link)
    os.utime(link, ns=(link.stat().st_ctime_ns,) * 2, follow_symlinks=False)
    assert not matches_once_hashed(content(link.parent), pristine)


@pytest.mark.parametrize("keeps_times", [True, False])
@pytest.mark.parametrize("local_dir", [None, "local"])
def test_a_copy_of_an_edited_download_is_hashed(tmp_path, download, local_dir, keeps_times):
    folder = download(local_dir=local_dir and tmp_path / local_dir)
    pristine = content(folder).names
    edit(folder / FILE)
    root = folder if local_dir else folder.parents[1]
    # Files before records and links, as in a download. A real checkpoint takes a while.
    for path in sorted(root.rglob("*"), key=lambda path: (".cache" in path.parts, path)):
        if not path.is_dir():
            target = tmp_path / "copy" / path.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copy2 if keeps_times else shutil.copy)(path, target, follow_symlinks=False)
            time.sleep(0.01)
    assert not matches_once_hashed(content(tmp_path / "copy" / folder.relative_to(root)), pristine)


def test_a_link_that_is_pointed_at_another_blob_is_not_its_commit(download):
    snapshot = download()
    pristine = content(snapshot).names
    blob = shutil.copyfile(snapshot / FILE, snapshot.parents[1] / "blobs" / ("f" * 64))
    edit(blob)
    (snapshot / FILE).unlink()
    (snapshot / FILE).symlink_to(blob)
    assert not matches_once_hashed(content(snapshot), pristine)


@pytest.mark.parametrize(
    "name", ["params.json", "hf_quant_config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
)
def test_a_version_does_not_stand_in_for_side_files(tmp_path, name):
    (tmp_path / "2_Dense").mkdir()
    modules = [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    keys = []
    for text in (None, "1", "2"):
        if text:
            (tmp_path / name).write_text(text)
        keys.append(checkpoint_identity(None, LocalFolder(tmp_path), Settings(weights_version="v1")).key)
    assert len(set(keys)) == 3


def test_storage_format_auto_matches_the_format_that_it_would_pick():
    both = ["consolidated.safetensors", FILE]
    assert alike_formats("auto", both) == ("auto", "mistral")
    assert alike_formats("safetensors", both) == ("hf",)
    assert alike_formats("safetensors", [FILE]) == ("hf", "auto")


def test_a_seed_of_the_first_release_is_said_to_be_one(tmp_path):
    ours = checkpoint_identity("hub:1", LocalFolder(tmp_path), Settings())
    with pytest.raises(ForkError, match="older rfork release"):
        ours.check_accepts(Identity(content="hub:1", traits={"layout": "checkpoint"}))
