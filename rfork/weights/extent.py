"""A run of bytes that moves as one piece."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from rfork.errors import ForkError, Reason
from rfork.payload import HOST
from rfork.util.log import format_bytes
from rfork.weights.inspecting import inspecting

ALIGNMENT = 64


@dataclass(slots=True)
class Extent:
    """An extent is the part of a torch storage that tensors use, as a segment. Holding it keeps that memory alive."""

    storage: torch.UntypedStorage
    offset: int
    nbytes: int

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device | str = "cpu", offset: int = 0) -> "Extent":
        """Return new memory, `offset` bytes into its storage. It raises ForkError."""
        try:
            storage = torch.empty(offset + nbytes, dtype=torch.uint8, device=device).untyped_storage()
        except RuntimeError as error:
            raise ForkError(
                Reason.OUT_OF_MEMORY, f"cannot allocate {format_bytes(nbytes)} on {device}"
            ) from error
        return cls(storage, offset, nbytes)

    @property
    def address(self) -> int:
        """Return the address of its first byte."""
        return self.storage.data_ptr() + self.offset

    @property
    def device_index(self) -> int:
        """Return the CUDA device, or HOST."""
        index = self.storage.device.index  # A storage on the host has none, and `type` is slow.
        return HOST if index is None else index

    @property
    def padding(self) -> int:
        """Return 0, since the rest of its storage may hold anything."""
        return 0

    def as_bytes(self) -> torch.Tensor:
        """Return a uint8 tensor on the same memory."""
        return self.as_tensor(torch.uint8, 0, (self.nbytes,), (1,))

    def as_tensor(
        self, dtype: torch.dtype, offset: int, shape: Iterable[int], stride: Iterable[int]
    ) -> torch.Tensor:
        """Return a tensor on the same memory. `offset` is in bytes from the start of the extent."""
        start = (self.offset + offset) // dtype.itemsize
        tensor = torch.empty(0, dtype=dtype, device=self.storage.device)
        return tensor.set_(self.storage, start, tuple(shape), tuple(stride))


@dataclass(slots=True)
class PackedExtent(Extent):
    """`PackedExtent` is one of many in a mapping of rfork's own, each of which starts at a multiple of ALIGNMENT."""

    @property
    def padding(self) -> int:
        return -self.nbytes % ALIGNMENT


@inspecting("waiting for the device")
def finish_device_work(extents: Iterable[Extent]) -> None:
    """Wait for queued kernels, which a transfer engine would otherwise race with."""
    for index in {extent.device_index for extent in extents} - {HOST}:
        torch.cuda.synchronize(index)
