import pytest
import torch

from rfork import ForkError
from rfork.updates.graphs import GraphInputs
from rfork.weights.layouts.state import walk_model


@pytest.fixture
def layer():
    layer = torch.nn.Linear(2, 2)
    layer.absorbed, layer.scale, layer.quantization_time = torch.zeros(4), 0.5, 1.0
    return layer


def test_a_tensor_that_was_made_anew_returns_to_its_address(layer):
    address, before = layer.absorbed.data_ptr(), GraphInputs(layer, walk_model(layer), lambda _: True)
    layer.absorbed, layer.quantization_time = torch.ones(4), 2.0
    before.keep_valid()
    assert layer.absorbed.data_ptr() == address and layer.absorbed.tolist() == [1] * 4


@pytest.mark.parametrize(("name", "value"), [("scale", 0.25), ("absorbed", torch.ones(5))])
def test_what_a_graph_cannot_follow_is_named(layer, name, value):
    before = GraphInputs(layer, walk_model(layer), lambda _: True)
    setattr(layer, name, value)
    with pytest.raises(ForkError, match=f"{name} would change"):
        before.keep_valid()
