"""The versions that one rank holds in host memory, and the thread that makes and frees them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from rfork.protocol.updates import is_published
from rfork.updates.source import VersionSource
from rfork.updates.version import Version
from rfork.util import threads


class _Held(NamedTuple):
    source: VersionSource
    version: Version


class Shelf:
    """A shelf holds the latest version, and for a rollback the one before, unless storage has that."""

    def __init__(self, drain_seconds: float) -> None:
        self._drain_seconds = drain_seconds
        self._lock = threading.RLock()
        self._latest: _Held | None = None
        self._earlier: _Held | None = None
        self._background: Future[None] | None = None

    @property
    def base(self) -> Version | None:
        """Return what the next version shares its unchanged tensors with."""
        return held.version if (held := self._latest or self._earlier) else None

    @property
    def sources(self) -> list[VersionSource]:
        """Return the sources of all versions that are held."""
        return [held.source for held in self._all()]

    def version_of(self, source: VersionSource | None) -> Version | None:
        """Return the version that was kept for this very source."""
        return next((held.version for held in self._all() if held.source is source), None)

    def find(self, source: VersionSource) -> Version | None:
        """Return a version that has the source's tensors, and is on offer under its name."""
        return next((held.version for held in self._all() if _is_that(held.version, source)), None)

    def keep(self, source: VersionSource, version: Version | None, *, is_a_change: bool) -> None:
        """Record that the replica now runs `source`. If it ran other tensors before, it `is_a_change`."""
        with self._lock:
            before = self._all()
            if is_a_change:
                last = self._latest
                # A directory that was overwritten no longer has it.
                is_only_here = last and (is_published(last.source.name) or last.source.name == source.name)
                self._earlier = last if is_only_here else None
            self._latest = _Held(source, version) if version else None
            for held in before:
                self.retire(held.version)

    def give_up_earlier(self) -> bool:
        """Free the version before the latest now, from the background thread. It returns False if there is none."""
        with self._lock:
            earlier, self._earlier = self._earlier, None
        if earlier:
            self.discard(earlier.version)
        return earlier is not None

    def retire(self, version: Version | None) -> None:
        """Discard a version in the background."""
        versions = [version]
        self.queue(lambda: self.discard(versions.pop()))

    def discard(self, version: Version | None) -> None:
        """Withdraw and free a version, unless it is kept."""
        if version and not any(held.version is version for held in self._all()):
            version.discard(self._drain_seconds)

    def queue(self, work: Callable[[], None]) -> None:
        """Run work in the background, one thing at a time, so that the memory of one version is free before the next is
        taken.
        """

        def run(before: list[Future[None]]) -> None:
            wait(before)
            work()

        with self._lock:
            self._background = threads.start("update", run, list(filter(None, [self._background])))

    def wait(self) -> None:
        """Wait until all that was queued has ended. Each step there has its deadline."""
        wait(filter(None, [self._background]))

    def _all(self) -> list[_Held]:
        return list(filter(None, (self._latest, self._earlier)))


def _is_that(version: Version, source: VersionSource) -> bool:
    ours, theirs = version.manifest.identity, source.pin.identity
    if source.content is None:
        return ours == theirs and version.digest == source.pin.digest
    is_labelled_alike = not theirs.named(ours.content).differences(ours)
    return (
        is_labelled_alike and version.names is not None and source.pin.names.proves_equal(version.names.names)
    )
