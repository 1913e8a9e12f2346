"""A version: a whole checkpoint in host memory, and the check that its values are finite."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch

from rfork.checkpoint.stored import StoredTensor
from rfork.errors import ForkError, Reason
from rfork.loading.host_checkpoint import HostCheckpoint
from rfork.loading.stored_chunks import views_of
from rfork.payload import Integers, OfferedNames, Payload
from rfork.payload.manifest import Storage
from rfork.protocol.identity import Identity, digest_of
from rfork.updates.blocks import Block, MappedBlock, Place, Region, map_blocks, map_privately
from rfork.util.memory import host_view
from rfork.weights.extent import Extent
from rfork.weights.inventory import describe
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPE_NAMES, DTYPES, View, Views

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_MOST_SHARED_REGIONS = 7

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class SharedMemoryHandle(NamedTuple):
    """`SharedMemoryHandle` is a version as any rank on its host can map it, for as long as its holder keeps it."""

    views: Views
    places: list[Place]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Map the version at once, and yield its tensors. It raises ForkError."""
        extents = map_privately(self.places)
        return ((view.name, _tensor(extents, view)) for view in self.views)


class Version(HostCheckpoint):
    """A version is a host checkpoint that other ranks can map, and that shares unchanged tensors with the next."""

    extents: Sequence[MappedBlock]
    difference: "Version | None" = None
    """The changes from the version before, for peers that hold that one."""

    @cached_property
    def digest(self) -> str:
        """Return a digest that is equal for equal tensors, whatever their order and their source."""
        return digest_of_tensors(self.manifest)

    def payload(self) -> Payload:
        return Payload(self.manifest, self.extents, self.names, retained_bytes=self.manifest.nbytes)

    def share(self) -> SharedMemoryHandle:
        """Return a handle by which this rank or another can map the version."""
        return SharedMemoryHandle(self.manifest.views, [extent.block.place for extent in self.extents])

    def tensor(self, view: View) -> torch.Tensor:
        """Return one of its tensors, which must not be written to."""
        return _tensor(self.extents, view)

    def tensor_like(self, other: View) -> torch.Tensor | None:
        """Return its tensor of that name and shape, if it has one."""
        view = self._views.get(other.name)
        return self.tensor(view) if view and view.shape == other.shape else None

    def shareable(self, storage: int) -> Block | None:
        """Return that storage's block, unless the next version should copy it: each region keeps a descriptor open."""
        block = self.extents[storage].block
        return block if block.place.path in self._largest_regions else None

    def storage_of(self, name: str, nbytes: int) -> int | None:
        """Return the storage of the tensor with this name, if it has this size."""
        storage = view.storage if (view := self._views.get(name)) else None
        return storage if storage is not None and self.extents[storage].nbytes == nbytes else None

    def unchanged_blocks(self, later: TensorManifest) -> list[Block | None]:
        """Return, for each storage of a later version, the block here that has its bytes, if any."""

        def block(index: int, storage: Storage) -> Block | None:
            ours = self.storage_of(later.name_of(index), storage.nbytes)
            is_same = ours is not None and self.manifest.storages[ours].digests == storage.digests
            return self.shareable(cast(int, ours)) if is_same else None

        return [block(index, storage) for index, storage in enumerate(later.storages)]

    def counterparts(self, later: TensorManifest) -> Integers:
        """Return, for each chunk of a later version, the one here at the same place in the same tensor, or -1."""
        chunks, firsts = later.chunks, np.full(len(later.storages), -1)
        for index, storage in enumerate(
            later.storages if later.chunk_size == self.manifest.chunk_size else ()
        ):
            if (ours := self.storage_of(later.name_of(index), storage.nbytes)) is not None:
                firsts[index] = self.manifest.chunks.first[ours]
        return np.where(firsts[chunks.storage] < 0, -1, firsts[chunks.storage] + chunks.position)

    def discard(self, drain_seconds: float = 0) -> None:
        super().discard(drain_seconds)
        difference, self.difference = self.difference, None
        if difference:
            difference.discard(drain_seconds)

    def _give_pages_back(self) -> None:
        for extent in self.extents:
            extent.let_go()

    @cached_property
    def _views(self) -> dict[str, View]:
        return {view.name: view for view in self.manifest.views}

    @cached_property
    def _largest_regions(self) -> set[str]:
        sizes = Counter[str]()
        for extent in self.extents:
            sizes[extent.block.place.path] += extent.nbytes
        return {path for path, _ in sizes.most_common(_MOST_SHARED_REGIONS)}


