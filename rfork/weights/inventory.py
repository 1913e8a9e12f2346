"""A set of tensors as disjoint extents and the views on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Chunks
from rfork.payload.chunks import as_hex, chunk_size_for
from rfork.payload.manifest import Algorithm, Storage
from rfork.protocol.identity import Identity
from rfork.protocol.messages import MAX_STORAGES, Layout
from rfork.weights.digests import algorithm_for, digest_in_parallel
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.manifest import DTYPE_NAMES, Kind, TensorManifest, View, reach


class Inventory:
    """An inventory lists a module's tensors and the memory that they use.

    Tensors that overlap share an extent. The rest of a storage is neither read nor written.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], kinds: Mapping[str, Kind]) -> None:
        self.tensors = dict(tensors)
        self.views: list[View] = []
        self.extents: list[Extent] = []
        self.has_holes: list[bool] = []
        """Whether an extent spans bytes that none of its tensors covers."""
        by_storage: dict[int, tuple[torch.UntypedStorage, list[tuple[int, int, bool, View]]]] = {}
        for name, tensor in tensors.items():
            if problem := why_unmovable(tensor):
                raise ForkError(Reason.UNSUPPORTED_MODEL, f"{name} {problem}")
            view = View(
                name, kinds[name], DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), None, 0
            )
            self.views.append(view)
            if count := tensor.numel():
                storage, size = tensor.untyped_storage(), tensor.element_size()
                start = int(tensor.storage_offset()) * size
                contiguous = tensor.is_contiguous()
                end = start + (count if contiguous else reach(view.shape, view.stride)) * size
                if end > storage.nbytes():
                    raise ForkError(Reason.UNSUPPORTED_MODEL, f"{name} has had its memory freed")
                used = (start, end, contiguous or _is_dense(view), view)
                by_storage.setdefault(storage._cdata, (storage, []))[1].append(used)
        for storage, uses in by_storage.values():
            self._add_extents(storage, uses)
        if len(self.extents) > MAX_STORAGES:
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"the model has more than {MAX_STORAGES} storages")

    def _add_extents(self, storage: torch.UntypedStorage, uses: list[tuple[int, int, bool, View]]) -> None:
        if len(uses) == 1:
            start, end, dense, view = uses[0]
            view.storage = len(self.extents)
            self.extents.append(Extent(storage, start, end - start))
            self.has_holes.append(not dense)
            return
        extent, covered = None, 0
        for start, end, dense, view in sorted(uses, key=lambda use: use[0]):
            if extent is None or start >= extent.offset + extent.nbytes:
                extent, covered = Extent(storage, start, 0), start
                self.extents.append(extent)
                self.has_holes.append(False)
            extent.nbytes = max(extent.nbytes, end - extent.offset)
            if dense and start <= covered:
                covered = max(covered, end)
            self.has_holes[-1] = covered < extent.offset + extent.nbytes
            view.storage, view.offset = len(self.extents) - 1, start - extent.offset

    def describe(self, identity: Identity, layout: Layout, **extras: Any) -> TensorManifest:
        """Return the manifest of these tensors, as they are now."""
        return describe(self.extents, self.views, identity, layout, **extras)


def describe(
    extents: Sequence[Extent],
    views: list[View],
    identity: Identity,
    layout: Layout,
    algorithm: Algorithm | None = None,
    chunk_size: int | None = None,
    **extras: Any,
) -> TensorManifest:
    """Digest the extents as they are now. `extras` are further fields of the manifest.

    To compare the result with a peer's manifest, give that one's `algorithm` and `chunk_size`.
    """
    sizes = [extent.nbytes for extent in extents]
    chunks = Chunks(sizes, chunk_size or chunk_size_for(sum(sizes)))
    algorithm = algorithm or algorithm_for(extents)
    finish_device_work(extents)
    digests = as_hex(digest_in_parallel(extents, chunks, np.arange(len(chunks)), algorithm))
    first = (chunks.first * 16).tolist()
    storages = [
        Storage(extent.nbytes, extent.device_index != HOST, digests[first[index] : first[index + 1]])
        for index, extent in enumerate(extents)
    ]
    return TensorManifest(
        identity=identity,
        layout=layout,
        algorithm=algorithm,
        chunk_size=chunks.size,
        storages=storages,
        views=views,
        **extras,
    )


def why_unmovable(tensor: torch.Tensor) -> str | None:
    """Return why a tensor's values are not simply the bytes of its storage."""
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "has no values yet (it is on the meta device, or lazy): load or compute it first"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"is on {tensor.device}, and rfork moves only host and CUDA memory"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
        return "is sparse, nested or in an opaque format"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which wraps other tensors"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view"
    return None


def _is_dense(view: View) -> bool:
    covered = 1
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        if size > 1 and step > covered:
            return False
        covered += (size - 1) * step
    return True
