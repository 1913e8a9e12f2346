"""What one model will offer, kept from its load until the worker has loaded all its models, and after."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.loading.retention import room_for_copy
from rfork.payload import OfferedNames, Payload
from rfork.report.journal import Journal
from rfork.swarm.engines import Hold
from rfork.swarm.node import SwarmNode
from rfork.util import threads
from rfork.weights.extent import Extent
from rfork.weights.inspecting import attempt
from rfork.weights.layouts.state import memory_of, walk_model
from rfork.weights.manifest import AfterProcessing, TensorManifest
from rfork.weights.snapshot import CHANGED, Snapshot, host_buffers


class KeptWeights:
    """`KeptWeights` holds the snapshot that a model will offer, or why it has none.

    Without one the model is no seed, and loads all the same.
    """

    def __init__(self, node: SwarmNode, journal: Journal, ranks_on_host: int) -> None:
        self.journal = journal
        self.snapshot: Snapshot | ForkError = CHANGED
        self.manifest: TensorManifest | None = None
        """What this model's seeds offer, which a replica that has forked knows even if it is no seed."""
        self.names: OfferedNames | None = None
        self.wanted = node.seeder is not None
        self._settings = node.settings
        self._transports = node.transports
        self._holds: list[Hold] = []
        self._ranks_on_host = ranks_on_host
        self._buffers: Future[list[Extent]] | None = None

    def prepare_copy(self, sizes: Sequence[int]) -> None:
        """Get the memory of the next copy ready while storage is being read, if there is plenty."""

        def allocate() -> list[Extent]:
            # As much again for the load itself, which has not taken its memory yet.
            with room_for_copy(2 * sum(sizes), self._ranks_on_host, self._settings) as no_room:
                return [] if no_room else host_buffers(sizes)

        if self.wanted:
            self._buffers = threads.start("copy", allocate, expected=ForkError)

    def take(
        self,
        describe: Callable[[], tuple[TensorManifest, Sequence[Extent]]],
        *,
        copy: bool,
        expected: AfterProcessing | None = None,
    ) -> None:
        """Take a snapshot of the weights.

        With `copy`, the snapshot outlasts changes to the tensors, if the host has room. It outlasts only those that
        are `expected`, if a seed has listed them.
        """

        def snapshot() -> Snapshot:
            preparing, self._buffers = self._buffers, None
            manifest, extents = describe()
            self.manifest = manifest
            buffers = preparing.result() if preparing else []
            if buffers and [b.nbytes for b in buffers] == [e.nbytes for e in extents[: len(buffers)]]:
                return Snapshot(manifest, extents, None, buffers)
            if not copy:
                return Snapshot(manifest, extents, CHANGED)
            listed = {*expected.freed, *expected.overwritten} if expected else range(len(extents))
            nbytes = sum(extent.nbytes for index, extent in enumerate(extents) if index in listed)
            with room_for_copy(nbytes, self._ranks_on_host, self._settings) as no_copy:
                return Snapshot(manifest, extents, no_copy, expected=expected)

        if self.wanted:
            with self.journal.phase("publish"):
                self.snapshot = attempt("preparing to seed", snapshot)

    def after_processing(self, model: nn.Module) -> None:
        """Take over the memory that post-processing has let go of, in place of a copy of it."""
        if isinstance(snapshot := self.snapshot, Snapshot) and snapshot.has_borrowed:
            with self.journal.phase("publish"):
                in_use = attempt(
                    "preparing to seed", lambda: set(map(memory_of, walk_model(model).tensors.values()))
                )
                if isinstance(in_use, ForkError):
                    self.snapshot = in_use
                else:
                    snapshot.take_over_freed(in_use)

    def keep_registered(self, payload: Payload) -> None:
        """Keep the forked memory registered.

        It will be offered as it is, so a transfer engine need not register it twice.
        """
        self._holds += self._transports.keep_registered(payload)

    def release_registration(self) -> None:
        """End `keep_registered`, once the weights are on offer or their memory is to be freed."""
        while self._holds:
            self._holds.pop().release()

    def why_no_copy(self, nbytes: int) -> ForkError | None:
        """Return what would keep `take` from making a copy now."""
        with room_for_copy(nbytes, self._ranks_on_host, self._settings) as no_copy:
            return no_copy

    def payload(self) -> Payload:
        """Return the weights as they were. It raises ForkError if they are gone."""
        if isinstance(snapshot := self.snapshot, ForkError):
            raise snapshot.detached()
        extents = snapshot.settle()
        return Payload(snapshot.manifest, extents, self.names, retained_bytes=snapshot.retained_bytes)

    def forget_copy(self) -> None:
        """Drop the host copy. It would outlast an update, and vouch for weights that this replica no longer has."""
        if isinstance(self.snapshot, Snapshot) and self.snapshot.retained_bytes:
            self.snapshot = ForkError(Reason.WEIGHTS_CHANGED, "the weights are being replaced")
            self.journal.not_seeding(self.snapshot)
