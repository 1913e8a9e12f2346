"""Bringing a version into host memory while the replica serves, moving only what it lacks."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from rfork.errors import ForkError, Reason, RforkError
from rfork.loading.checkpoint_reading import CheckpointReading, NamedTensors, stream_tensors
from rfork.loading.host_checkpoint import HostSink
from rfork.loading.load import Load, load, offer
from rfork.loading.retention import room_for_copy
from rfork.loading.search import LoadRequest
from rfork.loading.sources import LiveSeeds, Origin
from rfork.payload import Payload
from rfork.payload.chunks import chunk_size_for
from rfork.protocol.updates import Pin
from rfork.swarm.node import SwarmNode
from rfork.updates.blocks import Region, map_blocks
from rfork.updates.difference import difference_identity, rebuild, take_difference
from rfork.updates.source import ByteCounter, UpdateCancelled, VersionSource
from rfork.updates.version import Version, capture, digest_of_tensors
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import is_contiguous

Check = Callable[[TensorManifest], None]
"""Raises ForkError if a version is of no use. It is called before any byte moves."""


class NoRoom(RforkError):
    """This error means that the version passed its check, but may not be held in host memory."""

    def __init__(self, why: str, manifest: TensorManifest) -> None:
        super().__init__(why)
        self.manifest = manifest


def stage(
    source: VersionSource, base: Version | None, node: SwarmNode, counter: ByteCounter, check: Check
) -> Version:
    """Bring a version into host memory, and return it verified and on offer.

    It shares what has not changed with `base`. It raises RforkError.
    """
    with closing(_Staging(source, base, node, counter, check)) as staging:
        storage = [Origin(lambda _: staging.read())] if source.content and source.content.has_files else []
        return staging.publish(load(staging, [LiveSeeds(), *storage], node, counter.journal(source.name)))


class _Staging(HostSink[Version]):
    def __init__(
        self, source: VersionSource, base: Version | None, node: SwarmNode, counter: ByteCounter, check: Check
    ) -> None:
        self._source = source
        self._base = base
        self._node = node
        self._counter = counter
        self._check = check
        self._room = ExitStack()
        self._difference: Version | None = None

    def request(self) -> LoadRequest:
        source = self._source
        reads = bool(source.content and source.content.has_files)
        return LoadRequest(
            source.pin.identity,
            source.content,
            also_ask=source.seeds,
            waits=reads,
            check_cancelled=self._counter.check,
        )

    def make(self, manifest: TensorManifest) -> Version:
        _check_form(manifest)
        if self._source.pin.digest not in (None, digest_of_tensors(manifest)):
            raise ForkError(Reason.DIGEST_MISMATCH, "the seed has other tensors under this name")
        super().reset()
        held = self._base.unchanged_blocks(manifest) if self._base else [None] * len(manifest.storages)
        pairs, region = list(zip(held, manifest.storages, strict=True)), Region()
        try:
            self._admit(manifest, sum(storage.nbytes for block, storage in pairs if block is None))
            extents = map_blocks([block or region.reserve(storage.nbytes) for block, storage in pairs])
        finally:
            del held, pairs  # A traceback would keep this frame, and with it the base's blocks.
        return Version(manifest, extents)

    def prefill(self, payload: Payload) -> None:
        payload.retained_bytes = payload.manifest.nbytes
        if self._base and self.checkpoint:
            manifest = self.checkpoint.manifest
            self._fetch_difference(self._base, manifest)
            rebuild(payload, manifest, self._base, self._difference)
            self._counter.ready_bytes = int(manifest.chunks.length[~payload.missing].sum())

    def reset(self) -> None:
        self._drop_difference()
        super().reset()

    def read(self) -> None:
        """Read storage. Which tensors have changed is not known until they have been read."""
        content = self._source.content
        reading = self._source.reading(self._node, self._counter)
        self._admit(reading.manifest, reading.manifest.nbytes)
        with closing(self._tensors(reading)) as tensors:
            version = capture(tensors, lambda _: reading.manifest.identity, self._base, reading.names)
        self.checkpoint = version
        if content and reading.begun_with is None:
            content.check_unchanged()
        self._check(version.manifest)  # Now with its digests.
        if self._base and (difference := take_difference(self._base, version)):
            name = f"changes to {self._source.name}"
            with suppress(ForkError):  # Peers then take whole chunks.
                difference.publication = offer(difference.payload, self._node, self._counter.journal(name))
            self._difference = difference

    def publish(self, loaded: Load) -> Version:
        """Offer the version that has been loaded, and hand it over."""
        if (version := self.checkpoint) is None:
            raise ForkError(Reason.INCOMPLETE, "nothing was staged")
        try:
            loaded.publish()
        finally:  # The update may be called off just after the offer, which `close` then withdraws.
            version.publication = loaded.publication
        version.difference, self._difference, self.checkpoint = self._difference, None, None
        return version

    def close(self) -> None:
        """Let go of all memory now: a search refers to this object until the next collection."""
        self._room.close()
        self.reset()
        self._base = None

    def _tensors(self, reading: CheckpointReading) -> NamedTensors:
        with closing(stream_tensors(reading)) as tensors:
            for named in tensors:
                self._counter.check()
                yield named

    def _admit(self, manifest: TensorManifest, nbytes: int) -> None:
        try:
            self._check(manifest)
        except ForkError as error:
            raise UpdateCancelled(error) from None
        self._counter.total_bytes = max(self._counter.total_bytes, manifest.nbytes)
        self._room.close()
        if no_room := self._room.enter_context(room_for_copy(nbytes, 1, self._node.settings)):
            raise NoRoom(no_room.detail.replace("seeding", "staging"), manifest)

    def _fetch_difference(self, base: Version, manifest: TensorManifest) -> None:
        def check(found: TensorManifest) -> None:
            if found.nbytes > manifest.nbytes:
                raise ForkError(Reason.BAD_MANIFEST, "the difference is larger than the version")

        self._drop_difference()
        if None in base.unchanged_blocks(manifest):
            pin = Pin(identity=difference_identity(base, manifest))
            source = VersionSource(f"changes to {self._source.name}", pin, None, self._source.seeds)
            with suppress(RforkError):  # Whole chunks will do.
                self._difference = stage(source, None, self._node, self._counter, check)
        self._counter.check()

    def _drop_difference(self) -> None:
        difference, self._difference = self._difference, None
        if difference:
            difference.discard()


def _check_form(manifest: TensorManifest) -> None:
    """As `capture` and rfork-seed describe a checkpoint."""
    if (
        manifest.digests_follow
        or (manifest.algorithm, manifest.chunk_size) != ("xxh3", chunk_size_for(manifest.nbytes))
        or any(len(views) != 1 or views[0].offset for views in manifest.views_by_storage)
        or not all(is_contiguous(view.shape, view.stride) for view in manifest.views)
    ):
        raise ForkError(Reason.BAD_MANIFEST, "the manifest is not that of a whole checkpoint")
