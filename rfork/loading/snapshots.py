"""Keeping what a model will offer, once the worker has loaded all its models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rfork.errors import ForkError, Reason
from rfork.loading.retention import room_for_copy
from rfork.loading.seeding import LoadedModel
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting
from rfork.weights.manifest import Manifest
from rfork.weights.snapshot import Snapshot

Describe = Callable[[], tuple[Manifest, Sequence[Extent]]]


class Snapshots:
    """Takes a model's snapshot. If that fails the model is no seed, and loads all the same."""

    def __init__(self, loaded: LoadedModel, ranks_on_host: int, cannot_seed: ForkError | None) -> None:
        self._loaded = loaded
        self._ranks_on_host = ranks_on_host
        self._cannot_seed = cannot_seed

    @property
    def wanted(self) -> bool:
        """Whether this replica is to seed, and can listen."""
        return self._loaded.settings.serve and self._cannot_seed is None

    def take(self, describe: Describe, *, copy: bool) -> None:
        """With `copy`, the snapshot outlasts changes to the tensors, if the host has room."""
        if not self._loaded.settings.serve:
            return
        with self._seeding_optional(), self._loaded.journal.phase("publish"):
            if self._cannot_seed:
                raise self._cannot_seed
            manifest, extents = describe()
            if copy:
                with room_for_copy(manifest.nbytes, self._ranks_on_host, self._loaded.settings) as no_copy:
                    self._loaded.snapshot = Snapshot(manifest, extents, no_copy)
            else:
                no_copy = ForkError(Reason.WEIGHTS_CHANGED, "vLLM did so after loading")
                self._loaded.snapshot = Snapshot(manifest, extents, no_copy)

    def why_no_copy(self, nbytes: int) -> ForkError | None:
        """What would keep `take` from making a copy now."""
        with room_for_copy(nbytes, self._ranks_on_host, self._loaded.settings) as no_copy:
            return no_copy

    @contextmanager
    def _seeding_optional(self) -> Iterator[None]:
        try:
            with inspecting("preparing to seed"):
                yield
        except ForkError as error:
            self._loaded.journal.not_seeding(error)
