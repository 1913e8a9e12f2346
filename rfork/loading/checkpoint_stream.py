"""A checkpoint seed's tensors, one after another, fetched ahead within a bounded amount of memory."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rfork import threads
from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, Reason
from rfork.payload import Payload
from rfork.swarm.fetching.fetcher import Fetcher
from rfork.swarm.finder import Finder
from rfork.weights.extent import Extent
from rfork.weights.manifest import DTYPES, TensorManifest, View

_GROUP_BYTES = 96 << 20
_AHEAD_BYTES = 320 << 20


class CheckpointStream:
    """Yields named tensors. Each has memory of its own, because `load_weights` may keep what it is given."""

    def __init__(
        self, manifest: TensorManifest, views: Sequence[View], finder: Finder, survey: Survey
    ) -> None:
        if any(len(sharing) != 1 or sharing[0].offset for sharing in manifest.views_by_storage):
            raise ForkError(
                Reason.BAD_MANIFEST, "a checkpoint's tensors must each have a storage of their own"
            )
        self._manifest = manifest
        self._views = views
        self._finder = finder
        self._survey = survey
        self.nbytes = sum(map(self._size, views))
        self._budget = max(_AHEAD_BYTES, 2 * max(map(self._size, views), default=0))
        self._alive: list[tuple[StorageWeakRef, int]] = []
        self._ready: deque[tuple[str, torch.Tensor]] = deque()
        self._changed = threading.Condition()
        self._consumer_waits = False
        self._stopped = False

    def __iter__(self) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Raises ForkError once the tensors that were verified have been given out."""
        with (
            Fetcher(self._manifest, self._finder, self._survey, self.nbytes) as fetcher,
            threads.pool("ahead", 1) as thread,
        ):
            fetching = thread.submit(self._fetch_ahead, fetcher)
            try:
                for _ in self._views:
                    yield self._next(fetching)
            finally:
                self._stopped = True
                fetcher.cancel()

    def _next(self, fetching: Future[None]) -> tuple[str, torch.Tensor]:
        with self._changed:
            while not self._ready:
                if fetching.done():
                    fetching.result()
                self._consumer_waits = True
                self._changed.notify_all()
                self._changed.wait(0.05)  # The fetch has its own deadlines.
            return self._ready.popleft()

    def _fetch_ahead(self, fetcher: Fetcher) -> None:
        for group in self._groups():
            self._wait_for_room(sum(map(self._size, group)))
            if self._stopped:
                return
            self._fetch(fetcher, group)

    def _fetch(self, fetcher: Fetcher, group: list[View]) -> None:
        extents = {
            view.storage: Extent.allocate(self._size(view)) for view in group if view.storage is not None
        }
        self._alive += [(StorageWeakRef(extent.storage), extent.nbytes) for extent in extents.values()]
        with self._finder.journal.phase("transfer"):
            fetcher.fill(Payload(self._manifest, extents, filled=False))
        tensors = [
            torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
            if view.storage is None
            else extents[view.storage].as_tensor(DTYPES[view.dtype], 0, view.shape, view.stride)
            for view in group
        ]
        with self._changed:
            self._ready.extend(zip((view.name for view in group), tensors, strict=True))
            self._consumer_waits = False
            self._changed.notify_all()

    def _wait_for_room(self, nbytes: int) -> None:
        with self._changed:
            while not (self._stopped or self._consumer_waits):
                self._alive = [
                    (reference, size) for reference, size in self._alive if not reference.expired()
                ]
                if nbytes + sum(size for _, size in self._alive) <= self._budget:
                    return
                self._changed.wait(0.01)

    def _groups(self) -> Iterator[list[View]]:
        group: list[View] = []
        nbytes = 0
        for view in self._views:
            if group and nbytes + self._size(view) > _GROUP_BYTES:
                yield group
                group, nbytes = [], 0
            group.append(view)
            nbytes += self._size(view)
        yield group

    def _size(self, view: View) -> int:
        return 0 if view.storage is None else self._manifest.storages[view.storage].nbytes
