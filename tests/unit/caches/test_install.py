"""Entries are installed whole, inside their folder, and never over what is there."""

import json
import os
import resource
import signal
import time

import pytest

from rfork.caches import install as installing
from rfork.caches.cache import Cache
from rfork.caches.file_set import FileSet, pack
from rfork.caches.install import install
from rfork.caches.manifest import MAX_BYTES, STAGING_PREFIX, FileManifest
from rfork.errors import ForkError, Reason
from rfork.payload.manifest import fingerprint_of
from testbed.swarm.file_sets import KEY, TREE, identity, packed, read_tree, write_tree


def in_a_child(work):
    if not (pid := os.fork()):
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return pid


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_modes_and_times_are_kept(tmp_path):
    source = write_tree(tmp_path / "a")
    (source / "kernel/code.so").chmod(0o4755)
    os.utime(source / "plan.json", ns=(5, 123456789))
    install(pack(identity(), [Cache("kernels", source)], KEY), [Cache("kernels", tmp_path / "b")])
    assert read_tree(tmp_path / "b") == TREE
    assert (tmp_path / "b/kernel/code.so").stat().st_mode & 0o7100 == 0o100
    assert (tmp_path / "b/plan.json").stat().st_mtime_ns == 123456789


def test_a_local_entry_is_neither_replaced_nor_mixed(tmp_path):
    local = {"kernel/other.so": b"local", "plan.json": b"local"}
    folder = write_tree(tmp_path / "b", local)
    assert install(packed(tmp_path / "a"), [Cache("kernels", folder)]) == {"kernels": 1}
    assert read_tree(folder) == local | {"empty": b""}


class Nested(Cache):
    def entries(self):
        return sorted(self.folder.glob("*/*"))


def test_links_are_neither_offered_nor_followed(tmp_path):
    outside = write_tree(tmp_path / "outside", {"secret": b"secret"})
    source = write_tree(
        tmp_path / "a", {"x/plain": b"1", "y/plain": b"2", "y/taken": b"3", "y/with/file": b"4"}
    )
    (source / "linked").symlink_to(outside)
    (source / "y/link").symlink_to(outside / "secret")
    (source / "y/with/link").symlink_to(outside / "secret")
    files = pack(identity(), [Nested("kernels", source)], KEY)
    assert [entry.name for entry in files.manifest.entries] == ["x/plain", "y/plain", "y/taken"]

    (tmp_path / "b/y").mkdir(parents=True)
    (tmp_path / "b/x").symlink_to(outside)
    (tmp_path / "b/y/taken").symlink_to(outside / "not there")
    assert install(files, [Nested("kernels", tmp_path / "b")]) == {"kernels": 1}
    assert read_tree(outside) == {"secret": b"secret"}


def edited(files, edit):
    manifest = json.loads(files.manifest.body)
    edit(manifest)
    body = json.dumps(manifest).encode()
    return FileManifest.parse(body, fingerprint_of(body))


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "/etc/x", "a//b", ".", "", "a\0b", "a\nb", f"{STAGING_PREFIX}1/x"]
)
def test_a_name_that_leaves_the_folder_is_refused(tmp_path, name):
    def rename(manifest):
        manifest["entries"][0]["name"] = manifest["entries"][0]["files"][0]["name"] = name

    with pytest.raises(ForkError, match="not a plain path"):
        edited(packed(tmp_path), rename)


def oversized(manifest):
    manifest["entries"][0]["files"][0]["size"] = MAX_BYTES


def outside_its_entry(manifest):
    manifest["entries"][0]["files"][0]["name"] = "plan.json"


def too_short(manifest):
    manifest["entries"].pop()


@pytest.mark.parametrize(
    ("edit", "words"), [(oversized, "4 GiB"), (outside_its_entry, "outside"), (too_short, "do not fill")]
)
def test_a_list_that_does_not_add_up_is_refused(tmp_path, edit, words):
    with pytest.raises(ForkError, match=words):
        edited(packed(tmp_path), edit)


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest["identity"].update(content="other graphs"),
        lambda manifest: manifest["labels"].update(commit="0"),
        lambda manifest: manifest["folders"].update(kernels="/"),
        lambda manifest: manifest["entries"][0]["files"][0].update(executable=True),
        lambda manifest: manifest["entries"][0]["files"][0].update(sha256="0" * 64),
    ],
)
def test_the_signature_covers_every_field(tmp_path, edit):
    files = packed(tmp_path)
    FileSet(edited(files, lambda _: None), KEY)
    with pytest.raises(ForkError, match="bad_signature"):
        FileSet(edited(files, edit), KEY)


def test_a_changed_file_installs_nothing(tmp_path):
    files = packed(tmp_path / "a")
    files.buffer.view[-2] ^= 1
    with pytest.raises(ForkError, match=r"plan\.json is not the file that was signed"):
        install(files, [Cache("kernels", tmp_path / "b")])
    assert not (tmp_path / "b").exists()


def test_a_disk_that_fills_up_gets_nothing(tmp_path):
    files = packed(tmp_path / "a")

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(ForkError) as caught:
            install(files, [Cache("kernels", tmp_path / "b")])
        assert caught.value.reason is Reason.CANNOT_INSTALL

    assert status_of(in_a_child(work)) == 0
    assert not list((tmp_path / "b").iterdir())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(ForkError, match="cannot write into /proc/rfork"):
        install(packed(tmp_path), [Cache("kernels", tmp_path / "/proc/rfork")])


@pytest.mark.parametrize("step", ["_stage", "_move"])
def test_a_kill_leaves_only_whole_entries_and_the_next_install_clears_up(tmp_path, step):
    files, cache = packed(tmp_path / "a"), Cache("kernels", tmp_path / "b")

    def work():
        calls, original = iter([False, False, True]), getattr(installing, step)
        setattr(
            installing, step, lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) else original(*a)
        )
        install(files, [cache])

    assert status_of(in_a_child(work)) == -signal.SIGKILL
    offered = [f.name for entry in pack(identity(), [cache], KEY).manifest.entries for f in entry.files]
    assert offered == {"_stage": [], "_move": ["empty", "kernel/code.so", "kernel/deep/meta.json"]}[step]
    for abandoned in cache.folder.glob(f"{STAGING_PREFIX}*"):
        os.utime(abandoned, (time.time() - 3600,) * 2)
    install(files, [cache])
    assert read_tree(cache.folder) == TREE


def test_many_install_into_one_folder_at_once(tmp_path):
    trees = [{f"entry {e}/{part}": bytes([n]) * 999 for e in range(50) for part in "abc"} for n in range(4)]
    sets = [packed(tmp_path / str(n), tree=tree) for n, tree in enumerate(trees)]
    cache = Cache("kernels", tmp_path / "shared")
    children = [in_a_child(lambda files=files: install(files, [cache])) for files in sets]
    assert [status_of(pid) for pid in children] == [0] * 4
    assert read_tree(cache.folder).keys() == trees[0].keys()
    assert all(len(set(read_tree(entry).values())) == 1 for entry in cache.folder.iterdir())
