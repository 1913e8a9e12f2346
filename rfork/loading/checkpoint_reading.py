"""One process's reading of a checkpoint: whose bytes it takes, and the tensors that it makes of them."""

import ctypes
import uuid
from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np
import torch

from rfork.discovery.peers import Survey
from rfork.errors import ForkError, Reason, printable
from rfork.loading.stored_chunks import StoredChunks
from rfork.payload import Integers, OfferedNames, Segment
from rfork.payload.chunks import Mask, as_hex
from rfork.payload.manifest import Storages
from rfork.protocol.identity import Identity
from rfork.report.progress import Progress
from rfork.swarm.fetching.shared_reading import SharedReading
from rfork.swarm.fetching.window import Window
from rfork.swarm.finder import Candidate, Finder
from rfork.util import threads
from rfork.util.log import logger
from rfork.util.memory import fault_in, prefer_huge_pages
from rfork.weights.extent import Extent
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPES, View


class CheckpointReading:
    """A checkpoint reading decides whose bytes one process takes, and under which names it passes them on.

    It begins with a checkpoint seed's manifest, else another reader's, else the files' own headers.

    From then on it takes only bytes that are shown to be the same: by that seed's digests, or by an exact name.
    """

    def __init__(self, identity: Identity, finder: Finder, survey: Survey | None) -> None:
        """Without a survey it begins with storage. Raises ForkError or CheckpointError."""
        self.finder = finder
        self.begun_with: Candidate | None = None
        self.names: OfferedNames
        """Of the bytes, to offer them under once they are all here."""
        self._identity = identity
        content, settings = finder.content, finder.node.settings
        self._storage = None
        if content and content.has_files and settings.fallback:
            self._storage = StoredChunks(content, settings.wait_timeout)
        if found := survey and self._from_peers(survey):
            self.begun_with, self.manifest = found
            self.names = finder.names_after(self.begun_with)
        elif content and self._storage:
            if survey:
                finder.journal.read_storage(finder.failures.main())
            self.manifest, self.names = self._storage.manifest(identity), content.offered_names()
        else:
            raise finder.failures.main()
        self._expects_seeds = bool(self.begun_with and self.begun_with.offer.complete)

    def start(self, needs: Mask | None = None, whole: Sequence[Segment] | None = None) -> SharedReading:
        """Fetch the chunks that it `needs`, by default all, into a window or into `whole`. Close the result."""
        manifest, journal = self._for_relaying(), self.finder.journal
        needs = np.ones(len(manifest.chunks), bool) if needs is None else needs
        window = Window(manifest, needs, OfferedNames(self.names.names), whole)
        if self.begun_with:
            journal.loaded("checkpoint", window.nbytes)
            if not self._expects_seeds:
                logger.info("rfork: joining %s in reading %s", self.begun_with.url, printable(journal.model))
        elif self._storage:
            journal.offered("checkpoint", window.nbytes, 0)
            if needs.all():  # As vLLM's loader would, for the next start on this host.
                self._storage.begin_caching()
                window.keep = partial(self._storage.keep, manifest)
                window.on_close = self._storage.end_caching
        progress = Progress(f"{'forking' if self.begun_with else 'reading'} {journal.model}", window.nbytes)
        origin = partial(self._read_storage, self._storage, manifest) if self._storage else None
        reading = SharedReading(window, self._identity, self.finder, origin, progress)
        if self.begun_with and self._expects_seeds:
            reading.group.known_seeds.add(self.begun_with.offer.fingerprint)
        reading.start()
        return reading

    def _from_peers(self, survey: Survey, *, joins: bool = True) -> tuple[Candidate, TensorManifest] | None:
        finder, identity = self.finder, self._identity
        seeds = [seed for seed in finder.candidates(survey, identity) if seed.offer.complete]
        for candidate in (*seeds, *(finder.readers(survey, identity) if joins else ())):
            try:
                manifest = finder.manifest_of(candidate, identity, TensorManifest)
                # A window moves one way, so a tensor out of turn would be overwritten, or never arrive.
                places = [(view.storage, view.offset) for view in manifest.views if view.storage is not None]
                if places != [(storage, 0) for storage in range(len(manifest.storages))]:
                    detail = "a checkpoint's tensors must each have a storage of their own, in their order"
                    raise ForkError(Reason.BAD_MANIFEST, detail)
                return candidate, manifest
            except ForkError as error:
                # A reader that withdraws may have finished, and be a seed by now.
                has_left = error.reason is Reason.WITHDRAWN and not candidate.offer.complete
                if has_left and (found := self._from_peers(finder.ask([candidate.url]).wait(), joins=False)):
                    return found
                finder.give_up_on(candidate.url, candidate.offer.generation, error, 0)
        return None

    def _for_relaying(self) -> TensorManifest:
        """The same tensors, with digests that follow, and a fingerprint that no other reading has."""
        found = self.manifest
        manifest = TensorManifest.model_construct(
            identity=found.identity,
            layout=found.layout,
            algorithm=found.algorithm,
            chunk_size=found.chunk_size,
            storages=Storages.on_host(found.storages.nbytes),
            views=found.views,
            witnesses={"reading": uuid.uuid4().hex},
        )
        known = np.flatnonzero(found.digests.known)
        manifest.digests.learn(known, as_hex(found.digests.values[known]))
        return manifest

    def _read_storage(
        self, storage: StoredChunks, manifest: TensorManifest, ids: Integers, addresses: Integers
    ) -> None:
        if self._expects_seeds:
            self._expects_seeds = False
            self.finder.journal.read_storage(self.finder.failures.main())
        storage.read(manifest, ids, addresses)


NamedTensors = Generator[tuple[str, torch.Tensor], None, None]


def stream_tensors(
    checkpoint: CheckpointReading,
    wants: Callable[[str], bool] = lambda _: True,
    linger_seconds: float | None = None,
) -> NamedTensors:
    """Yield a checkpoint's tensors one after another, out of a window that is filled ahead.

    Each tensor is a copy, since `load_weights` may keep or change what it is given.

    At the end it waits until other readers have taken what they need. With `linger_seconds` it does so in the
    background, and stays on offer for that long. It raises ForkError or CheckpointError, after the verified tensors.
    """
    chunks = checkpoint.manifest.chunks
    views = [view for view in checkpoint.manifest.views if wants(view.name)]
    reading = checkpoint.start(np.isin(chunks.storage, [v.storage for v in views if v.storage is not None]))
    try:
        for view in views:
            yield view.name, _take(reading, view)
    finally:
        if linger_seconds is None or reading.window.missing.any():
            reading.close()
        else:
            threads.start("linger", reading.close, linger_seconds)


def _take(reading: SharedReading, view: View) -> torch.Tensor:
    if view.storage is None:
        return torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
    window, manifest = reading.window, reading.window.manifest
    extent = Extent.allocate(manifest.storages[view.storage].nbytes)
    target = extent.address
    prefer_huge_pages([(target, target + extent.nbytes)])
    for chunk in range(*manifest.chunks.first[view.storage : view.storage + 2]):
        address, nbytes, _ = window.ranges[chunk].tolist()
        fault_in([(target, target + nbytes)])
        reading.wait_for(chunk)
        ctypes.memmove(target, address, nbytes)
        target, reading.cursor = target + nbytes, chunk + 1
    return extent.as_tensor(DTYPES[view.dtype], 0, view.shape, view.stride)
