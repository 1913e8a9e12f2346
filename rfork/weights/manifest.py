"""The kind of payload that holds tensors: the views on its segments, and a model's other state."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Literal, Self, cast

from pydantic import Field, model_validator

from rfork.payload import Digests, Integers, Manifest, Segments
from rfork.payload.manifest import Array
from rfork.protocol.messages import MAX_STORAGES
from rfork.util.parsing import PeerInput
from rfork.weights.digests import digest_chunks
from rfork.weights.extent import Extent, finish_device_work
from rfork.weights.views import DTYPES, Name, Size, View, Views, is_contiguous


class ExtraState(PeerInput):
    """`ExtraState` describes a module that has its own ways of saving or loading its state dict."""

    version: Literal[1] = 1
    entries: dict[Name, str]
    """Those that are not its tensors, as JSON."""
    attributes: Name
    """A digest of its plain values, which its hooks may have set."""


class AfterProcessing(PeerInput):
    """This class lists the segments that a seed cannot offer from its model, so that a replica keeps no others."""

    freed: Annotated[list[Size], Field(max_length=MAX_STORAGES)]
    overwritten: Annotated[list[Size], Field(max_length=MAX_STORAGES)]


class TensorManifest(Manifest):
    """A tensor manifest describes a module's weights, or a checkpoint's tensors. Its segments are extents."""

    version: Literal[3] = 3
    views: Views
    attributes: dict[Name, str] = Field(default={})
    """Plain Python values that loading set, by path, as JSON."""
    derived_attributes: dict[Name, str] = Field(default={})
    """Those that post-processing set."""
    shrunk: Annotated[list[Name], Field(max_length=4 * MAX_STORAGES)] = Field(default=[])
    """Parameters that post-processing made smaller, and left in the memory that a reload will need again."""
    witnesses: dict[Name, Name] = Field(default={})
    """Digests of values that are not moved, but must come out equal on the replica."""
    checkpoint_dtypes: dict[Name, Name] = Field(default={})
    """What vLLM learns from the checkpoint's headers, for a replica that has no files."""
    extra_state: ExtraState | None = None
    after_processing: AfterProcessing | None = None
    """In the loaded layout, what the first seed saw post-processing do."""

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        self.views.check_fill(self.storages.nbytes)
        return self

    @cached_property
    def views_by_storage(self) -> list[list[View]]:
        """Return the tensors in each segment."""
        grouped: list[list[View]] = [[] for _ in range(len(self.storages))]
        for view in self.views:
            if view.storage is not None:
                grouped[view.storage].append(view)
        return grouped

    def take_digests(self, segments: Segments, ids: Integers) -> Digests:
        return digest_chunks(cast(Mapping[int, Extent], segments), self.chunks, ids, self.algorithm)

    def wait_for_device(self, segments: Segments) -> None:
        finish_device_work(cast(Mapping[int, Extent], segments).values())

    def name_of(self, storage: int) -> str:
        return self.views_by_storage[storage][0].name

    def arrays(self) -> Iterator[Array]:
        for view in self.views:
            if view.storage is None or is_contiguous(view.shape, view.stride):
                yield Array(view.name, view.shape, DTYPES[view.dtype].itemsize, view.storage, view.offset)
