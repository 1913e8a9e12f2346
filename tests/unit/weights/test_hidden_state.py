"""What a module computes with, beyond its parameters: equal after a fork, or refused."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rfork
from testbed.swarm import models
from testbed.swarm.checks import refusal

INPUT = torch.arange(4.0)


def in_closure(value):
    return lambda: value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


# How to hide a value, and how to get it back.
HIDEOUTS = {
    "attribute": (lambda value: value, lambda held: held),
    "dict": (lambda value: {"a": {3: value}}, lambda held: held["a"][3]),
    "list": (lambda value: [None, value], lambda held: held[1]),
    "tuple": (lambda value: (1, value), lambda held: held[1]),
    "object": (lambda value: SimpleNamespace(scale=value), lambda held: held.scale),
    "slots": (Slotted, lambda held: held.value),
    "closure": (in_closure, lambda held: held()),
    "default": (lambda value: lambda held=value: held, lambda held: held()),
    "partial": (lambda value: functools.partial(torch.as_tensor, value), lambda held: held()),
}


class Derived(nn.Module):
    def __init__(self, variant, hideout="attribute", derive=lambda weight: weight * 3):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), float(variant)), requires_grad=False)
        hide, self.fetch = HIDEOUTS[hideout]
        self.held = hide(derive(self.weight))

    def forward(self):
        return (INPUT * self.weight + self.fetch(self.held)).tolist()


def as_float(weight):
    return weight[0].item() / 7


@pytest.mark.parametrize("hideout", HIDEOUTS)
def test_a_derived_tensor_is_forked_wherever_it_hides(serve, hideout):
    original, replica = Derived(5, hideout), Derived(1, hideout)
    rfork.fork(replica, "m", seeds=serve(original).url)
    assert replica() == original()


@pytest.mark.parametrize("hideout", ["attribute", "dict", "list", "tuple", "object", "slots", "closure"])
def test_a_scale_kept_as_a_python_float_is_forked(serve, hideout):
    original, replica = Derived(5, hideout, as_float), Derived(1, hideout, as_float)
    rfork.fork(replica, "m", seeds=serve(original).url)
    assert replica() == original()


@pytest.mark.parametrize(
    ("hideout", "derive"),
    [("default", as_float), ("partial", as_float), ("attribute", lambda weight: np.array(weight.tolist()))],
    ids=["default", "partial", "numpy"],
)
def test_a_value_that_cannot_be_set_is_refused_by_name(serve, hideout, derive):
    error = refusal(Derived(1, hideout, derive), seeds=serve(Derived(5, hideout, derive)).url)
    assert error.reason == "tensor_mismatch"
    assert "held" in error.detail


def test_what_reading_storage_set_reaches_the_replicas_of_replicas():
    def from_storage(module):
        models.fill(module, 1)
        module.zero_point, module.owns_head = 7, True

    first, second, third = (models.weights(variant=0) for _ in range(3))
    with rfork.load(first, "m", from_storage):
        relay = rfork.load(second, "m", pytest.fail)
    with relay:
        rfork.fork(third, "m")
    assert (third.zero_point, third.owns_head) == (7, True)


@pytest.mark.parametrize("side", ["here", "on the seed"])
@pytest.mark.parametrize("hidden", [False, True], ids=["buffer", "in a dict"])
def test_a_tensor_on_one_side_only_is_refused_by_name(serve, side, hidden):
    modules = {"here": models.weights(variant=0), "on the seed": models.weights()}
    if hidden:
        modules[side].cache = {"lonely": torch.ones(2)}
    else:
        modules[side].register_buffer("lonely", torch.ones(2))
    error = refusal(modules["here"], seeds=serve(modules["on the seed"]).url)
    assert error.reason == "tensor_mismatch"
    assert f"only {side}" in error.detail and "lonely" in error.detail
    assert not modules["here"].w0.any()


@pytest.mark.parametrize("ours", [torch.zeros(5), torch.zeros(6, dtype=torch.int32)], ids=["count", "dtype"])
def test_a_tensor_of_another_size_or_type_is_refused_by_name(serve, ours):
    error = refusal(models.holding(odd=ours), seeds=serve(models.holding(odd=torch.ones(6))).url)
    assert error.reason == "tensor_mismatch" and "odd" in error.detail


@pytest.mark.parametrize("second", [torch.clone, torch.t], ids=["copy", "transpose"])
def test_one_tensor_here_cannot_stand_for_two_of_the_seed(serve, second):
    theirs, ours = torch.arange(4.0).view(2, 2), torch.zeros(2, 2)
    error = refusal(
        models.holding(a=ours, b=ours), seeds=serve(models.holding(a=theirs, b=second(theirs))).url
    )
    assert error.reason == "tensor_mismatch"


def test_a_failed_fork_restores_what_storage_would_not(serve):
    def build(variant):
        module = models.weights(variant=variant)
        module.register_buffer("rotary", torch.full((8,), 2.0 + variant), persistent=False)
        return module

    original, replica = build(1), build(0)
    url = serve(original).url
    original.rotary[0] = -1
    with rfork.load(replica, "m", lambda module: models.fill(module, 2), seeds=url) as seed:
        assert seed.report.reason == "digest_mismatch"
    assert replica.rotary.tolist() == [2.0] * 8


def test_a_module_that_cannot_be_moved_reads_storage_and_says_why():
    module = models.holding(odd=torch.eye(2).to_sparse())
    with rfork.load(module, "m", lambda _: None) as seed:
        assert (seed.report.reason, seed.report.not_seeding.reason) == ("unsupported_model",) * 2
        assert "odd" in seed.report.detail and seed.url is None
