"""What compiled and captured graphs take for granted of a model, across an update: its numbers and addresses."""

from collections.abc import Callable

import torch
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.weights import attributes
from rfork.weights.layouts.state import walk_model
from rfork.weights.walk import Contents


class GraphInputs:
    """`GraphInputs` notes what compiled and captured graphs assume of a model, before its weights are replaced.

    It keeps the memory that CUDA graphs point at alive.
    """

    def __init__(
        self, model: nn.Module, contents: Contents, is_captured: Callable[[torch.Tensor], bool]
    ) -> None:
        self._model = model
        self._floats = attributes.floats(contents)
        self._tensors = {
            path: tensor.data
            for path, tensor in contents.tensors.items()
            if is_captured(tensor) and tensor.numel()
        }

    @torch.no_grad()
    def keep_valid(self) -> set[str]:
        """Move tensors that loading made anew back to their old addresses, and give the paths of all tensors.

        It raises ForkError if that cannot do.
        """
        contents = walk_model(self._model)
        for path, value in attributes.floats(contents).items():
            # Kernels cache such numbers too, so this holds in eager mode. A stopwatch's reading is not one.
            if self._floats.get(path, value) != value and not path.endswith("_time"):
                detail = (
                    f"{path} would change from {self._floats[path]} to {value}, and compiled code holds it"
                )
                raise ForkError(Reason.VERSION_MISMATCH, detail)
        for path, old in self._tensors.items():
            if (new := contents.tensors.get(path)) is None or new.data_ptr() == old.data_ptr():
                continue
            if _layout(new) != _layout(old):
                raise ForkError(
                    Reason.VERSION_MISMATCH, f"{path} would change its shape under captured graphs"
                )
            with torch.inference_mode(new.is_inference() or old.is_inference()):
                old.copy_(new)
                new.data = old
        return set(contents.tensors)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()
