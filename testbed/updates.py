"""Replicas that take live updates with no vLLM: the real updater and routes, around a dict of tensors."""

import contextlib
import gc
import json
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file, save_file

import rfork
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, Reason
from rfork.protocol.updates import Order, UpdateProgress
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.updates import source
from rfork.updates.model import Broken, UpdatableModel
from rfork.updates.replica import InferenceEngine, Replica
from rfork.updates.routes import add_routes
from rfork.updates.source import VersionSource
from rfork.updates.updater import Updater
from rfork.util.ranks import Ranks

TOKEN = "the-token-of-the-updates"
CONFIG = {"model_type": "toy", "rope_theta": 10000}
OVERFLOWS = 1024
"""A toy whose weights begin with this fails its probe."""

_state = {}


def tensors(seed=0, count=50, size=1 << 16):
    generator = torch.Generator().manual_seed(seed)
    return {f"layers.{n}.weight": torch.randn(size, generator=generator).bfloat16() for n in range(count)}


def stepped(weights, share=0.02, seed=0):
    """As after a step of RL: that share of the values, all over the model, has moved to a neighbour."""
    generator, moved = torch.Generator().manual_seed(seed), {}
    for name, tensor in weights.items():
        words = tensor.view(torch.int16).flatten().clone()
        places = torch.randint(len(words), (int(share * len(words)),), generator=generator)
        words[places] ^= torch.randint(1, 4, places.shape, generator=generator, dtype=torch.int16)
        moved[name] = words.view(tensor.dtype).view(tensor.shape)
    return moved


def write(folder, weights, config=CONFIG):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def digest(weights):
    each = (name.encode() + weights[name].view(torch.uint8).numpy().tobytes() for name in sorted(weights))
    return xxhash.xxh3_64_hexdigest(b"".join(each))


class Toy(UpdatableModel, InferenceEngine):
    """Its next `failures` loads stop halfway."""

    def __init__(self, weights):
        self.weights, self.failures, self.is_broken = weights, 0, False
        self.may_switch = threading.Event()
        self.may_switch.set()
        self.opened = Future()

    def load(self, named):
        for number, (name, tensor) in enumerate(named):
            if self.failures and number == len(self.weights) // 2:
                self.failures -= 1
                raise RuntimeError("out of luck")
            self.weights[name].copy_(tensor)
            if self.scribbles:
                tensor.zero_()

    scribbles = True
    """As a model's `load_weights` may."""

    def stage(self, order):
        return [self.updater.stage(order)]

    def run_trials(self, order):
        self.updater.run_trials()

    def open(self, failure):
        self.opened.set_exception(failure) if failure else self.opened.set_result(None)

    def cancel(self, order):
        self.updater.cancel(order)

    def switch(self, order, *, pauses):
        self.may_switch.wait()
        began = time.monotonic()
        try:
            result = self.updater.apply(order, paused=pauses, tentative=order.step == "probe")
            if result.state == "switching":
                overflows = any(tensor[0] == OVERFLOWS for tensor in self.weights.values())
                result = self.updater.conclude(
                    ForkError(Reason.VERSION_MISMATCH, "probed") if overflows else None
                )
            return result.changed(pause_seconds=time.monotonic() - began)
        except Broken as error:
            self.is_broken = True
            return UpdateProgress().failed(error)


def be_replica(folder, scribbles=True, served_name="toy", **given):
    """Gives its URL, once it runs its group's target and holds that."""
    gc.disable()  # vLLM may not collect for hours, so a version's memory must not wait for that.
    settings = Settings.resolve(given)
    node = SwarmNode(
        settings, listen=True, more_routes=lambda app, _: add_routes(app, lambda: _state.get("replica"))
    )
    node.seeder.siblings = [node.seeder.url]
    toy = Toy({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    toy.scribbles = scribbles
    order = Order(ticket=(0, "0" * 32), model=str(folder), label=settings.weights_version)
    toy.updater = Updater(
        node, Ranks(), toy, VersionSource.ordered(order, settings, from_storage=True), served_name
    )
    _state.update(toy=toy, replica=(replica := Replica(toy.updater)))
    if target := replica.find_target():
        toy.updater.begin_on(target, toy.load)
    toy.updater.hold()
    replica.serve(toy)
    toy.opened.result(120)
    toy.updater.wait()
    return node.seeder.url


def drain():
    _state["toy"].updater.node.seeder.drain(0)


def open_regions():
    """The number of descriptors that this process's versions take."""
    return len(list(_regions()))


def running():
    """The digest of the replica's weights, or None if it must not answer."""
    toy = _state["toy"]
    return None if toy.is_broken else digest(toy.weights)


def fail(times):
    _state["toy"].failures = times


def allow_switch(allowed):
    event = _state["toy"].may_switch
    event.set() if allowed else event.clear()


def held_bytes():
    """The memory that this process's versions take, once it is at rest."""
    if "toy" in _state:
        _state["toy"].updater.wait()
    return sum(info.st_blocks * 512 for info in _regions())


def _regions():
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "rfork-version" in os.fspath(link.readlink()):
                yield link.stat()


def publish(weights, name, version, **settings):
    """Until this process ends. Gives its URL."""
    _state[name, version] = rfork.publish(weights, name, version, **settings)
    return _state[name, version].url


def lose_storage():
    """As on a node whose volume is not mounted."""

    def fail(name, *_):
        raise CheckpointError(f"{name} is not there")

    source.open_checkpoint = fail
