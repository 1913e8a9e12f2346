"""The checkpoints that the daemon has been asked to hold. Any thread adds and drops; one thread loads."""

import threading
import time
from dataclasses import dataclass, field

from rfork.checkpoint.stored import Checkpoint
from rfork.errors import RforkError, printable
from rfork.protocol.identity import Identity, digest_of
from rfork.protocol.models import MAX_MODELS, MAX_NAME_LENGTH, Dropped, HeldModel, Models, State, same_name
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.publication import Publication
from rfork.util.log import format_bytes, logger
from seed_server.seed.cache import Item, MemoryCache
from seed_server.seed.in_memory import hold, offer_small_files
from seed_server.seed.mirror import Mirror
from seed_server.seed.models import among_copies, explain


class NotHeld(RforkError):
    """This error means that no model has that name."""


class Conflict(RforkError):
    """This error means that the request cannot be met beside what the daemon holds."""


@dataclass(eq=False)
class _Weights:
    """One checkpoint's memory, which several names may share."""

    checkpoint: Checkpoint
    identity: Identity
    item: Item
    state: State = "queued"
    small_files: list[Publication] = field(default_factory=list)
    error: str | None = None
    required: bool = False

    @property
    def promised_bytes(self) -> int:
        """Return the bytes that it will take, and the cache does not count yet."""
        waits = self.state in ("queued", "loading") and not self.item.nbytes
        return (self.checkpoint.nbytes or 0) if waits else 0


@dataclass(eq=False)
class _Entry:
    id: str
    name: str
    weights: _Weights
    added_at: float = field(default_factory=time.time)
    drain_seconds: float | None = None
    """Set once it is being dropped."""

    def described(self, state: State | None = None) -> HeldModel:
        weights = self.weights
        return HeldModel(
            id=self.id,
            name=printable(self.name, MAX_NAME_LENGTH)[:MAX_NAME_LENGTH],
            weights_version=weights.identity.weights_version,
            state=state or (weights.state if self.drain_seconds is None else "dropping"),
            bytes=weights.item.nbytes or weights.checkpoint.nbytes or 0,
            readers=len(publication.readers.admitted) if (publication := weights.item.publication) else 0,
            added_at=self.added_at,
            error=weights.error,
        )


