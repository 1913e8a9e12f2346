"""RFork's seed routes: serving them, and reading from a seed that has no others."""

import json
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
import torch

import rfork
from rfork.protocol.messages import RFORK_INFO_ROUTE, RFORK_SHAPE_ROUTE
from rfork.weights import module as module_weights
from testbed import ROOT
from testbed.peer import Peer
from testbed.processes import PATIENCE
from testbed.swarm import models, roles, stock_mooncake
from testbed.swarm.checks import needs_mooncake, refusal
from testbed.swarm.impostor import http_server

VALUES = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]


def ask(seed, route, key=None):
    return httpx.get(seed.url + route, params={"seed_key": key or seed.key}, trust_env=False, verify=False)


def test_the_routes_describe_each_contiguous_weight(serve):
    flat = torch.zeros(10, dtype=torch.float16)
    module = models.holding(whole=flat, part=flat[4:].view(2, 3), turned=torch.zeros(2, 3).t())
    seed = serve(module)
    session, entries = ask(seed, RFORK_INFO_ROUTE).json()["rfork_transfer_engine_info"]
    assert isinstance(session, str)
    assert entries == {"whole": [flat.data_ptr(), 10, 2, [10]], "part": [flat.data_ptr() + 8, 6, 2, [2, 3]]}
    shapes = {"whole": [10], "part": [2, 3]}
    assert ask(seed, RFORK_SHAPE_ROUTE).json() == {"rfork_transfer_engine_shape_info": shapes}
    assert ask(seed, "/health_check_with_key").status_code == 200
    routes = (RFORK_INFO_ROUTE, RFORK_SHAPE_ROUTE, "/health_check_with_key")
    assert [ask(seed, route, "other").status_code for route in routes] == [404, 404, 400]


def key_of_seed():
    return roles.here.seed.key


@needs_mooncake
@pytest.mark.slow
def test_the_raw_client_reads_a_weight(spawn, monkeypatch, tmp_path):
    monkeypatch.setenv("RFORK_TOKEN", "s3cret")
    seed = spawn()
    url = seed.call(roles.serve, 2, transport="mooncake")
    script = ROOT / "examples" / "raw_client.py"
    command = [sys.executable, script, url, seed.call(key_of_seed), "w1", tmp_path / "w1"]
    subprocess.run(command, timeout=PATIENCE, check=True)
    assert (tmp_path / "w1").read_bytes() == models.raw_bytes(models.weights().w1)


def six_values():
    return models.holding(w=torch.tensor(VALUES).view(2, 3), none=torch.empty(0))


@pytest.fixture(scope="module")
def stock_engine():
    peer = Peer()
    try:
        peer.call(roles.build, six_values)
        yield peer.call(stock_mooncake.offer)
    finally:
        peer.kill()


@pytest.fixture
def old_seed(stock_engine):
    """`old_seed(shape)`: the URL of a seed whose entry for `w` ends in that shape, if one is given."""
    session, entries = stock_engine

    def start(*shape, shapes=None, status=200, key="m", also=None):
        def answer(_, route, query):
            if route == RFORK_INFO_ROUTE and query["seed_key"] == key:
                listed = {"w": [*entries["w"][:3], *shape]} | {name: entries[name] for name in also or ()}
                return status, json.dumps({"rfork_transfer_engine_info": [session, listed]}).encode()
            if route == RFORK_SHAPE_ROUTE and shapes is not None:
                return 200, json.dumps({"rfork_transfer_engine_shape_info": shapes}).encode()
            return 404, b""

        return stack.enter_context(http_server(answer))

    with ExitStack() as stack:
        yield start


@needs_mooncake
class TestReadingASeedWithOnlyTheseRoutes:
    def test_it_must_be_allowed(self, old_seed):
        error = refusal(models.holding(w=torch.zeros(6)), seeds=old_seed([6]))
        assert error.reason == "unverified_seed" and "allow_unverified" in str(error)

    @pytest.mark.parametrize(
        ("entry", "shapes", "shape"),
        [([[2, 3]], None, (2, 3)), ([], {"w": [3, 2]}, (3, 2)), ([], None, (6,)), ([], {}, (6,))],
        ids=["four items", "shape route", "no shape route", "shape unknown"],
    )
    def test_a_tensor_takes_the_seeds_shape_in_place_and_publishes_it(
        self, old_seed, serve, entry, shapes, shape
    ):
        module = models.holding(w=torch.zeros(6))
        tensor, address = module.w, module.w.data_ptr()
        report = rfork.fork(module, "m", seeds=old_seed(*entry, shapes=shapes), allow_unverified=True)
        assert (report.verified, report.transport, report.bytes) == (False, "mooncake", 24)
        assert (tensor.shape, tensor.data_ptr(), tensor.flatten().tolist()) == (shape, address, VALUES)
        published = ask(serve(module), RFORK_INFO_ROUTE).json()["rfork_transfer_engine_info"][1]
        assert published["w"] == [address, 6, 4, list(shape)]

    def test_tied_and_empty_tensors_and_another_key(self, old_seed):
        tied = torch.zeros(6)
        module = models.holding(w=tied, head=tied, none=torch.empty(0))
        url = old_seed([6], key="theirs", also=["none"])
        assert refusal(module, seeds=url, allow_unverified=True).reason == "identity_mismatch"
        rfork.fork(module, "m", seeds=url, allow_unverified=True, seed_key="theirs")
        assert module.head.tolist() == VALUES

    @pytest.mark.parametrize(
        ("ours", "entry", "options", "reason"),
        [
            (torch.zeros(6), [["2", 3]], {}, "bad_response"),
            (torch.zeros(6), [[-1]], {}, "bad_response"),
            (torch.zeros(6), [-1], {}, "bad_response"),
            (torch.zeros(6), [[2.0, 3]], {}, "bad_response"),
            (torch.zeros(6), [[True, 6]], {}, "bad_response"),
            (torch.zeros(6), [[6], "fifth"], {}, "bad_response"),
            (torch.zeros(6), [], {"shapes": {"w": [-2, -3]}}, "bad_response"),
            (torch.zeros(6), [[6]], {"status": 500}, "bad_response"),
            (torch.zeros(6), [[2, 4]], {}, "tensor_mismatch"),
            (torch.zeros(6), [[6]], {"also": ["none"]}, "tensor_mismatch"),
            (torch.zeros(2, 4), [[2, 3]], {}, "tensor_mismatch"),
            (torch.zeros(6, dtype=torch.float64), [[6]], {}, "tensor_mismatch"),
            (torch.zeros(3, 2).t(), [[2, 3]], {}, "tensor_mismatch"),
        ],
    )
    def test_what_does_not_fit_is_refused_and_leaves_the_tensor_as_it_was(
        self, old_seed, ours, entry, options, reason
    ):
        shape = ours.shape
        error = refusal(models.holding(w=ours), seeds=old_seed(*entry, **options), allow_unverified=True)
        assert error.reason == reason
        assert ours.shape == shape and not ours.any()

    def test_the_model_is_walked_once(self, old_seed, monkeypatch):
        walks, walk = [], module_weights.walk
        monkeypatch.setattr(module_weights, "walk", lambda module: walks.append(module) or walk(module))
        rfork.fork(models.holding(w=torch.zeros(6)), "m", seeds=old_seed([6]), allow_unverified=True)
        assert len(walks) == 1
