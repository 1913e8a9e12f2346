"""Which tensors an inventory refuses, however many ordinary ones are beside them."""

import pytest
import torch

from rfork.errors import ForkError
from rfork.weights.inventory import Inventory


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(8)
    return tensor


def inventory_with(tensor):
    tensors = {"empty": torch.ones(0), "first": torch.ones(3), "odd": tensor, "last": torch.ones(3)}
    return Inventory(tensors, dict.fromkeys(tensors, "tensor"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: torch.ones(2, device="meta"), "has no values yet"),
        (torch.nn.UninitializedParameter, "has no values yet"),
        (lambda: torch.eye(2).to_sparse(), "is sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "is sparse, nested"),
        (
            lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
            "is sparse, nested or in an opaque",
        ),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "is a Wrapper"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "is a lazily conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "is a lazily conjugated or negated"),
        (freed, "has had its memory freed"),
    ],
)
def test_a_tensor_that_is_not_simply_its_bytes_is_refused_by_name(make, problem):
    with pytest.raises(ForkError, match=f"odd {problem}"):
        inventory_with(make())


def test_a_complex_tensor_is_taken():
    inventory = inventory_with(torch.ones(2, dtype=torch.complex64))
    assert [view.storage for view in inventory.views] == [None, 0, 1, 2]
    assert [extent.nbytes for extent in inventory.extents] == [12, 16, 12]