class ModelStore:
    """The store holds the checkpoints that the daemon has been asked for.

    Nothing leaves it but by `drop`, so the model that a rollout replaces stays until it is told to go.
    """

    def __init__(self, cache: MemoryCache) -> None:
        self.changed = threading.Event()
        """Set when there is something to load."""
        self.mirror: Mirror | None = None
        """Its copies yield to a model that was asked for."""
        self._cache = cache
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def listing(self) -> Models:
        """Return what `rfork models` shows."""
        with self._lock:
            free = self._cache.room - self._promised_bytes()
            return Models(models=[entry.described() for entry in self._entries], free_bytes=max(free, 0))

    @property
    def has_required(self) -> bool:
        """Return whether all that were added as `required` have been loaded, or dropped."""
        with self._lock:
            return not any(
                e.weights.required and e.weights.state in ("queued", "loading") for e in self._entries
            )

    def add(self, checkpoint: Checkpoint, identity: Identity, *, required: bool = False) -> HeldModel:
        """Queue a checkpoint, unless its bytes are here already. It raises RforkError if it cannot be held."""
        name = checkpoint.name
        new_id = digest_of([name, identity.content, identity.weights_version])[:12]
        with self._lock:
            # One that is dropped while it loads can still be kept.
            usable = [e for e in self._entries if e.weights.state not in ("failed", "dropping")]
            copy = among_copies(
                checkpoint, identity, [(e.weights.checkpoint, e.weights.identity) for e in usable]
            )
            weights = next((entry.weights for entry in usable if entry.weights.checkpoint is copy), None)
            if weights and required:
                weights.required = True
            for entry in usable:
                if entry.weights is weights and same_name(entry.name, name):
                    entry.drain_seconds = None
                    return entry.described()
            kept = [e for e in self._entries if not (e.weights.state == "failed" and same_name(e.name, name))]
            if len(kept) >= MAX_MODELS:
                raise Conflict(f"a seed holds at most {MAX_MODELS} models: drop one")
            if weights is None:
                self._cache.check(name, checkpoint.nbytes or 0, self._promised_bytes())
                weights = _Weights(checkpoint, identity, Item(name, is_pinned=True), required=required)
            entry = _Entry(new_id, name, weights)
            self._entries = [*(e for e in kept if e.weights is not weights or e.drain_seconds is None), entry]
            self.changed.set()
            return entry.described()

    def drop(self, name_or_id: str, drain_seconds: float) -> Dropped:
        """Free a model's memory once its readers have finished. One that is loading goes when that ends."""
        with self._lock:
            entry = self._find(name_or_id)
            weights = entry.weights
            if entry.drain_seconds is not None:
                return Dropped(model=entry.described(), readers_finished=True)
            shared = any(other.weights is weights and other is not entry for other in self._entries)
            if shared or weights.state in ("queued", "failed"):
                self._entries.remove(entry)
                logger.info("rfork: dropped %s", printable(entry.name))
                return Dropped(model=entry.described("dropped"), readers_finished=True)
            entry.drain_seconds = drain_seconds
            if weights.state == "loading":
                return Dropped(model=entry.described(), readers_finished=True)
            weights.state = "dropping"
        return self._free(entry)

    def load_next(self, node: SwarmNode) -> bool:
        """Load the model that has waited longest, if any. A failure is listed, and raised if it was `required`."""
        with self._lock:
            self.changed.clear()
            weights = next((e.weights for e in self._entries if e.weights.state == "queued"), None)
            if weights is None:
                return False
            weights.state = "loading"
        try:
            if self.mirror:
                self.mirror.yield_room(weights.checkpoint.nbytes or 0)
            hold(weights.checkpoint, weights.identity, self._cache, weights.item, node)
        except Exception as error:
            self._cache.remove([weights.item])
            weights.error = explain(error)
            if weights.required:
                raise
            name, is_a_bug = printable(weights.checkpoint.name), not isinstance(error, RforkError)
            logger.error("rfork: cannot hold %s: %s", name, weights.error, exc_info=is_a_bug)
        else:
            if node.seeder:
                weights.small_files = offer_small_files(weights.checkpoint, node.seeder)
        finally:
            with self._lock:
                dropped = [e for e in self._entries if e.weights is weights and e.drain_seconds is not None]
                weights.state = "dropping" if dropped else "failed" if weights.error else "ready"
            for entry in dropped:
                self._free(entry)
        return True

    def _free(self, entry: _Entry) -> Dropped:
        weights, model = entry.weights, entry.described("dropped")
        finished = self._cache.remove([weights.item], entry.drain_seconds or 0)
        for publication in weights.small_files:
            publication.withdraw(0)
        with self._lock:
            self._entries.remove(entry)
        cut_off = "" if finished else ", and cut off its readers"
        logger.info("rfork: dropped %s (%s)%s", model.name, format_bytes(model.bytes), cut_off)
        return Dropped(model=model, readers_finished=finished)

    def _find(self, name_or_id: str) -> _Entry:
        found = [e for e in self._entries if e.id == name_or_id or same_name(e.name, name_or_id)]
        found = [entry for entry in found if entry.drain_seconds is None] or found[:1]
        if not found:
            raise NotHeld(f"{name_or_id} is not held here: see `rfork models`")
        if len(found) > 1:
            ids = ", ".join(entry.id for entry in found)
            raise Conflict(f"{name_or_id} is held in {len(found)} versions. Name one, oldest first: {ids}")
        return found[0]

    def _promised_bytes(self) -> int:
        """Less what a mirror would give up for them."""
        promised = sum(weights.promised_bytes for weights in {entry.weights for entry in self._entries})
        return promised - sum(item.nbytes for item in self._cache.evictable)
