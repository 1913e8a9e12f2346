"""What the daemon keeps on offer, within a bound on memory. Weights have one cache, and sets of files another."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rfork.errors import ForkError, Reason
from rfork.util.log import format_bytes
from rfork.util.memory import available_memory

if TYPE_CHECKING:  # The daemon checks its arguments before it imports torch.
    from rfork.loading.host_checkpoint import HostCheckpoint
    from rfork.swarm.offering.publication import Publication
    from rfork.weights.manifest import TensorManifest

MARGIN_BYTES = 400 << 20
"""Left free for the process itself."""


@dataclass(eq=False)
class Item:
    """An item is one publication in a cache, with its memory. It counts from the moment that it has any."""

    subject: str
    is_pinned: bool = False
    """Whether somebody has asked for it, so that it is never evicted."""
    is_trusted: bool = True
    """False for a set of files whose signature the daemon cannot check. Those are evicted first."""
    nbytes: int = 0
    publication: "Publication | None" = None
    free: Callable[[], None] = lambda: None
    companions: frozenset["Item"] = frozenset()
    """The items that are evicted with this one, such as the other ranks of an instance."""
    wanted_at: float = field(default_factory=time.monotonic)

    @property
    def used_at(self) -> float:
        """Return when it was last copied, read or seen at a replica."""
        if self.publication is None or self.publication.readers.admitted:
            return time.monotonic()
        return max(self.wanted_at, self.publication.readers.changed_at)


class MemoryCache:
    """A memory cache counts its items against a limit and the container's memory. Any thread may use it."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.items: list[Item] = []
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        """Return the bytes of all items."""
        return sum(item.nbytes for item in self.items)

    @property
    def evictable(self) -> dict[Item, "Publication"]:
        """Return the items that are on offer and are not pinned."""
        return {item: item.publication for item in self.items if item.publication and not item.is_pinned}

    @property
    def room(self) -> int:
        """Return the bytes that may still be taken. It is negative if other processes have taken the margin."""
        free = available_memory() - MARGIN_BYTES
        return free if self.limit is None else min(free, self.limit - self.used)

    def check(self, subject: str, nbytes: int, promised: int = 0) -> None:
        """Raise ForkError, with the remedy, unless that much fits beside what is `promised` to others."""
        if nbytes <= (room := self.room - promised):
            return
        needs = f"{subject} needs {format_bytes(nbytes)} of memory"
        if self.limit is not None and nbytes > (left := self.limit - self.used - promised):
            detail = f"{needs}, and --max-memory leaves {format_bytes(max(left, 0))}: raise it"
        else:
            detail = f"{needs}, and {format_bytes(max(room, 0))} can be had here: give the seed more memory"
        raise ForkError(Reason.OUT_OF_MEMORY, f"{detail}, or hold fewer models")

    def allocate(self, item: Item, manifest: "TensorManifest") -> "HostCheckpoint":
        """Give the item memory for these tensors, in place of any that it had. It raises ForkError if none fits."""
        from rfork.loading.host_checkpoint import HostCheckpoint

        self.remove([item])
        self.check(item.subject, manifest.nbytes)
        try:
            checkpoint = HostCheckpoint.allocate(manifest)
        except ForkError as error:
            raise error.reworded(f"{error.detail} for {item.subject}: give the seed more memory") from None
        item.nbytes, item.free = manifest.nbytes, checkpoint.discard
        self.add(item)
        return checkpoint

    def add(self, item: Item) -> None:
        """Count an item that has its memory."""
        with self._lock:
            self.items = [*self.items, item]

    def remove(self, items: Collection[Item], drain_seconds: float = 0) -> bool:
        """Withdraw and free these items, once their readers have finished. Return whether none was cut off."""
        deadline, publications = (
            time.monotonic() + drain_seconds,
            [i.publication for i in items if i.publication],
        )
        for publication in publications:
            publication.stop_admitting()
        finished = [each.withdraw(max(0, deadline - time.monotonic())) for each in publications]
        for item in items:
            item.free()
            item.nbytes, item.publication, item.free = 0, None, lambda: None
        self.forget(items)
        return all(finished)

    def forget(self, items: Collection[Item]) -> None:
        """Stop counting these items, which the caller withdraws."""
        with self._lock:
            self.items = [item for item in self.items if item not in items]
