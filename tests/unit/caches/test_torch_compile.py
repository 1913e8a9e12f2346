import fcntl

from rfork.caches.file_set import Growth, pack
from rfork.caches.install import install
from rfork.caches.torch_compile import GraphStamp, InductorCache
from testbed.swarm.file_sets import KEY, identity, read_tree, write_tree


def test_only_finished_kernels_move(tmp_path):
    old, new = tmp_path / 'höme "a"', tmp_path / "b"
    moved = {"ab/cab.main.so": b"1", "fxgraph/x/key/graph": b"2"}
    left = dict.fromkeys(
        ["cd/ccd.main.so", "ab/.1.2.tmp", "locks/ccd.lock", "locks/cab.lock", "precompiled_headers/h"], b""
    )
    write_tree(old, moved | left)
    with (old / "locks/ccd.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        files = pack(identity(), [InductorCache("inductor", old)], KEY)
    install(files, [InductorCache("inductor", new)])
    assert read_tree(new) == moved


def test_a_stamp_vouches_only_for_the_artifact_that_it_was_written_for(tmp_path):
    stamp = GraphStamp(write_tree(tmp_path, {"model": b"first"}) / "model")
    assert stamp.read() is None
    stamp.write("digest")
    assert stamp.read() == "digest"
    stamp.artifact.write_bytes(b"other")
    assert stamp.read() is None


def test_growth_is_seen_once_however_deep_it_lies(tmp_path):
    caches = [InductorCache("inductor", write_tree(tmp_path, {"fxgraph/x/key/graph": b"1"}))]
    growth = Growth(lambda: caches, pack(identity(), caches, KEY).manifest)
    assert not any(growth.has_new_entries() for _ in range(3))
    for name in ("fxgraph/x/key/other", "ab/kernel.py"):
        write_tree(tmp_path, {name: b"2"})
        assert [growth.has_new_entries() for _ in range(4)] == [False, True, False, False]
