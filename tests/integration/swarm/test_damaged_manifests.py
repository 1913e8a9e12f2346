"""Whatever a manifest says, a fork ends in success or ForkError and writes only into its tensors."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rfork
from testbed.swarm import models
from testbed.swarm.arbitrary import SEEDED, Built, Plan
from testbed.swarm.impostor import Tampering, http_server

pytestmark = pytest.mark.full

LAYOUT = [
    Plan(torch.float32, (40, 50), (50, 1), 0, 0),
    Plan(torch.uint8, (7,), (1,), 41, 0),
    Plan(torch.bfloat16, (3, 4), (1, 3), 2, 1),
    Plan(torch.int64, (3,), (4,), 0, 2),
    Plan(torch.float32, (0, 3), (3, 1), 0, 3),
    Plan(torch.bool, (), (), 0, 4),
]
NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 8, 50, -1, 4096, 1 << 31, (1 << 44) - 1, 1 << 64])
TEXTS = st.sampled_from(["", "t0", "t2", "sums", "int8", "float64", "0" * 16, "[[", '["dict", [1]]', "NaN"])
ANYTHING = (
    NUMBERS | TEXTS | st.sampled_from([None, True, 1.5, {}, {"t0": "1"}, {"a.b": "1"}]) | st.lists(NUMBERS)
)


def build(variant):
    built = Built(LAYOUT, variant)
    built.module.scale = variant / 3
    return built


@pytest.fixture(scope="module")
def seed_url():
    with rfork.serve(build(1).module, "m", max_readers=64) as seed:
        yield seed.url


def places_in(value):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield value, key
        yield from places_in(child)


def damage(data, body):
    if data.draw(st.integers(0, 9)) == 9:
        start = data.draw(st.integers(0, len(body) - 1))
        return body[:start] + data.draw(st.binary(max_size=2)) + body[start + data.draw(st.integers(0, 3)) :]
    manifest = json.loads(body)
    for _ in range(data.draw(st.integers(1, 2))):
        places = list(places_in(manifest))
        owner, key = places[data.draw(st.randoms(use_true_random=True)).randrange(len(places))]
        # Mostly of the right type, or little would get past the parser.
        alike = {int: NUMBERS, str: TEXTS}.get(type(owner[key]), ANYTHING)
        if (choice := data.draw(st.integers(0, 9))) == 9:
            del owner[key]
        else:
            owner[key] = data.draw(ANYTHING if choice == 8 else alike)
    return json.dumps(manifest).encode()


def fork_from(tampering):
    """The replica, or None if the fork was refused."""
    replica = build(2)
    guards = replica.guard_bytes()
    try:
        with http_server(tampering) as url:
            rfork.fork(replica.module, "m", seeds=url)
    except rfork.ForkError:
        return None
    finally:
        assert replica.guard_bytes() == guards
    return replica.module


@settings(SEEDED, max_examples=40)
@given(st.data())
def test_a_manifest_damaged_on_the_way_ends_equal_or_refused(seed_url, data):
    tampering = Tampering(seed_url)
    tampering.manifest = damage(data, tampering.manifest)
    if (module := fork_from(tampering)) is not None:
        assert (models.digest(module), module.scale) == (models.digest(build(1).module), 1 / 3)


@settings(SEEDED, max_examples=250)
@given(st.data())
def test_a_manifest_damaged_before_it_was_fingerprinted_stays_inside_the_tensors(seed_url, data):
    tampering = Tampering(seed_url)
    tampering.vouch_for(damage(data, tampering.manifest))
    fork_from(tampering)
