"""A set of tensors as disjoint extents and the views on them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import torch

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Chunks, Integers
from rfork.payload.chunks import as_hex, chunk_size_for
from rfork.payload.manifest import Algorithm, Storages
from rfork.protocol.identity import Identity
from rfork.protocol.messages import MAX_STORAGES, Layout
from rfork.weights.digests import algorithm_for, digest_in_parallel
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPE_NAMES, DTYPES, Form, Kind, Views, numbered

_Use = tuple[int, Extent, bool]
"""A tensor's place in the inventory, the extent that it would have alone, and whether it leaves holes in that."""


class Inventory:
    """An inventory lists a module's tensors and the memory that they use.

    Tensors that overlap share an extent. The rest of a storage is neither read nor written.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], kinds: Mapping[str, Kind]) -> None:
        self.tensors = dict(tensors)
        names, listed = list(tensors), list(tensors.values())
        for name, tensor in () if _are_ordinary(listed) else tensors.items():
            if problem := why_unmovable(tensor):
                raise ForkError(Reason.UNSUPPORTED_MODEL, f"{name} {problem}")
        columns = (
            map(part, listed) for part in (attrgetter("dtype"), attrgetter("shape"), methodcaller("stride"))
        )
        found, numbers = numbered(zip(map(kinds.__getitem__, names), *columns, strict=True))
        forms = [Form(kind, DTYPE_NAMES[dtype], tuple(shape), stride) for kind, dtype, shape, stride in found]
        self.views = Views(names, forms, numbers, [None] * len(names), [0] * len(names))
        self.extents: list[Extent] = []
        self.has_holes: list[bool] = []
        """Whether an extent spans bytes that none of its tensors covers."""
        self._add_all(listed)
        if len(self.extents) > MAX_STORAGES:
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"the model has more than {MAX_STORAGES} storages")

    def _add_all(self, tensors: list[torch.Tensor]) -> None:
        """Most tensors have a storage to themselves, so all is first worked out for each one alone, in columns."""
        views = self.views
        measures = [(form.span, DTYPES[form.dtype].itemsize, not _is_dense(form)) for form in views.forms]
        spans, itemsizes, holes = np.array(measures, np.int64).reshape(-1, 3)[views.form_numbers].T
        used = np.flatnonzero(spans)
        indexes = used.tolist()
        placed = tensors if len(used) == len(tensors) else [tensors[index] for index in indexes]
        storages = [tensor.untyped_storage() for tensor in placed]
        starts = _column(methodcaller("storage_offset"), placed) * itemsizes[used]
        is_freed = starts + spans[used] > _column(torch.UntypedStorage.nbytes, storages)
        if is_freed.any():
            name = views.names[used[is_freed.argmax()]]
            raise ForkError(Reason.UNSUPPORTED_MODEL, f"{name} has had its memory freed")
        alone = list(map(Extent, storages, starts.tolist(), spans[used].tolist()))
        has_holes = holes[used].astype(bool).tolist()
        keys = _column(attrgetter("_cdata"), storages)
        if len(used) == len(tensors) and np.diff(np.sort(keys)).all():
            self.extents, self.has_holes, views.storages = alone, has_holes, indexes
        else:
            self._add_in_turn(keys.tolist(), list(zip(indexes, alone, has_holes, strict=True)))

    def _add_in_turn(self, keys: list[int], uses: list[_Use]) -> None:
        """Add extents in the order in which their storages are first used. `keys` stand for the storages."""
        shared: dict[int, list[_Use]] = {key: [] for key, count in Counter(keys).items() if count > 1}
        for key, use in zip(keys, uses, strict=True):
            if key in shared:
                shared[key].append(use)
        for key, (index, extent, has_holes) in zip(keys, uses, strict=True):
            if key not in shared:
                self.views.storages[index] = len(self.extents)
                self.extents.append(extent)
                self.has_holes.append(has_holes)
            elif shared[key][0][0] == index:
                self._add_shared(shared[key])

    def _add_shared(self, uses: list[_Use]) -> None:
        """Add the extents of one storage that several tensors use."""
        extent, covered = None, 0
        for index, own, has_holes in sorted(uses, key=lambda use: use[1].offset):
            start, end = own.offset, own.offset + own.nbytes
            if extent is None or start >= extent.offset + extent.nbytes:
                extent, covered = Extent(own.storage, start, 0), start
                self.extents.append(extent)
                self.has_holes.append(False)
            extent.nbytes = max(extent.nbytes, end - extent.offset)
            if not has_holes and start <= covered:
                covered = max(covered, end)
            self.has_holes[-1] = covered < extent.offset + extent.nbytes
            self.views.storages[index] = len(self.extents) - 1
            self.views.offsets[index] = start - extent.offset

    def describe(self, identity: Identity, layout: Layout, **extras: Any) -> TensorManifest:
        """Return the manifest of these tensors, as they are now."""
        return describe(self.extents, self.views, identity, layout, **extras)


def describe(
    extents: Sequence[Extent],
    views: Views,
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
    by_storage = [digests[start:end] for start, end in pairwise(first)]
    storages = Storages(sizes, [extent.device_index != HOST for extent in extents], by_storage)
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


def _column(read: Callable[[Any], int], items: Sequence[object]) -> Integers:
    return np.fromiter(map(read, items), np.int64, len(items))


def _are_ordinary(tensors: list[torch.Tensor]) -> bool:
    """Return True only if `why_unmovable` would find nothing in any of them. It takes half as long as asking."""
    return (
        set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}
        and all(device.type in ("cpu", "cuda") for device in set(map(attrgetter("device"), tensors)))
        and set(map(attrgetter("layout"), tensors)) <= {torch.strided}
        and all(
            dtype in DTYPE_NAMES and not dtype.is_complex for dtype in set(map(attrgetter("dtype"), tensors))
        )
        and not any(map(attrgetter("is_nested"), tensors))
        and not any(map(torch.Tensor.is_neg, tensors))
    )


def _is_dense(form: Form) -> bool:
    covered = 1
    for step, size in sorted(zip(form.stride, form.shape, strict=True)):
        if size > 1 and step > covered:
            return False
        covered += (size - 1) * step
    return True
