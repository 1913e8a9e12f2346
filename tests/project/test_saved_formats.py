"""Each version of each format that users have stored opens whole. The files in tests/saved came from the releases."""

import fcntl
import hashlib
import json
import os
import shutil
import time

import httpx
import redis

from rfork import Report
from rfork.caches import torch_compile
from rfork.caches.cache import Cache
from rfork.caches.file_set import FileSet
from rfork.caches.install import install
from rfork.checkpoint.hashing import remembered
from rfork.checkpoint.hub import record
from rfork.checkpoint.local_file import LocalFile
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.samples import sample_file
from rfork.checkpoint.stamps import Stamp
from rfork.discovery.local import local_records
from rfork.util.files import private_folder
from seed_server.seed.disk_cache import DiskCache
from testbed import ROOT, cli
from testbed.planner.processes import running_planner, running_redis
from testbed.swarm import file_sets

SAVED = ROOT / "tests/saved"


def holds(whole, part):
    """Whether `whole` is `part`, but for new fields."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_reports_of_version_1_still_open():
    story, files = cli.run("explain", SAVED / "report-v1").output, list((SAVED / "report-v1").iterdir())
    assert len(files) == 4
    for file in files:
        report = json.loads(file.read_text())
        assert holds(Report.model_validate_json(file.read_text()).model_dump(mode="json"), report)
        facts = [str(file), report["reason"], report["detail"], *report["seeds"], *report["phases"]]
        for attempt in report["attempts"]:
            facts += [attempt["source"], attempt["reason"]]
            facts += [fact for name, values in attempt["differences"].items() for fact in (name, *values)]
        assert [fact for fact in facts if fact and fact not in story] == []


def restore(saved, url):
    """Put a planner's keys back, with as much time left to each deadline as it had."""
    later = time.time() - saved["saved_at"]
    with redis.Redis.from_url(url) as store:
        for key, (kind, value) in saved["keys"].items():
            if kind == "hash":
                store.hset(key, mapping=value)
            elif kind == "zset":
                store.zadd(key, {name: score + later * key.endswith("-due") for name, score in value.items()})
            elif kind == "set":
                store.sadd(key, *value)
            else:
                store.set(key, value)


def test_a_planners_store_of_version_1_still_opens():
    saved = json.loads((SAVED / "planner-store-v1.json").read_text())
    with running_redis() as store:
        restore(saved, store.url)
        with (
            running_planner("--store", store.url) as planner,
            httpx.Client(base_url=planner.url, trust_env=False) as client,
        ):
            found = client.post("/rfork/v1/planner/lookup", json={"key": saved["seed"]["key"]}).json()
            assert found["complete"] == [saved["seed"]["url"]]
            claim = {"keys": ["a" * 32], "lifetime": 600}
            assert holds(client.post("/rfork/v1/planner/elect", json=claim).json(), saved["ruling"])
            assert client.post("/put_seed", headers=saved["lease"]).status_code == 200


def test_a_same_host_record_of_version_1_still_opens():
    path = shutil.copyfile(SAVED / "host-record-v1.json", private_folder() / "seed.json")
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # As its seed would.
        assert holds([record.model_dump() for record in local_records()], [json.load(file)])


def test_a_remembered_hash_of_version_1_still_opens(tmp_path, monkeypatch):
    saved, content = json.loads((SAVED / "hashes-v1.json").read_text()), bytes(range(256)) * 1024
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (entry := tmp_path / saved["entry"]).parent.mkdir(parents=True)
    entry.write_text(saved["text"])
    stamp = Stamp(*saved["stamp"])
    os.utime(entry, ns=(stamp.ctime + 3600 * 10**9,) * 2)
    (path := tmp_path / "weights").write_bytes(content)
    with path.open("rb") as file:
        local = LocalFile(path, stamp, sample_file(file, len(content)))
    assert remembered(local) == hashlib.sha256(content).hexdigest()


def test_a_hub_caches_record_of_version_1_still_opens():
    hub = HubCommit("org/model", "a" * 40, str(SAVED / "hub-record-v1"))
    (listing,) = (SAVED / "hub-record-v1").rglob("listing.json")
    assert holds(record.CommitRecord.read(hub).model_dump(), json.loads(listing.read_text()))
    assert json.loads(record.header_path(hub, "model.safetensors").read_text()).keys() == {"w"}


def test_a_graph_stamp_of_version_1_still_opens():
    assert torch_compile.GraphStamp(SAVED / "graph-stamp-v1/model").read() == "0123456789abcdef"


def test_a_stored_set_of_version_1_still_opens(tmp_path):
    manifest, buffer = DiskCache(tmp_path, 1 << 20).read(SAVED / "sample.rfork-set-v1")
    install(FileSet(manifest, file_sets.KEY, buffer), [Cache("kernels", tmp_path)])
    assert file_sets.read_tree(tmp_path) == {"kernel/meta.json": b"{}"}
