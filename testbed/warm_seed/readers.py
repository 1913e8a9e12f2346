"""A peer's role as a reader of a checkpoint, through `rfork.read_checkpoint`."""

import logging
import threading
import time

import torch
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

import rfork
from rfork.swarm.fetching import window

_given = []
_may_go_on = threading.Event()


def digests(pairs):
    """Of names and tensors, in a form that == compares, order included."""
    return [
        (name, str(t.dtype), tuple(t.shape), xxh3_64_hexdigest(t.reshape(-1).view(torch.uint8).numpy()))
        for name, t in pairs
    ]


def stored_digests(folder):
    """What the safetensors library reads."""
    found = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            found += digests((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    return found


def shrink_window(nbytes):
    """So that a small checkpoint goes round it several times."""
    window._LEAST_BYTES = window._MOST_BYTES = nbytes


def read(model, *, pause_after=None, start_at=0, **settings):
    """The digests, and the report. After `pause_after` tensors it waits for `go_on`."""
    logging.getLogger("rfork").setLevel(logging.INFO)
    _given.clear()
    time.sleep(max(0, start_at - time.time()))
    with rfork.read_checkpoint(model, **settings) as tensors:
        for name, tensor in tensors:
            _given.extend(digests([(name, tensor)]))
            tensor.reshape(-1).view(torch.uint8)[:1] += 1  # It is ours to change.
            if len(_given) == pause_after:
                _may_go_on.wait(120)
    return list(_given), tensors.report


def given():
    """The digests so far."""
    return list(_given)


def go_on():
    _may_go_on.set()
