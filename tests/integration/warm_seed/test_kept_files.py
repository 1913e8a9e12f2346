"""rfork-seed keeps the sets of files that replicas have offered."""

import itertools
import os
import tempfile
from contextlib import ExitStack

import pytest
from xxhash import xxh3_64_intdigest

from rfork.caches.cache import Cache
from rfork.caches.file_set import FileSet, pack
from rfork.caches.install import install
from rfork.caches.key import CacheKey
from rfork.caches.manifest import FileManifest
from rfork.errors import SettingsError
from rfork.payload.manifest import Storages
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.util import threads
from seed_server.seed.disk_cache import DiskCache
from seed_server.seed.file_keeper import FileKeeper
from seed_server.seed.poller import Poller
from testbed.planner.processes import running_planner
from testbed.processes import eventually, free_port
from testbed.swarm.file_sets import KEY, TREE, fetched, identity, packed, read_tree, write_tree
from testbed.swarm.impostor import silent_listener

OTHER_KEY = CacheKey("the cache key of a stranger")
MIB = 1 << 20


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def node(stack):
    return lambda listen=True, **given: stack.enter_context(SwarmNode(Settings.resolve(given), listen=listen))


@pytest.fixture
def keeper(node, tmp_path):
    """One in this process. Gives its seeder."""

    def start(limit=64 * MIB, key=KEY, disk=None, **settings):
        if key:
            (tmp_path / "key").write_text(key.secret)
        own = node(cache_key_file=key and tmp_path / "key", **settings)
        disk = disk and DiskCache(disk, limit)
        threads.start("test", FileKeeper(own, own.seeder, Poller(own.peers), limit, disk).run, 0.05)
        return own.seeder

    return start


@pytest.fixture
def sets(tmp_path):
    folders = (tmp_path / f"set-{number}" for number in itertools.count())
    return lambda nbytes=MIB, key=KEY, **traits: packed(
        next(folders), key, {"a": os.urandom(nbytes)}, **traits
    )


def offer(replica, files, rank=0):
    return replica.seeder.publish(files.payload(), "compile caches", rank)


def held(seeder):
    return {offer.fingerprint for offer in seeder.status().file_offers if offer.complete}


def comes_to_hold(seeder, *sets):
    eventually(lambda: held(seeder) == {files.manifest.fingerprint for files in sets}, 30)


def test_the_sets_of_each_rank_outlive_the_replica(seed, folder, node, tmp_path):
    """The daemon is on a host of its own, and knows of nobody: only the replica names it."""
    with tempfile.TemporaryDirectory() as elsewhere:
        daemon = seed(folder, env={"TMPDIR": elsewhere, "RFORK_CACHE_KEY": KEY.secret})
        for rank in range(2):
            offer(replica := node(seeds=daemon.url), packed(tmp_path / "first", rank=str(rank)), rank)
            eventually(lambda rank=rank: len(daemon.file_offers()) > rank, 30)
            replica.close()
        for rank in "01":
            files, report = fetched(node(listen=False, seeds=daemon.url), rank=rank)
            install(files, [Cache("kernels", tmp_path / rank)])
            assert (read_tree(tmp_path / rank), list(report.seeds)) == (TREE, [daemon.url])


@pytest.mark.parametrize("method", ["this host", "address", "dns", "planner"])
def test_replicas_are_found_in_each_way(method, keeper, node, sets, stack):
    port, files = free_port(), sets()
    settings = {
        "this host": dict,
        "address": lambda: {"seeds": f"127.0.0.1:{port}"},
        "dns": lambda: {"seeds": f"dns://localhost:{port}"},
        "planner": lambda: {"planner": stack.enter_context(running_planner()).url},
    }[method]()
    seeder = keeper(**settings, host="127.0.0.1")
    offer(node(listen_port=port, planner=settings.get("planner")), files)
    comes_to_hold(seeder, files)


def test_a_replica_introduces_itself_to_a_seed_that_starts_later(keeper, node, sets, stack):
    port, files = free_port(), sets()
    offer(node(seeds=f"127.0.0.1:{port}", heartbeat_interval=0.1), files)
    comes_to_hold(keeper(listen_port=port, seeds=stack.enter_context(silent_listener())), files)


def test_a_grown_set_takes_the_place_of_its_predecessor_and_not_the_reverse(keeper, node, sets):
    seeder, small, grown, marker = keeper(), sets(MIB), sets(2 * MIB), sets(marker="1")
    offer(node(), small)
    comes_to_hold(seeder, small)
    offer(node(), grown)
    comes_to_hold(seeder, grown)
    offer(late := node(), small)
    offer(late, marker)
    comes_to_hold(seeder, grown, marker)


def test_a_set_that_was_compiled_for_other_constants_replaces_an_older_one(keeper, node, tmp_path):
    seeder = keeper()
    for turn, nbytes in enumerate((2000, 1000), 1):
        folder = write_tree(tmp_path / str(turn), {"a": bytes(nbytes)})
        os.utime(folder / "a", (turn, turn))
        offer(node(), files := pack(identity(), [Cache("kernels", folder)], KEY, {"constants": str(turn)}))
        comes_to_hold(seeder, files)


