"""How seeds come to know that they hold the same files. In this process, where hashing can be held back."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rfork.checkpoint import hashing
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.loading.stored_chunks import StoredChunks
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from seed_server.seed import in_memory
from seed_server.seed.cache import Item, MemoryCache
from seed_server.seed.mirror import Mirror
from seed_server.seed.models import identify, open_checkpoints
from seed_server.seed.poller import Poller
from testbed.hub import MODEL, running_hub
from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.warm_seed import checkpoints
from testbed.warm_seed.checkpoints import edit


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))


@pytest.fixture(params=["this host", "planner"])
def discovery(request):
    with ExitStack() as stack:
        yield {"planner": stack.enter_context(running_planner()).url} if request.param == "planner" else {}


@pytest.fixture
def held_back(monkeypatch):
    """No file is hashed until this event is set."""
    event, real = threading.Event(), hashing._hash
    event.paths = []
    monkeypatch.setattr(
        hashing, "_hash", lambda f, tell: (event.paths.append(f.path), event.wait(60), real(f, tell))[2]
    )
    yield event
    event.set()


def load(folder, node):
    settings = node.settings
    ((checkpoint, identity),) = identify(open_checkpoints([str(folder)], settings), settings)
    in_memory.hold(checkpoint, identity, MemoryCache(None), Item(checkpoint.name), node)
    node.seeder.flush_announcements()
    return node.seeder.reports[-1]


def names(node):
    return node.seeder.status().offers[0].content_names


def patched(folder, copy):
    edit(shutil.copytree(folder, copy) / "model-1.safetensors")
    return copy


def test_cold_seeds_elect_one_reader_for_each_folder(node, discovery, folder, tmp_path):
    folders = [folder] * 3 + [patched(folder, tmp_path / "patched")] * 2
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(load, folders, [node(**discovery) for _ in folders]))
    assert sorted(report.source for report in reports[:3]) == ["peer", "peer", "storage"]
    assert sorted(report.source for report in reports[3:]) == ["peer", "storage"]


@pytest.mark.parametrize("fallback", [True, False])
def test_a_reader_that_finishes_just_as_it_is_joined_is_used_as_a_seed(node, folder, monkeypatch, fallback):
    first, go_on = node(), threading.Event()
    read, manifest_of = StoredChunks.read, Finder.manifest_of

    def readings():
        return [offer for offer in first.seeder.status().offers if not offer.complete]

    def too_late(*arguments):
        go_on.set()
        eventually(lambda: not readings(), 30)
        return manifest_of(*arguments)

    monkeypatch.setattr(StoredChunks, "read", lambda *arguments: (go_on.wait(60), read(*arguments)))
    monkeypatch.setattr(Finder, "manifest_of", too_late)
    with ThreadPoolExecutor() as pool:
        pool.submit(load, folder, first)
        eventually(readings, 30)
        report = load(folder, node(fallback=fallback))
    assert (report.source, list(report.seeds), report.attempts) == ("peer", [first.seeder.url], [])


@pytest.mark.parametrize("label", [{}, {"weights_version": "v1"}], ids=["plain", "one version"])
def test_a_fine_tune_does_not_wait_for_the_reader_of_its_base(
    node, discovery, folder, tmp_path, monkeypatch, label
):
    reading, go_on, read = threading.Event(), threading.Event(), StoredChunks.read
    first = {}

    def slowly(storage, *arguments):
        if storage is first.setdefault("storage", storage):
            reading.set()
            go_on.wait(60)
        read(storage, *arguments)

    monkeypatch.setattr(StoredChunks, "read", slowly)
    with ThreadPoolExecutor() as pool:
        pool.submit(load, folder, node(**discovery, **label))
        assert reading.wait(30)
        report = load(patched(folder, tmp_path / "patched"), node(wait_timeout=5, **discovery, **label))
        go_on.set()
    assert (report.source, "wait" in report.phases) == ("storage", False)


def test_a_shared_volume_is_recognised_before_anything_is_hashed(node, discovery, folder, held_back):
    assert [load(folder, node(**discovery)).source for _ in range(2)] == ["storage", "peer"]
    assert len(held_back.paths) == len(set(held_back.paths)) <= 2  # The first seed's, in the background.


def test_a_copy_hashes_beside_the_seed_and_waits_for_it(node, discovery, folder, tmp_path, held_back):
    load(folder, node(**discovery))
    with ThreadPoolExecutor() as pool:
        copying = pool.submit(load, shutil.copytree(folder, tmp_path / "copy"), node(**discovery))
        eventually(lambda: len(held_back.paths) == 4)
        held_back.set()
        assert copying.result(30).source == "peer"


def test_the_wait_for_a_seeds_hash_ends(node, folder, tmp_path, held_back):
    copy = shutil.copytree(folder, tmp_path / "copy")
    held_back.set()
    open_checkpoints([str(copy)], Settings())[0].content.hash()
    held_back.clear()
    load(folder, node())
    assert load(copy, node(wait_timeout=0.3)).source == "storage"


def test_forks_and_mirrors_pass_on_a_hash_that_came_later(node, folder, tmp_path, held_back):
    first, second, mirror = node(), node(), node()
    load(folder, first)
    load(folder, second)
    assert Mirror(mirror, mirror.seeder, MemoryCache(None), Poller(mirror.peers), ()).step()
    held_back.set()
    eventually(lambda: names(second).sha256 and names(mirror).sha256)
    for number, seed in enumerate((second, mirror)):
        copy = shutil.copytree(folder, tmp_path / str(number))
        assert load(copy, node(seeds=seed.seeder.url)).source == "peer"


def test_a_patch_between_samples_differs_in_content_alone(node, discovery, folder, tmp_path):
    load(folder, node(**discovery))
    report = load(patched(folder, tmp_path / "patched"), node(**discovery))
    assert (report.source, report.reason) == ("storage", "no_seed")
    assert [list(attempt.differences) for attempt in report.attempts] == [["content"]]


def test_weights_accepted_on_samples_are_not_offered_as_this_folders(node, folder, tmp_path):
    load(folder, node())
    copy, sampled = patched(folder, tmp_path / "patched"), node(content_check="sampled")
    assert load(copy, sampled).source == "peer"
    assert load(copy, node(seeds=sampled.seeder.url)).source == "storage"


def test_without_files_the_format_must_pick_the_seeds_family(node, folder, tmp_path):
    checkpoints.write(folder, {"consolidated.safetensors": {"w": checkpoints.noise(64, 1)}})
    load(folder, node(weights_version="v1"))
    empty = checkpoints.write(tmp_path / "empty", {})
    assert load(empty, node(weights_version="v1", storage_format="mistral")).source == "peer"
    with pytest.raises(CheckpointError, match="storage_format is 'hf' here"):
        load(empty, node(weights_version="v1", storage_format="hf"))


@pytest.mark.slow
def test_a_hub_id_matches_a_local_copy_of_its_files(seed, folder, tmp_path):
    seed(folder)
    with running_hub(folder) as hub:
        # With caches, it would ask the hub for the headers, to offer them with the small files.
        by_id = seed(MODEL, env=hub.env(tmp_path / "home") | {"RFORK_CACHES": "off"})
    assert ([report.source for report in by_id.reports()], hub.downloads + hub.ranges) == (["peer"], [])
