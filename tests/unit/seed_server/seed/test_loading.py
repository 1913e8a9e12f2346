"""A load's guards, in this process, where the moment of a change can be chosen."""

import os
from contextlib import ExitStack

import pytest

from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import Reason
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.payload import Payload
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.weights.extent import Extent
from rfork.weights.inventory import describe
from rfork.weights.views import View, Views
from seed_server.seed import in_memory
from seed_server.seed.cache import Item, MemoryCache
from seed_server.seed.models import identify, open_checkpoints
from testbed.warm_seed import checkpoints
from testbed.warm_seed.checkpoints import MIB, identity_of


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))


def load(folder, node, memory=None):
    settings = node.settings
    ((checkpoint, identity),) = identify(open_checkpoints([str(folder)], settings), settings)
    in_memory.hold(checkpoint, identity, memory or MemoryCache(None), Item(checkpoint.name), node)
    return node.seeder.reports[-1]


def offer_bytes(node, folder, nbytes, **settings):
    (checkpoint,) = open_checkpoints([str(folder)], node.settings)
    identity, names = identity_of(folder, **settings), checkpoint.content.offered_names()
    view = View("w", "tensor", "uint8", (nbytes,), (1,), 0, 0)
    extents = [Extent.allocate(nbytes)]
    manifest = describe(extents, Views.of([view]), identity, "checkpoint")
    node.seeder.publish(Payload(manifest, extents, names), model="other")


def overwrite_keeping_size_and_time(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + b"news")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        overwrite_keeping_size_and_time,
        lambda path: os.truncate(path, MIB),
        lambda path: (checkpoints.sharded(path.parent.with_name("new"), 2) / path.name).replace(path),
    ],
    ids=["overwritten", "truncated", "replaced"],
)
def test_a_file_that_changes_during_the_load_is_not_offered(node, folder, monkeypatch, change):
    start = CheckpointReading.start

    def change_then_read(*arguments, **keywords):
        change(folder / "model-2.safetensors")
        return start(*arguments, **keywords)

    monkeypatch.setattr(CheckpointReading, "start", change_then_read)
    ours = node()
    with pytest.raises(CheckpointError, match=r"model-2\.safetensors changed while"):
        load(folder, ours)
    assert (ours.seeder.status().offers, ours.seeder.status().intents) == ([], {})


@pytest.mark.parametrize(
    ("nbytes", "reason"), [(5 * MIB, Reason.BAD_MANIFEST), (4 * MIB, Reason.TENSOR_MISMATCH)]
)
def test_a_peer_that_offers_something_else_under_our_identity_is_passed_over(node, folder, nbytes, reason):
    offer_bytes(node(), folder, nbytes)
    memory = MemoryCache(None)
    report = load(folder, node(), memory)
    assert (report.source, report.reason, memory.used) == ("storage", reason, 4 * MIB)


def test_a_peers_size_is_checked_where_there_are_no_files_to_compare_it_with(node, folder, tmp_path):
    offer_bytes(node(), folder, 8 * MIB, weights_version="v1")
    empty = checkpoints.write(tmp_path / "empty", {})
    with pytest.raises(
        CheckpointError, match=r"needs 8\.00 MiB of memory, and --max-memory leaves 4\.00 MiB"
    ):
        load(empty, node(weights_version="v1"), MemoryCache(4 * MIB))


def test_without_fallback_storage_is_not_read(node, folder):
    with pytest.raises(CheckpointError, match="`fallback` is off"):
        load(folder, node(fallback=False))


def test_two_fine_tunes_cannot_share_a_version(folder, tmp_path):
    settings = Settings.resolve({"weights_version": "v1"})
    both = open_checkpoints([str(folder), str(checkpoints.sharded(tmp_path / "tuned", 2))], settings)
    with pytest.raises(CheckpointError, match="could get either"):
        identify(both, settings)
