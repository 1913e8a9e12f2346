"""A seed's corrections make a second build equal to it, and can do nothing else."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rfork.errors import ForkError
from rfork.weights.layouts.comparison import Baseline, Comparison
from rfork.weights.layouts.corrections import correct, corrections_for
from rfork.weights.walk import walk

CPU = torch.device("cpu")
WEIGHT = torch.ones(2)


class Layer(nn.Module):
    built = 0

    def __init__(self):
        super().__init__()
        Layer.built += 1
        self.number = Layer.built
        self.garbage = torch.rand(3)
        self.weight = nn.Parameter(WEIGHT, requires_grad=False)
        self.scale = nn.Parameter(WEIGHT[:1], requires_grad=False)
        self.method = SimpleNamespace(kernel=SimpleNamespace(size=None), table={"a": self.weight})

    def weight_loader(self):
        pass

    @property
    def width(self):
        return 2


def compared(change):
    """A comparison of a changed build with a fresh one, as a function, and the fresh one."""
    original, copy = Layer(), Layer()
    baselines = [Baseline(walk(layer), ["weight"]) for layer in (original, copy)]
    change(original)
    return lambda: Comparison(original, copy, baselines, ()), copy


def test_what_two_constructors_set_differently_is_left_alone():
    compare, _ = compared(lambda _: None)
    assert compare().differences == []


CARRIED = {
    "size": (
        lambda layer: setattr(layer.method.kernel, "size", 7),
        lambda layer: layer.method.kernel.size == 7,
    ),
    "number": (lambda layer: setattr(layer, "number", -1), lambda layer: layer.number == -1),
    "none": (lambda layer: setattr(layer, "scale", None), lambda layer: layer.scale is None),
    "gone": (lambda layer: delattr(layer, "scale"), lambda layer: not hasattr(layer, "scale")),
    "key": (
        lambda layer: layer.method.table.update(b=(1, 2)),
        lambda layer: layer.method.table["b"] == (1, 2),
    ),
    "mark": (lambda layer: setattr(layer.weight, "shuffled", True), lambda layer: layer.weight.shuffled),
    "small": (lambda layer: layer.garbage.fill_(4), lambda layer: layer.garbage.tolist() == [4, 4, 4]),
    "object": (
        lambda layer: setattr(layer, "provider", layer.method.kernel),
        lambda layer: layer.provider is layer.method.kernel,
    ),
    "loader": (
        lambda layer: setattr(layer.weight, "loader", layer.weight_loader),
        lambda layer: layer.weight.loader == layer.weight_loader,
    ),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_correction_reproduces_a_change_that_post_processing_made(name):
    change, holds = CARRIED[name]
    compare, copy = compared(change)
    corrections = corrections_for(compare(), walk(copy))
    assert len(corrections) == 1
    correct(walk(copy), corrections, CPU)
    assert holds(copy) and compare().differences == []


@pytest.mark.parametrize(
    "value",
    [SimpleNamespace(), lambda: 1, torch.ones(1000), torch.float16, torch.ones(2).numpy()],
    ids=["object", "function", "large tensor", "dtype", "array"],
)
def test_what_no_correction_can_express_is_named(value):
    compare, copy = compared(lambda layer: setattr(layer.method.kernel, "size", value))
    with pytest.raises(ForkError, match=r"method\.kernel\.size"):
        corrections_for(compare(), walk(copy))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (["", "forward"], "1"),
        (["", "width"], "1"),
        (["", "__class__"], '{"object": "method"}'),
        (["", "hook"], '{"object": "", "method": "apply"}'),
        (["", "hook"], '{"object": "nowhere"}'),
        (["nowhere", "size"], "1"),
        ("size", "1"),
        (
            ["", "t"],
            json.dumps({"tensor": '["tensor", ["float32", [9], "AAAAAA=="]]'}),
        ),
    ],
)
def test_a_bad_correction_is_refused(key, value):
    layer = Layer()
    before = dict(vars(layer))
    with pytest.raises(ForkError, match="tensor_mismatch"):
        correct(walk(layer), {json.dumps(key): value}, CPU)
    assert vars(layer).keys() == before.keys() and type(layer) is Layer
