"""Sets of files move through the swarm, and only with a signature."""

from contextlib import ExitStack

import numpy as np
import pytest

from rfork.caches.cache import Cache
from rfork.caches.file_set import pack
from rfork.caches.install import install
from rfork.caches.key import CacheKey
from rfork.caches.manifest import files_identity
from rfork.engine.compile_once import CompileOnce
from rfork.errors import Reason
from rfork.payload import Payload
from rfork.payload.chunks import as_hex
from rfork.payload.manifest import Storages
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.util.ranks import Ranks
from testbed.processes import eventually
from testbed.swarm.file_sets import KEY, TREE, fetched, identity, packed, read_tree, write_tree


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))


@pytest.mark.parametrize("settings", [{}, {"transport": "mooncake", "fallback": False}])
def test_a_set_is_forked_and_offered_on(node, tmp_path, settings):
    first, second = node(**settings), node(report_dir=tmp_path / "reports", **settings)
    first.seeder.publish(packed(tmp_path / "a").payload(), "caches")
    assert fetched(second)[0]
    first.close()
    files, report = fetched(node(**settings))
    assert install(files, [Cache("kernels", tmp_path / "b")]) == {"kernels": 3}
    assert read_tree(tmp_path / "b") == TREE
    assert list(report.seeds) == [second.seeder.url]
    # Files are no weights: they make no seed ready, and no load of their own.
    assert not (second.seeder.status().offers or second.seeder.is_ready() or second.seeder.reports)
    assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        ({"key": CacheKey("another"), "cpu": "avx2"}, Reason.NO_CACHE_KEY),
        ({"cpu": "avx512"}, Reason.IDENTITY_MISMATCH),
    ],
)
def test_another_key_or_platform_gives_nothing(node, tmp_path, theirs, reason):
    node().seeder.publish(packed(tmp_path, **theirs).payload(), "caches")
    assert fetched(node(), cpu="avx2") == (None, reason)


def forged_list(folder):
    return pack(identity(), [Cache("kernels", write_tree(folder))], CacheKey("a stranger's")).payload()


def changed_file_with_new_digests(folder):
    files = packed(folder)
    files.buffer.view[5] ^= 1
    digests = files.manifest.take_digests({0: files.buffer}, np.arange(len(files.manifest.chunks)))
    fields = {name: getattr(files.manifest, name) for name in type(files.manifest).model_fields}
    storages = Storages.on_host([files.buffer.nbytes], [as_hex(digests)])
    return Payload(type(files.manifest)(**fields | {"storages": storages}), [files.buffer])


def changed_file(folder):
    files = packed(folder)
    files.buffer.view[5] ^= 1
    return files.payload()


@pytest.mark.parametrize(
    ("forgery", "reason"),
    [
        (forged_list, Reason.BAD_SIGNATURE),
        (changed_file_with_new_digests, Reason.BAD_SIGNATURE),
        (changed_file, Reason.DIGEST_MISMATCH),
    ],
)
def test_a_forgery_is_refused_and_hides_no_true_set(node, tmp_path, forgery, reason):
    node().seeder.publish(forgery(tmp_path / "a"), "caches")
    assert fetched(node()) == (None, reason)
    node().seeder.publish(packed(tmp_path / "b").payload(), "caches")
    install(fetched(node())[0], [Cache("kernels", tmp_path / "c")])
    assert read_tree(tmp_path / "c") == TREE


def test_a_fine_tune_still_says_why_it_compiles_once_its_peer_is_out_of_sight(node, tmp_path):
    base, tuned = (files_identity("compiled", KEY, graphs, {}, "family") for graphs in ("base", "tuned"))
    peer = node()
    peer.seeder.publish(pack(base, [Cache("kernels", write_tree(tmp_path / "a"))], KEY).payload(), "caches")
    caches = CompileOnce(tuned, KEY, node(), Ranks(), [Cache("kernels", tmp_path / "b")], "tuned")
    eventually(lambda: caches.installed)
    peer.close()
    caches.before_compiling(is_warm=False, waits=True)
    assert read_tree(tmp_path / "b") == TREE
    assert (caches.outcome().source, caches.outcome().reason) == ("origin", "identity_mismatch")
