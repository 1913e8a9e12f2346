"""Bringing one model into host memory: from a peer if one has it, and else from storage."""

import math
from contextlib import ExitStack, closing, suppress
from itertools import pairwise

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import changed
from rfork.checkpoint.stored import Checkpoint
from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason, printable
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.loading.files import FileSearch
from rfork.loading.host_checkpoint import HostCheckpoint, HostSink
from rfork.loading.load import SourceFailed, load
from rfork.loading.search import LoadRequest
from rfork.loading.sources import CheckpointSeeds, LiveSeeds, Origin
from rfork.loading.stored_chunks import views_of
from rfork.payload.chunks import as_hex
from rfork.payload.manifest import Storages
from rfork.protocol.identity import Identity
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.fetching.reader_group import MAX_CO_READERS
from rfork.swarm.fetching.shared_reading import SharedReading
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.weights.manifest import TensorManifest
from seed_server.seed.cache import Item, MemoryCache


def hold(checkpoint: Checkpoint, identity: Identity, cache: MemoryCache, item: Item, node: SwarmNode) -> None:
    """Load a checkpoint into an item of the cache, and offer it. After an RforkError, the caller removes the item."""
    # A model that is added while the daemon runs may bring a version of its own.
    settings = node.settings.model_copy(update={"weights_version": identity.weights_version})
    held = _ModelSink(checkpoint, identity, cache, item, settings)
    why_not = checkpoint.unreadable or (
        not node.settings.fallback and "`fallback` is off, so storage is not read"
    )
    storage = [] if why_not else [Origin(lambda load: held.read(load.search.finder, None))]
    sources, publication = [LiveSeeds(), CheckpointSeeds(held.join), *storage], None
    try:
        publication = load(held, sources, node, Journal(printable(checkpoint.name))).publish(required=True)
    except ForkError as error:
        if not why_not:
            raise
        detail = str(error).rstrip(".")
        raise CheckpointError(f"no peer supplied {checkpoint.name} ({detail}), and {why_not}") from None
    finally:
        held.leave(lingers=publication is not None)
    if publication and "max_readers" not in node.settings.model_fields_set:
        # There is no inference to protect, and readers that take turns draw one copy between them.
        publication.readers.limit = MAX_CO_READERS
    item.publication = publication


class _ModelSink(HostSink[HostCheckpoint]):
    def __init__(
        self, stored: Checkpoint, identity: Identity, cache: MemoryCache, item: Item, settings: Settings
    ) -> None:
        self._stored = stored
        self._identity = identity
        self._cache, self._item = cache, item
        self._settings = settings
        self._reading: SharedReading | None = None

    def request(self) -> LoadRequest:
        return LoadRequest(self._identity, self._stored.content, checkpoint=self._identity)

    def make(self, manifest: TensorManifest) -> HostCheckpoint:
        ours = self._stored
        if manifest.layout != "checkpoint" or manifest.nbytes > (ours.nbytes or math.inf):
            raise ForkError(Reason.BAD_MANIFEST, f"the manifest is not that of {ours.name}, or is larger")
        if ours.tensors is not None and manifest.views != views_of(ours.tensors):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's tensors are not those of {ours.name}")
        return self._cache.allocate(self._item, manifest)

    def reset(self) -> None:
        super().reset()
        self._cache.remove([self._item])

    def join(self, finder: Finder, survey: Survey) -> None:
        """Join the peers that are reading the checkpoint. Raises SourceFailed."""
        try:
            self.read(finder, survey)
        except ForkError as error:
            self.leave(lingers=False)
            raise SourceFailed(error) from None

    def read(self, finder: Finder, survey: Survey | None) -> None:
        """Read storage together with whoever else does, and serve the chunks as they come."""
        ours, checkpoint = self._stored, CheckpointReading(self._identity, finder, survey)
        self.checkpoint = held = self.make(found := checkpoint.manifest)
        self._reading = checkpoint.start(whole=held.extents)
        self._reading.finish()
        identity, names = found.identity, checkpoint.names
        if checkpoint.begun_with is None:
            ours.content.check_unchanged()
            identity = checkpoint_identity(ours.content.name, ours.location, self._settings)
            if identity.traits != self._identity.traits:
                raise changed(f"the configuration of {ours.name}")
            names = ours.content.offered_names()
        digests, first = as_hex(self._reading.window.manifest.digests.values), 16 * found.chunks.first
        by_storage = (digests[start:end] for start, end in pairwise(first.tolist()))
        storages = Storages.on_host(found.storages.nbytes, by_storage)
        fields = {"layout", "algorithm", "chunk_size", "views"}
        held.names, held.manifest = (
            names,
            TensorManifest(identity=identity, storages=storages, **{f: getattr(found, f) for f in fields}),
        )

    def leave(self, *, lingers: bool) -> None:
        """End the shared reading, once the whole checkpoint is on offer or never will be."""
        reading, self._reading = self._reading, None
        if reading and lingers:
            threads.start("linger", reading.close)
        elif reading:
            reading.close()


def offer_small_files(checkpoint: Checkpoint, seeder: Seeder) -> list[Publication]:
    """Offer a Hub model's small files, which it takes from a peer if one has them, and else from the Hub."""
    settings, hub = seeder.settings, checkpoint.location
    if settings.caches == "off" or not isinstance(hub, HubCommit):
        return []
    # These need huggingface_hub, which a seed of directories may lack.
    from rfork.checkpoint.hub.revisions import Revision
    from rfork.loading.model_files import ModelFiles, offer_model_files

    revision = Revision.parse(checkpoint.name)
    with ExitStack() as stack:
        ModelFiles(
            lambda: stack.enter_context(closing(FileSearch(settings))), None, settings.stall_timeout
        ).take(hub)
    if hub.listing:
        with suppress(OSError):  # A cache may be read-only.
            revision.note(hub.commit)
    return offer_model_files(seeder, revision, hub.commit)
