"""An object store that holds the checkpoint, counts what each reader takes of it, and fails as told."""

import functools
import threading
import time
from collections import Counter

from safetensors.torch import load, save

from benchmarks.chaos.members import CHECKPOINT_MIB, digests
from testbed.stores import BUCKET
from testbed.warm_seed.checkpoints import MIB, noise

# Azure's, since no library takes long to find its credentials.
URI = f"az://{BUCKET}/model"
_SHARDS = 2
_LAST_SHARD = f"model/model-{_SHARDS - 1}.safetensors"
_SAMPLE_BYTES = 4096
_SECONDS_A_RANGE = 0.15
_SECONDS_FOR_ALL_TO_JOIN = 1


@functools.cache
def _shard(number, variant):
    parts = range(CHECKPOINT_MIB // _SHARDS)
    return save({f"layers.{number}.{p}": noise(MIB, 1000 * variant + 100 * number + p) for p in parts})


@functools.cache
def _digests_of(body):
    return digests(sorted((name, tensor.numpy()) for name, tensor in load(body).items()))


class Storage:
    """Readers are told apart by their shared access signatures."""

    def __init__(self, store):
        self._store = store
        store.before_answer = self._before_answer
        self.restore()

    def env(self, reader):
        access = f"BlobEndpoint={self._store.url}/account;SharedAccessSignature=sig={reader}"
        return self._store.env | {"AZURE_STORAGE_CONNECTION_STRING": f"AccountName=account;{access}"}

    def restore(self):
        """Quick and sound again."""
        self._store.objects = {
            f"{name}/model-{number}.safetensors": _shard(number, variant)
            for variant, name in enumerate(["model", "model-other"])
            for number in range(_SHARDS)
        }
        self.versions = [self._version()]
        """The names and digests of each checkpoint that has been whole here."""
        self.copies = Counter()
        """Of the checkpoint, by reader."""
        self._store.faults.clear()
        self._readers, self._asked, self._denied, self._stuck = set(), set(), None, None
        self._unstuck = threading.Event()

    def slow_down(self, readers):
        """And more so until all have come. One that came late would be right to read what it had missed."""
        self._readers = set(readers)

    def expect_no_more_of(self, reader):
        self._asked.add(reader)

    def deny(self, reader):
        self._denied = reader

    def hang(self, reader):
        self._stuck = reader

    def end_hang(self):
        self._unstuck.set()

    def fail_twice(self):
        self._store.faults += [503, 503]

    def replace_a_file(self):
        self._store.objects[_LAST_SHARD] = _shard(_SHARDS - 1, 2)
        self.versions.append(self._version())

    def truncate_a_file(self):
        self._store.objects[_LAST_SHARD] = self._store.objects[_LAST_SHARD][:-MIB]

    def _version(self):
        bodies = (body for key, body in self._store.objects.items() if key.startswith("model/"))
        return [pair for body in bodies for pair in _digests_of(body)]

    def _before_answer(self, reader, _key, start, nbytes):
        # A header, a sample that identifies the object, or a seed's own load.
        if start <= 8 or nbytes <= _SAMPLE_BYTES or reader not in self._readers:
            return None
        copies, deadline = self.copies, time.monotonic() + _SECONDS_FOR_ALL_TO_JOIN
        self._asked.add(reader)
        time.sleep(_SECONDS_A_RANGE)
        while self._readers - self._asked and time.monotonic() < deadline:
            time.sleep(_SECONDS_A_RANGE)
        if reader == self._stuck:
            self._unstuck.wait(60)
        if reader == self._denied:
            return 403
        copies[reader] += nbytes / (CHECKPOINT_MIB * MIB)
        return None