def test_the_least_recently_used_set_makes_room(keeper, node, sets):
    seeder, replica = keeper(limit=int(2.5 * MIB)), node()
    first, second, third = (sets(name=name) for name in "abc")
    offer(replica, first)
    comes_to_hold(seeder, first)
    offer(replica, second)
    comes_to_hold(seeder, first, second)
    replica.close()
    assert fetched(node(listen=False), name="a")[0]
    offer(replica := node(), sets(3 * MIB, name="too large"))
    offer(replica, third)
    comes_to_hold(seeder, first, third)


def test_with_the_key_nothing_else_is_kept(keeper, node, sets, tmp_path):
    seeder, good, marker = keeper(limit=3 * MIB), sets(), sets(1, marker="1")
    offer(node(), good)
    comes_to_hold(seeder, good)
    larger = [Cache("kernels", write_tree(tmp_path / "larger", {"a": bytes(2 * MIB)}))]
    offer(node(), pack(identity(), larger, OTHER_KEY))
    changed = pack(identity(), larger, KEY)
    changed.buffer.view[0] = 1
    offer(node(), FileSet(changed.manifest, KEY, changed.buffer))
    offer(stranger := node(), sets(2 * MIB, OTHER_KEY))
    offer(stranger, marker)
    comes_to_hold(seeder, good, marker)


def test_without_the_key_sets_are_kept_unchecked_but_displace_no_checked_one(keeper, node, sets):
    seeder, replica = keeper(limit=int(2.5 * MIB), key=None), node()
    checked = sets(key=CacheKey.of(replica.settings))
    offer(replica, checked)
    comes_to_hold(seeder, checked)
    for name in "ab":
        offer(replica, unchecked := sets(name=name))
        comes_to_hold(seeder, checked, unchecked)
    replica.close()
    assert fetched(node(listen=False), name="b")[0]


def stored(folder):
    return sorted(folder.glob("*.rfork-set-v1"))


def test_sets_outlive_the_daemon_in_its_cache_dir(seed, node, tmp_path):
    flags, env = ("--empty", "--cache-dir", tmp_path / "disk"), {"RFORK_CACHE_KEY": KEY.secret}
    first = seed(*flags, env=env)
    offer(replica := node(seeds=first.url), packed(tmp_path / "first"))
    eventually(lambda: stored(tmp_path / "disk"), 30)
    replica.close()
    first.close()
    second = seed(*flags, env=env)
    files, report = fetched(node(listen=False, seeds=second.url))
    install(files, [Cache("kernels", tmp_path / "second")])
    assert (read_tree(tmp_path / "second"), list(report.seeds)) == (TREE, [second.url])


def stored_by_a_keeper(keeper, node, folder, *sets, **options):
    seeder, replica = keeper(disk=folder, **options), node()
    for files in sets:
        offer(replica, files)
        eventually(lambda files=files: any(files.manifest.body in p.read_bytes() for p in stored(folder)), 30)
    for each in (seeder, replica.seeder):
        each.drain(0)
    return stored(folder)


def forge(content):
    """Other bytes under digests that fit them, as somebody who can write to the volume could make."""
    manifest = FileManifest.model_validate_json(content.partition(b"\n")[2][: int(content.split(None, 5)[4])])
    digest = f"{xxh3_64_intdigest(bytes(manifest.nbytes)):016x}"
    forged = manifest.replaced(storages=Storages.on_host([manifest.nbytes], [digest]))
    return (
        f"rfork set 1 {forged.fingerprint} {len(forged.body)}\n".encode()
        + forged.body
        + bytes(manifest.nbytes)
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b'"kernels"', b'"kernelz"'),
        forge,
    ],
)
def test_a_damaged_file_is_not_offered_and_costs_no_other(damage, keeper, node, sets, tmp_path):
    whole, folder = sets(1000, marker="whole"), tmp_path / "disk"
    (victim,) = stored_by_a_keeper(keeper, node, folder, sets(1000))
    stored_by_a_keeper(keeper, node, folder, whole)
    victim.write_bytes(damage(victim.read_bytes()))
    assert held(keeper(disk=folder)) == {whole.manifest.fingerprint}
    assert not victim.exists()


def test_the_cache_dir_is_bounded_and_other_files_there_are_left_alone(keeper, node, sets, tmp_path):
    folder = write_tree(tmp_path / "disk", {"notes.txt": b"mine", "a.rfork-set-v2": b"later"})
    many = [sets(marker=str(number)) for number in range(4)]
    files = stored_by_a_keeper(keeper, node, folder, *many, limit=int(2.5 * MIB))
    assert len(files) == 2
    assert held(keeper(disk=folder, limit=int(1.5 * MIB))) == {many[-1].manifest.fingerprint}
    assert (len(stored(folder)), len(list(folder.iterdir()))) == (1, 3)


def test_stored_sets_follow_a_rotation_of_the_cache_key(keeper, node, sets, tmp_path):
    folder, old, new = tmp_path / "disk", CacheKey("0" * 32), CacheKey("1" * 32)
    stored_by_a_keeper(keeper, node, folder, sets(key=old), key=old)
    refusing = keeper(disk=folder, key=new)
    assert held(refusing) == set()
    refusing.drain(0)
    keeper(disk=folder, key=CacheKey(f"{new.secret}\n{old.secret}")).drain(0)
    seeder = keeper(disk=folder, key=new)
    assert fetched(node(listen=False, seeds=seeder.url), new)[0]


def test_a_cache_dir_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"cannot write into --cache-dir .*file"):
        DiskCache(tmp_path / "file", MIB)
