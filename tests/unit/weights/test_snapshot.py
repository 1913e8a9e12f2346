"""Weights as they were before post-processing."""

import pytest
import torch

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.weights.inventory import Inventory
from rfork.weights.snapshot import Snapshot
from testbed.swarm.models import raw_bytes

NO_COPY = ForkError(Reason.NOT_RETAINED, "retain is never")


def keep(tensors):
    pass


def drop(tensors):
    del tensors["weight"]


def rewrite_in_place(tensors):
    tensors["weight"][-1] = -1


def free_in_place(tensors):
    tensors["weight"].untyped_storage().resize_(0)


def retie(tensors):
    tensors["head"] = tensors["embedding"]


def snapshot_after(change, no_copy=None):
    tensors = {"embedding": torch.arange(50.0), "head": torch.arange(50.0), "weight": torch.ones(1000)[10:]}
    originals = [raw_bytes(tensor) for tensor in tensors.values()]
    inventory = Inventory(tensors, dict.fromkeys(tensors, "parameter"))
    snapshot = Snapshot(inventory.describe(Identity(content="c"), "loaded"), inventory.extents, no_copy)
    del inventory
    change(tensors)
    extents = snapshot.settle()
    assert [raw_bytes(extent.as_bytes()) for extent in extents] == originals
    return snapshot, extents, tensors


@pytest.mark.parametrize("no_copy", [None, NO_COPY], ids=["copy allowed", "no copy"])
@pytest.mark.parametrize("change", [keep, retie])
def test_what_was_kept_is_served_live(change, no_copy):
    snapshot, extents, tensors = snapshot_after(change, no_copy)
    assert snapshot.retained_bytes == 0
    assert {extent.address for extent in extents} <= {tensor.data_ptr() for tensor in tensors.values()}


@pytest.mark.parametrize("change", [drop, rewrite_in_place, free_in_place])
def test_what_was_lost_is_retained_or_refused_by_name(change):
    assert snapshot_after(change)[0].retained_bytes == 990 * 4
    with pytest.raises(ForkError, match="not_retained: weight was changed or freed: retain is never"):
        snapshot_after(change, NO_COPY)
