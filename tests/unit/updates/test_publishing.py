import gc
import os

import pytest
import torch

import rfork
from rfork.protocol.identity import Identity
from rfork.updates.compatibility import check_head_is_a_copy, misshapen, missing_and_extra, outline_of
from rfork.updates.version import capture
from testbed import updates

ONE = torch.ones(2)


def version_of(tensors, base=None):
    return capture(tensors.items(), lambda digest: Identity(content=digest), base)


@pytest.mark.parametrize(
    ("tensors", "name", "words"),
    [
        ({"a": ONE}, "org/model", "cannot name a version"),
        ({}, "m", "no tensors"),
        (ONE, "m", "not a Tensor"),
        ([ONE], "m", "pairs of a name and a tensor"),
        ({"a": 1}, "m", r"`a` \(int\) is no named tensor"),
        ([("a", ONE), ("a", ONE)], "m", "`a` is given twice"),
        ({"a": ONE.to("meta")}, "m", "`a` has no values"),
    ],
)
def test_bad_input_is_named(tensors, name, words):
    with pytest.raises(rfork.SettingsError, match=words):
        rfork.publish(tensors, name, 1)


def test_awkward_tensors_come_back_as_they_were():
    tensors = {
        "transposed": torch.arange(6.0).view(2, 3).T,
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "odd": torch.tensor([True, False, True]),
        "expanded": torch.ones(1).expand(5),
        "trained": torch.nn.Parameter(torch.ones(3)),
    }
    version = version_of(tensors)
    torch.testing.assert_close(dict(version.share().tensors()), tensors)
    assert version_of(dict(reversed(tensors.items()))).digest == version.digest


def test_a_version_outlives_its_base_and_a_forked_child():
    base = version_of({"same": torch.ones(1 << 14), "other": torch.ones(1 << 14)})
    tensors = {"same": torch.ones(1 << 14), "other": torch.full((1 << 14,), 2.0)}
    later = version_of(tensors, base)
    assert later.extents[1].block is base.extents[1].block  # In the order of their names.
    del base
    if (child := os.fork()) == 0:
        del later
        os._exit(0)
    os.waitpid(child, 0)
    torch.testing.assert_close(dict(later.share().tensors()), tensors)


def test_a_tied_head_may_be_left_out_or_repeated_but_not_trained():
    embedding = {"embed.weight": ONE}
    ours = outline_of(version_of(embedding).manifest)
    for fine in (embedding | {"lm_head.weight": ONE}, {"embed.weight": ONE.bfloat16()}):
        theirs = outline_of(manifest := version_of(fine).manifest)
        assert misshapen(ours, theirs) is missing_and_extra(ours, theirs, ties_head=True) is None
        check_head_is_a_copy(manifest)
    with pytest.raises(rfork.ForkError, match=r"lm_head\.weight differs from the embedding"):
        check_head_is_a_copy(version_of(embedding | {"lm_head.weight": -ONE}).manifest)


def test_a_copy_that_stops_halfway_is_freed_though_its_error_is_kept():
    gc.collect()
    before = updates.held_bytes()
    with pytest.raises(rfork.SettingsError) as kept:
        rfork.publish(updates.tensors() | {"step": 7}, "halfway", 1)
    assert "no named tensor" in str(kept.value)
    assert updates.held_bytes() == before
