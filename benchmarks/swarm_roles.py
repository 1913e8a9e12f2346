"""What the hosts of benchmarks.swarm run."""

import logging
import time

import rfork
from benchmarks import weights

NBYTES, TENSORS = 256 * weights.MIB, 64
_held = {}


def prepare():
    """Touches the memory: on one machine, every host's page faults would compete for the same cores."""
    logging.getLogger("rfork").setLevel(logging.INFO)
    _held["model"] = weights.empty_model(NBYTES, TENSORS)
    for tensor in _held["model"].buffers():
        tensor.zero_()


def seed(host, **settings):
    host.enter()
    prepare()
    model = weights.fill(_held["model"])
    return rfork.serve(model, name="bench", host=host.address, **settings).url


def replica(host, start_at, storage_seconds, **settings):
    """Seconds from `start_at` until the weights are verified, and the report."""
    host.enter()

    def from_storage(model):
        time.sleep(storage_seconds)
        weights.fill(model)

    time.sleep(max(0, start_at - time.time()))
    _held["seed"] = rfork.load(
        _held["model"], name="bench", from_storage=from_storage, host=host.address, **settings
    )
    return time.time() - start_at, _held["seed"].report


def is_right():
    expected = weights.fill(weights.empty_model(NBYTES, TENSORS))
    return weights.checksum(_held["model"]) == weights.checksum(expected)
