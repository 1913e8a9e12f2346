"""What `load_state_dict` would set beyond tensors: equal after a fork, or refused by name."""

import json
from collections import OrderedDict
from fractions import Fraction

import pytest
import torch
from torch import nn

import rfork
from rfork.protocol.identity import Identity
from rfork.weights import module as module_weights
from rfork.weights.state_entries import EntryCodec
from testbed.swarm import models
from testbed.swarm.checks import refusal


class Stateful(nn.Module):
    """Keeps one int, and saves it in whatever form `pack` gives."""

    def __init__(self, step, pack, unpack):
        super().__init__()
        self.register_buffer("table", torch.full((300_000,), float(step)))
        self.step, self.pack, self.unpack = step, pack, unpack

    def get_extra_state(self):
        return self.pack(self)

    def set_extra_state(self, state):
        self.step = self.unpack(state)


FORMS = {
    "int": (lambda m: m.step, int),
    "string": (lambda m: f"step {m.step}", lambda s: int(s[5:])),
    "bytes": (lambda m: bytes([m.step, 255]), lambda s: s[0]),
    "dict": (lambda m: OrderedDict(a={3: (m.step, None)}, b=torch.bfloat16), lambda s: s["a"][3][0]),
    "tensor": (lambda m: torch.tensor(m.step, dtype=torch.bfloat16), int),
    "empty tensor": (lambda m: torch.empty(m.step, 0), len),
    "beside a large tensor": (lambda m: [m.table, m.table * 2, m.step], lambda s: s[2]),
}


@pytest.mark.parametrize("form", FORMS)
def test_extra_state_is_forked_in_any_form_and_at_any_depth(serve, form):
    original, replica = (
        nn.Sequential(Stateful(step, *FORMS[form]), nn.Sequential(Stateful(step + 1, *FORMS[form])))
        for step in (7, 1)
    )
    rfork.fork(replica, "m", seeds=serve(original).url)
    assert (replica[0].step, replica[1][0].step) == (7, 8)
    assert replica[0].table.equal(original[0].table)


def test_extra_state_reaches_the_replicas_of_replicas():
    first, second, third = (Stateful(step, *FORMS["int"]) for step in (7, 1, 2))
    with rfork.serve(first, "m"):
        relay = rfork.load(second, "m", pytest.fail)
    with relay:
        rfork.fork(third, "m")
    assert third.step == 7


@pytest.mark.parametrize(
    "form",
    [
        (lambda m: Fraction(m.step), int),
        (lambda m: m.step, lambda _: 0),
        (lambda m: m.step, lambda state: state["step"]),
        (lambda m: torch.full((300_000,), m.step), lambda state: int(state[0])),
    ],
    ids=["an object", "not set", "raises", "too large"],
)
def test_extra_state_that_cannot_be_made_equal_is_refused_by_name(serve, form):
    url = serve(nn.Sequential(Stateful(7, *form))).url
    error = refusal(nn.Sequential(Stateful(1, *form)), seeds=url)
    assert error.reason == "tensor_mismatch" and "0._extra_state" in error.detail


class Counting(nn.Linear):
    def __init__(self, count):
        super().__init__(2, 2)
        self.count = count

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}count"] = torch.tensor(self.count)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.count = int(state.pop(f"{prefix}count"))
        super()._load_from_state_dict(state, prefix, *rest)


def test_an_entry_that_an_override_adds_is_forked(serve):
    replica = Counting(0)
    rfork.fork(replica, "m", seeds=serve(Counting(9)).url)
    assert replica.count == 9


def hooked(hook, rank=0):
    module = models.weights(variant=0)
    module.best, module.gain, module.rank = -1, 1.0, rank
    module.register_load_state_dict_post_hook(lambda loaded, _: hook(loaded))
    return module


def read_storage(module):
    module.load_state_dict(models.weights().state_dict())
    return module


def test_what_a_load_hook_derives_is_derived_and_the_rest_is_left_alone(serve):
    def find_best(module):
        module.best = int(module.w0.argmax())

    original, replica = read_storage(hooked(find_best)), hooked(find_best, rank=3)
    rfork.fork(replica, "m", seeds=serve(original).url)
    assert (replica.best, replica.rank) == (original.best, 3)


def double(module):
    module.w0 *= 2
    module.gain *= 2


def test_a_hook_that_transforms_the_weights_is_never_applied_twice(serve):
    original = read_storage(hooked(double))
    url = serve(original).url
    for rank, source in ((0, "peer"), (1, "storage")):
        replica = hooked(double, rank)
        with rfork.load(replica, "m", read_storage, seeds=url, serve=False) as seed:
            assert seed.report.source == source
        assert (models.digest(replica), replica.gain) == (models.digest(original), 2.0)
    assert "w0" in seed.report.detail


@pytest.mark.filterwarnings("ignore")
def test_weights_packed_outside_python_are_refused_by_name(serve):
    original, replica = (torch.ao.nn.quantized.Linear(4, 4) for _ in range(2))
    assert "_packed_params" in refusal(replica, seeds=serve(original).url).detail


def test_a_seed_that_sends_no_extra_state_serves_only_modules_that_have_none(serve, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module_weights, "customises_loading", lambda _: False)
        stateful, plain = serve(Stateful(7, *FORMS["int"]), "stateful").url, serve(hooked(lambda _: None)).url
    assert "_extra_state" in refusal(Stateful(1, *FORMS["int"]), "stateful", seeds=stateful).detail
    assert rfork.fork(hooked(lambda _: None), "m", seeds=plain).source == "peer"


def test_an_ordinary_manifest_has_no_new_field():
    manifest = module_weights.ModuleWeights(nn.BatchNorm1d(2)).describe(Identity(content="c"))
    assert json.loads(manifest.body)["extra_state"] is None


@pytest.mark.parametrize(
    "text",
    [
        "[[",
        "[" * 100_000,
        '["eval", []]',
        '["dict", [1]]',
        '["tensor", ["int8", [1099511627776], "AA=="]]',
        '["tensor", ["int8", [-1, -1], "AA=="]]',
        '["tensor", ["int8", [Infinity], "AA=="]]',
        '["large", "unknown"]',
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_entry_is_refused_by_name(text):
    with pytest.raises(rfork.ForkError, match=r"0\._extra_state"):
        EntryCodec().decode("0._extra_state", text)
