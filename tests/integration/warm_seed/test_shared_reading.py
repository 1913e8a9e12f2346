"""Readers of one checkpoint that take turns at storage, or at a seed, and relay to each other."""

import json
import os
import shutil
import threading
import time
from contextlib import ExitStack

import pytest

import rfork
from rfork.errors import Reason
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import STATUS_ROUTE, Status
from rfork.transfer.backends import ENGINES, is_installed
from testbed.cli import scrape, value
from testbed.hub import MODEL, running_hub
from testbed.peer import Peer
from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.stores import running_store
from testbed.swarm.impostor import Tampering, http_server
from testbed.transfer import recording
from testbed.warm_seed import checkpoints, readers
from testbed.warm_seed.checkpoints import MIB, noise
from testbed.warm_seed.readers import stored_digests

pytestmark = pytest.mark.slow

SIZE = 96 * MIB
WINDOW = 24 * MIB


def write_model(folder, seed=0):
    """One tensor is larger than the window, and others are tiny."""
    sizes = [[7, 3 * MIB + 5, 30 * MIB, 11], [5 * MIB - 23, *[2 * MIB] * 29]]
    files = {
        f"model-{shard}.safetensors": {
            f"layers.{shard}.{part:02}": noise(size, 1000 * seed + 100 * shard + part)
            for part, size in enumerate(parts)
        }
        for shard, parts in enumerate(sizes)
    }
    return checkpoints.write(folder, files, index=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    return stored_digests(model)


class Gate:
    """Holds the store's answers back, but for headers, and notes who has asked for what."""

    def __init__(self, store):
        self.opened = threading.Event()
        self.asked = []
        self.fault = lambda reader, key, start: None
        store.before_answer = self

    def __call__(self, reader, key, start, nbytes):
        if start > 8:
            self.asked.append((reader, key, start))
            self.opened.wait(PATIENCE)
            return self.fault(reader, key, start)
        return None

    def open_once_asked_by(self, count):
        """A reader asks only when the others leave it turns, which is later than when it has connected to them."""
        eventually(lambda: len({reader for reader, _, _ in self.asked}) >= count, PATIENCE)
        self.opened.set()


@pytest.fixture
def store(model):
    with running_store() as running:
        running.uri = running.upload(model)
        running.gate = Gate(running)
        yield running
        running.gate.opened.set()


@pytest.fixture
def pack(store):
    """`pack(count)`: peers named r0, r1 and so on, each with a small window."""
    peers = []

    def start(count, window=WINDOW, **env):
        for _ in range(count):
            peers.append(Peer(store.env | env | {"AWS_ACCESS_KEY_ID": f"r{len(peers)}"}))
            peers[-1].call(readers.shrink_window, window)
        return peers[-count:]

    yield start
    for peer in peers:
        peer.kill()
        print(f"--- peer {peer.pid} ---\n{peer.output}")


def join_up(peers, model, hosts=None, **settings):
    """Each starts once the one before it has noticed all that came earlier, as nothing moves meanwhile."""
    readings = []
    for number, peer in enumerate(peers):
        host, port = hosts[number] if hosts else "127.0.0.1", free_port()
        readings.append(peer.start(readers.read, model, host=host, listen_port=port, **settings))
        peer.url = f"http://{host}:{port}"
        for other in peers[: number + 1]:
            eventually(lambda: readers_at(other.url) == number, PATIENCE)  # noqa: B023
    return readings


def readers_at(url):
    try:
        status = Client(Security(), 10).request("GET", url, STATUS_ROUTE).parsed(Status)
    except rfork.ForkError:
        return None
    return sum(offer.readers for offer in status.offers) if status.offers else None


def reports_of(readings, expected):
    results = [reading.result(PATIENCE) for reading in readings]
    assert all(tensors == expected for tensors, _ in results)
    return [report for _, report in results]


def copies_read(store):
    return sum(store.served) / SIZE


@pytest.mark.parametrize("discovery", ["this host", pytest.param("planner", marks=pytest.mark.full)])
def test_cold_readers_each_read_a_part(discovery, pack, store, expected):
    with ExitStack() as stack:
        settings = {"planner": stack.enter_context(running_planner()).url} if discovery == "planner" else {}
        readings = join_up(pack(3), store.uri, ["127.0.0.1", "127.0.0.2", "127.0.0.3"], **settings)
        store.gate.open_once_asked_by(3)
        reports = reports_of(readings, expected)
    assert [(r.source, r.reason) for r in reports] == [("storage", "no_seed"), *[("peer", None)] * 2]
    assert all(SIZE / 5 < report.storage_bytes < SIZE / 2 for report in reports)
    assert all(report.storage_bytes + sum(report.seeds.values()) == SIZE for report in reports)
    assert 1 <= copies_read(store) < 1.1


def test_readers_of_a_seed_relay_and_a_host_fetches_each_byte_once(pack, seed, model, expected):
    daemon, peers = seed(model, "--max-readers=3"), pack(4)
    hosts = ["127.0.0.2", "127.0.0.2", "127.0.0.3", "127.0.0.3"]
    # The first cannot get further than its window before the last has joined.
    readings = join_up(peers, model, hosts, seeds=daemon.url, pause_after=1, stall_timeout=60)
    for peer in peers:
        peer.call(readers.go_on)
    reports = reports_of(readings, expected)
    assert [report.storage_bytes for report in reports] == [0] * 4
    assert value(scrape(daemon.url), "rfork_stream_sent_bytes_total") < 1.3 * SIZE
    for host, pair in (("127.0.0.2", reports[:2]), ("127.0.0.3", reports[2:])):
        assert sum(n for report in pair for url, n in report.seeds.items() if host not in url) < 1.2 * SIZE


@pytest.mark.full
@pytest.mark.parametrize("mib", [3, 6], ids=["one reader has no turn", "all have turns"])
def test_a_seed_whose_blocks_take_longer_than_the_stall_timeout_sends_one_copy(pack, seed, tmp_path, mib):
    folder = checkpoints.write(tmp_path / "small", {"model.safetensors": {"w": noise(mib * MIB, 1)}})
    daemon, peers = seed(folder, "--max-rate=800KB"), pack(4)
    settings = {"seeds": daemon.url, "stall_timeout": 2, "start_at": time.time() + 2}
    readings = [
        peer.start(readers.read, folder, host=f"127.0.0.{2 + n}", **settings) for n, peer in enumerate(peers)
    ]
    reports_of(readings, stored_digests(folder))
    assert value(scrape(daemon.url), "rfork_stream_sent_bytes_total") < 1.4 * mib * MIB


@pytest.mark.parametrize("fate", ["kill", pytest.param("freeze", marks=pytest.mark.full)])
def test_the_claims_of_a_reader_that_dies_go_to_one_other(fate, pack, store, expected):
    first, *others = pack(3)
    readings = join_up([first, *others], store.uri, stall_timeout=4)
    store.gate.fault = lambda reader, *_: 503 if reader == "r0" else None
    getattr(first, fate)()
    store.gate.opened.set()
    reports_of(readings[1:], expected)
    assert 1 <= copies_read(store) < 1.15


@pytest.mark.full
def test_the_claims_of_a_reader_whose_storage_hangs_go_to_one_other(pack, store, expected):
    peers = pack(3)
    store.gate.fault = lambda reader, *_: store.stopping.wait(PATIENCE) and 503 if reader == "r0" else None
    [stuck] = join_up(peers[:1], store.uri, stall_timeout=60)
    store.gate.open_once_asked_by(1)
    reports_of([peer.start(readers.read, store.uri, stall_timeout=3) for peer in peers[1:]], expected)
    assert not stuck.done()
    assert copies_read(store) < 1.3


def test_a_range_that_fails_for_one_reader_is_read_by_another(pack, store, expected):
    readings = join_up(pack(2), store.uri)
    store.gate.fault = lambda reader, key, _: 403 if reader == "r0" and "model-0" in key else None
    store.gate.open_once_asked_by(2)
    first, second = reports_of(readings, expected)
    assert second.storage_bytes > 33 * MIB > first.storage_bytes > 0
    assert copies_read(store) < 1.1


@pytest.mark.parametrize("fault", ["denied", "replaced", "truncated"])
def test_a_file_that_nobody_can_read_is_an_error_after_tensors_of_one_version(
    fault, pack, store, expected, tmp_path
):
    peers, key = pack(2), "model/model-1.safetensors"
    readings = join_up(peers, store.uri)
    if fault == "denied":
        store.gate.fault = lambda _, name, start: 403 if name == key and start > 20 * MIB else None
    else:
        old = store.objects[key]
        store.objects[key] = old[: 20 * MIB] if fault == "truncated" else old[:-MIB] + bytes(MIB)
    store.gate.opened.set()
    for peer, reading in zip(peers, readings, strict=True):
        error = reading.exception(PATIENCE)
        assert error.reason is (Reason.STORAGE_FAILED if fault == "denied" else Reason.STORAGE_CHANGED)
        assert "model-1.safetensors" in str(error)
        given = peer.call(readers.given)
        assert given == expected[: len(given)]


def test_ranges_of_files_that_differ_between_their_samples_are_never_mixed(pack, model, expected, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    checkpoints.edit(tuned / "model-0.safetensors")
    first, second = pack(2)
    [paused] = join_up([first], model, pause_after=1, content_check="sampled")
    tensors, report = second.call(readers.read, tuned, content_check="sampled")
    assert tensors == stored_digests(tuned) != expected
    assert (report.seeds, report.storage_bytes) == ({}, SIZE)
    first.call(readers.go_on)
    reports_of([paused], expected)


def test_storage_that_differs_from_the_seed_that_died_does_not_supply_the_rest(pack, seed, model, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    checkpoints.edit(tuned / "model-1.safetensors", 30 * MIB + checkpoints.BETWEEN_SAMPLES)
    daemon, [peer] = seed(model, "--content-check=sampled"), pack(1)
    reading = peer.start(readers.read, tuned, pause_after=1, content_check="sampled")
    eventually(lambda: peer.call(readers.given), PATIENCE)
    daemon.kill()
    peer.call(readers.go_on)
    assert reading.exception(PATIENCE).reason is Reason.DIGEST_MISMATCH


def test_a_seed_that_lists_its_tensors_out_of_order_is_refused(pack, seed, model, expected):
    liar, [peer] = Tampering(seed(model).url), pack(1)
    manifest = json.loads(liar.manifest)
    backwards = {name: column[:: 1 if name == "forms" else -1] for name, column in manifest["views"].items()}
    liar.vouch_for(json.dumps(manifest | {"views": backwards}).encode())
    with http_server(liar) as url:
        [report] = reports_of([peer.start(readers.read, model, seeds=url)], expected)
    assert (report.source, report.reason) == ("storage", "bad_manifest")


def test_storage_supplies_the_rest_once_when_the_seed_dies(pack, seed, model, expected):
    daemon, peers = seed(model), pack(3)
    readings = join_up(peers, model, pause_after=1, stall_timeout=60)
    daemon.kill()
    for peer in peers:
        peer.call(readers.go_on)
    reports = reports_of(readings, expected)
    assert {report.source for report in reports} == {"storage"}
    assert {report.reason for report in reports} <= {"unreachable", "transfer_failed"}
    assert SIZE / 2 < sum(report.storage_bytes for report in reports) < SIZE


def test_a_reader_that_is_stuck_or_late_holds_nobody_up(pack, model, expected):
    stuck, quick = pack(2)
    [paused] = join_up([stuck], model, pause_after=1)
    reports_of([quick.start(readers.read, model, stall_timeout=2)], expected)
    stuck.call(readers.go_on)
    reports_of([paused], expected)


def test_seeds_and_a_replica_share_a_download_as_it_comes(pack, seed, store, expected):
    daemons = [seed(store.uri, env=store.env | {"AWS_ACCESS_KEY_ID": name}, ready=False) for name in "ab"]
    eventually(lambda: all(readers_at(daemon.url) == 1 for daemon in daemons), PATIENCE)
    [peer] = pack(1, window=384 * MIB)
    reading = peer.start(readers.read, store.uri)
    assert [daemon.get("/readyz").status for daemon in daemons] == [503, 503]
    store.gate.open_once_asked_by(3)
    [report] = reports_of([reading], expected)
    reports = [daemon.wait_until_ready().reports()[0] for daemon in daemons]
    assert sorted(r.source for r in (report, *reports)) == ["peer", "peer", "storage"]
    assert all(0 < r.storage_bytes < 0.6 * SIZE for r in (report, *reports))
    assert len({daemon.offers()[0].fingerprint for daemon in daemons}) == 1
    [late] = reports_of([peer.start(readers.read, store.uri)], expected)
    assert late.storage_bytes == 0
    assert copies_read(store) < 1.1


def test_a_seed_holds_a_model_of_each_cloud_and_spares_its_readers_the_download(pack, seed, store, tmp_path):
    store.gate.opened.set()
    folders = [checkpoints.sharded(tmp_path / cloud, n) for n, cloud in enumerate(["s3", "gs", "az"])]
    uris = [store.upload(folder, folder.name, scheme=folder.name) for folder in folders]
    daemon, [peer] = seed(*uris, env=store.env), pack(1)
    store.gate.asked.clear()
    for uri, folder in zip(uris, folders, strict=True):
        [report] = reports_of([peer.start(readers.read, uri)], stored_digests(folder))
        assert report.seeds == {daemon.url: 4 * MIB}
    assert not store.gate.asked


@pytest.mark.full
@pytest.mark.parametrize("engine", list(filter(is_installed, ENGINES)))
def test_an_engine_reads_another_readers_window(engine, pack, store, expected):
    peers = pack(2, RFORK_TRANSPORT=engine)
    for peer in peers:
        peer.call(recording.record, engine)
    readings = join_up(peers, store.uri)
    store.gate.open_once_asked_by(2)
    assert [report.transport for report in reports_of(readings, expected)] == [engine] * 2
    for recorded in (peer.call(recording.so_far) for peer in peers):
        assert (recorded.starts, len(recorded.regions)) == (1, 1)


@pytest.mark.parametrize("honest", [True, False], ids=["as listed", "not as listed"])
def test_a_hub_model_is_left_in_the_cache_if_it_is_what_the_hub_lists(honest, pack, folder, tmp_path):
    with running_hub(folder) as hub:
        [peer] = pack(1, **hub.env(tmp_path / "home"))
        hub.lets_weights_through.clear()
        reading = peer.start(readers.read, MODEL)
        eventually(lambda: any(start > 8 for _, start, _ in hub.ranges), PATIENCE)
        if not honest:
            [unfinished, _] = sorted(tmp_path.rglob("*.rfork-incomplete"))
            os.truncate(unfinished, 3 * MIB)
        hub.lets_weights_through.set()
        assert reading.result(PATIENCE)[0] == stored_digests(folder)
        cached = list(tmp_path.glob("home/**/snapshots/*/*.safetensors"))
        assert len(cached) == 1 + honest
        assert all(path.read_bytes() == (folder / path.name).read_bytes() for path in cached)
        assert not list(tmp_path.rglob("*incomplete"))
        hub.ranges.clear()
        tensors, report = peer.call(readers.read, MODEL)
        assert (tensors, bool(hub.ranges)) == (stored_digests(folder), not honest)
        assert report.identity["content"] == reading.result()[1].identity["content"]


def test_a_lone_reader_leaves_nothing_behind_however_it_ends(model, expected, tmp_path):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert readers.digests(rfork.read_checkpoint(model, serve=False)) == expected
    with rfork.read_checkpoint(model) as tensors:
        next(tensors)
    assert not tensors.report.failed
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)  # noqa: PTH208
    with pytest.raises(rfork.RforkError, match="there is no folder"):
        rfork.read_checkpoint(tmp_path / "nothing")
    with pytest.raises(rfork.ForkError, match="no_seed"):
        next(rfork.read_checkpoint(model, fallback=False))
