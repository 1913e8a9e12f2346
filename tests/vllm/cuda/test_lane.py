"""The lane itself: its table is whole, and its comparison sees each way in which a replica could differ."""

import types

import pytest
import torch
from torch import nn

from testbed.cuda_lane import ops
from testbed.cuda_lane.cases import CASES
from testbed.cuda_lane.layouts import LAYOUTS
from testbed.cuda_lane.state import differences, state_of


class Subclass(nn.Parameter):
    pass


def build():
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    layer.scale = torch.zeros(2)
    layer.scale.is_shuffled = True
    kernel = types.SimpleNamespace(size=2, row=layer.weight.data[0], layer=layer)
    layer.quant_method = types.SimpleNamespace(kernel=kernel, apply=(lambda x: lambda: x)(layer.scale))
    return nn.Sequential(layer)


def set_on_kernel(name, value):
    return lambda layer: setattr(layer.quant_method.kernel, name, value(layer))


CHANGES = {
    "0.scale.<values>": lambda layer: layer.scale.neg_(),
    "0.scale.is_shuffled": lambda layer: delattr(layer.scale, "is_shuffled"),
    "0.weight.<class>": lambda layer: setattr(layer, "weight", Subclass(layer.weight.data, False)),
    "0.weight.<shape>": lambda layer: layer.weight.t_(),
    # The closure keeps the old one.
    "0.scale.<memory>": lambda layer: setattr(layer, "scale", layer.scale.clone()),
    "0.quant_method.kernel.size": set_on_kernel("size", lambda layer: None),
    "0.quant_method.kernel.layer": set_on_kernel("layer", lambda layer: nn.Module()),
    "0.quant_method.kernel.row.<shape>": set_on_kernel("row", lambda layer: layer.weight.data[1]),
    "0.quant_method.kernel.row.<memory>": set_on_kernel("row", lambda layer: layer.weight.data[0].clone()),
}


def test_equal_models_do_not_differ():
    assert list(differences(state_of(build()), state_of(build()))) == []


@pytest.mark.parametrize("path", CHANGES)
def test_a_changed_tensor_is_detected_as_a_difference(path):
    model = build()
    CHANGES[path](model[0])
    assert path in [found for found, _, _ in differences(state_of(build()), state_of(model))]


@pytest.mark.parametrize("name", ["gptq_marlin_repack", "awq_marlin_repack", "machete_prepack_B"])
def test_post_processing_twice_is_detected_as_a_difference(name):
    once = ops.COMPILED[name](torch.arange(8 * 64, dtype=torch.int32).view(8, 64), 64, 64, 4, False)
    assert not torch.equal(ops.COMPILED[name](once, 64, 64, 4, False), once)


def test_every_case_has_a_layout():
    assert LAYOUTS.keys() == CASES.keys()