def _tensor(extents: Sequence[Extent], view: View) -> torch.Tensor:
    if view.storage is None:
        return torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
    return extents[view.storage].as_tensor(DTYPES[view.dtype], 0, view.shape, view.stride)


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def digest_of_tensors(manifest: TensorManifest) -> str:
    """Return a digest of the tensors' names, types, shapes and bytes."""
    digests = {index: storage.digests for index, storage in enumerate(manifest.storages)}
    return digest_of({v.name: [v.dtype, v.shape, digests.get(cast(int, v.storage))] for v in manifest.views})


def capture(
    tensors: NamedTensors,
    identify: Callable[[str], Identity],
    base: Version | None = None,
    names: OfferedNames | None = None,
) -> Version:
    """Copy the tensors, from any device, but for those that `base` holds. `identify` gets the version's digest."""
    entries, blocks, region = [], list[Block](), Region()
    try:
        for name, tensor in tensors:
            values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            entries.append(_Entry(name, DTYPE_NAMES[values.dtype], tuple(values.shape), values.nbytes))
            if values.nbytes:
                blocks.append(_block_for(name, values, base, region))
        # As vLLM's loader would give them if they were saved: some models depend on that.
        names_of_blocks = [entry.name for entry in entries if entry.nbytes]
        blocks[:] = [blocks[index] for index in sorted(range(len(blocks)), key=names_of_blocks.__getitem__)]
        extents = map_blocks(blocks)
    except BaseException:
        # The traceback keeps this frame.
        blocks.clear()
        region.empty()
        raise
    views = views_of(cast(list[StoredTensor], sorted(entries)))
    unnamed = describe(extents, Views.of(views), Identity(content=None), "checkpoint")
    manifest = unnamed.model_copy(update={"identity": identify(digest_of_tensors(unnamed))})
    return Version(manifest, extents, names)


def _block_for(name: str, values: torch.Tensor, base: Version | None, region: Region) -> Block:
    address, nbytes = values.data_ptr(), values.nbytes
    storage = base.storage_of(name, nbytes) if base else None
    if base and storage is not None and not _memcmp(base.extents[storage].address, address, nbytes):  # noqa: SIM102
        if block := base.shareable(storage):
            return block
    try:
        return region.write(host_view(address, nbytes))
    except OSError as error:
        raise ForkError(Reason.OUT_OF_MEMORY, f"cannot copy {name}: {error.strerror}") from None


_ELEMENTS_AT_A_TIME = 1 << 20


def check_finite(new: Version, running: Version | None) -> None:
    """Raise ForkError if a value is not finite where the running one is. Unchanged tensors are not read."""
    unchanged = running.unchanged_blocks(new.manifest) if running else None
    for view in new.manifest.views:
        if view.storage is not None and not (unchanged and unchanged[view.storage]):
            _check(view.name, new.tensor(view), running.tensor_like(view) if running else None)


def checked_finite(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Check the tensors one by one as they pass, for a version that is not held."""
    for name, tensor in tensors:
        _check(name, tensor, None)
        yield name, tensor


def _check(name: str, new: torch.Tensor, old: torch.Tensor | None) -> None:
    if not new.is_floating_point() or "float4" in str(new.dtype):  # That type has no such values.
        return
    for start in range(0, new.numel(), _ELEMENTS_AT_A_TIME):
        part = slice(start, start + _ELEMENTS_AT_A_TIME)
        values = new.reshape(-1)[part]
        values = values.float() if values.element_size() == 1 else values
        if values.sum().isfinite():
            continue
        # With nothing to compare it with, minus infinity passes for a mask.
        is_allowed = values.isneginf() if old is None else ~old.reshape(-1)[part].double().isfinite()
        if not (values.isfinite() | is_allowed).all():
            error = ForkError(Reason.VERSION_MISMATCH, f"{name} has values that are not finite")
            raise error.with_remedy(
                "Check the training run, and update to a version from before it diverged."
            )
