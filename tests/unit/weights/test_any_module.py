"""Arbitrary modules come out equal, and nothing else in their memory changes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rfork
from rfork.protocol.identity import Identity
from rfork.weights.manifest import TensorManifest
from rfork.weights.module import ModuleWeights
from testbed.swarm import models
from testbed.swarm.arbitrary import SEEDED, Built, laid_out_anew, plans


def fork_in_memory(original, replica):
    """A fork less its network, which is quick enough for hundreds of cases."""
    theirs, ours = ModuleWeights(original), ModuleWeights(replica)
    sent = theirs.describe(Identity(content="c"))
    extents = ours.place(TensorManifest.parse(sent.body, sent.fingerprint))
    for target, source in zip(extents, theirs.inventory.extents, strict=True):
        target.as_bytes().copy_(source.as_bytes())
    ours.finish()


def fork_over_stream(original, replica):
    with rfork.serve(original, "m") as seed:
        rfork.fork(replica, "m", seeds=seed.url)


def pointers(module):
    return [tensor.data_ptr() for tensor in module.state_dict().values()]


def check_round_trip(fork, theirs, ours):
    original, replica = Built(theirs, 1), Built(ours, 2)
    guards, before = replica.guard_bytes(), pointers(replica.module)
    fork(original.module, replica.module)
    assert models.digest(replica.module) == models.digest(original.module)
    assert replica.guard_bytes() == guards
    return before, pointers(replica.module)


@settings(SEEDED, max_examples=100)
@given(plans())
def test_equal_layouts_fork_in_place(layout):
    before, after = check_round_trip(fork_in_memory, layout, layout)
    assert before == after


@settings(SEEDED, max_examples=100)
@given(st.data())
def test_a_replica_laid_out_differently_takes_the_seeds_layout(data):
    theirs = data.draw(plans())
    check_round_trip(fork_in_memory, theirs, data.draw(laid_out_anew(theirs)))


@settings(SEEDED, max_examples=100)
@given(st.data())
def test_a_replica_with_ties_of_its_own_is_equal_or_refused(data):
    ours = data.draw(plans())
    try:
        check_round_trip(fork_in_memory, data.draw(laid_out_anew(ours)), ours)
    except rfork.ForkError as error:
        assert "shares memory" in error.detail


@pytest.mark.slow
@settings(SEEDED, max_examples=30)
@given(st.data())
def test_layout_cases_fork_equally_through_a_real_seed(data):
    theirs = data.draw(plans())
    check_round_trip(fork_over_stream, theirs, data.draw(st.just(theirs) | laid_out_anew(theirs)))
