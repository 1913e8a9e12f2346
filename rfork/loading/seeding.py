"""A worker's life as a seed: publishing once all its models are loaded, and withdrawing before they change."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

from torch import nn

from rfork.errors import ForkError
from rfork.loading.kept_weights import KeptWeights
from rfork.loading.load import offer
from rfork.protocol.messages import FILES
from rfork.report import CacheOutcome
from rfork.settings import Settings
from rfork.swarm.node import Routes, SwarmNode
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.weights.snapshot import CHANGED, Snapshot

_loading: ContextVar["Seeding | None"] = ContextVar("rfork_seeding", default=None)


class Seeding:
    """One worker's node in the swarm, and the models that it offers."""

    _by_model: ClassVar[weakref.WeakKeyDictionary[nn.Module, "Seeding"]] = weakref.WeakKeyDictionary()

    def __init__(self, unguarded: ForkError | None = None) -> None:
        """`unguarded` says why a change of the weights could go unnoticed. Then nothing is ever offered."""
        self.node: SwarmNode | None = None
        self.pending_publishes: list[Callable[[], object]] = []
        """The ends of the loads so far, which `loading` runs when all models are loaded."""
        self.on_joining: list[Callable[[SwarmNode, Ranks], None]] = []
        """Called on all ranks when the node is open, before the first model is built."""
        self.more_routes: Routes | None = None
        self.load_target: Callable[[Any], bool] | None = None
        """Loads the group's target version in place of the checkpoint. It returns False if there is none."""
        self.is_asleep = self.is_frozen = False
        """Whether a sleep, or a checkpoint of the process, has unmapped the weights."""
        self._unguarded = unguarded
        self._models: list[KeptWeights] = []
        self._withdrawn = False

    @classmethod
    def of(cls, model: nn.Module) -> "Seeding | None":
        """That of the worker which loaded `model`."""
        return cls._by_model.get(model)

    @classmethod
    @contextmanager
    def current(cls, unguarded: Callable[[], ForkError | None]) -> Iterator["Seeding"]:
        """The worker's. Where there is no worker, one that publishes as soon as this model is loaded."""
        if seeding := _loading.get():
            yield seeding
            return
        seeding = cls(unguarded())
        with seeding.loading():
            yield seeding
        for model in seeding.models:
            weakref.finalize(model, seeding.close)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Publish at the end: until then vLLM may still delete or share a draft's tensors."""
        self.withdraw_for_update()
        self._models.clear()
        token = _loading.set(self)
        try:
            yield
            self._withdrawn = False
            while self.pending_publishes:
                self.pending_publishes.pop(0)()
        except BaseException:
            self.close()
            raise
        finally:
            _loading.reset(token)

    def join(self, settings: Settings, port_slot: int, ranks: Ranks) -> SwarmNode:
        """Open the node, at the first call: that is for the target model, which all ranks have."""
        if self.node is None:
            self.node = SwarmNode(
                settings,
                listen=settings.serve and not self._unguarded,
                port_slot=port_slot,
                more_routes=self.more_routes,
            )
            if self._unguarded and settings.serve:
                self.node.cannot_seed = self._unguarded
            siblings = ranks.gather("url", self.node.seeder.url if self.node.seeder else None)
            if self.node.seeder:
                self.node.seeder.siblings = siblings
            for listener in self.on_joining:
                listener(self.node, ranks)
        return self.node

    def own(self, model: nn.Module, kept: KeptWeights) -> None:
        """From now on, withdraw and offer this model's weights as the worker changes them."""
        self._by_model[model] = self
        self._models.append(kept)

    @property
    def models(self) -> list[nn.Module]:
        """The worker's, in the order of loading."""
        return [model for model, owner in self._by_model.items() if owner is self]

    def note_caches(self, name: str, outcome: CacheOutcome) -> None:
        """Add to the report of the worker's first model."""
        for kept in self._models[:1]:
            kept.journal.report.caches[name] = outcome

    def withdraw(self) -> None:
        """Afterwards nothing reads the weights, and their memory may be unmapped."""
        if seeder := self.node and self.node.seeder:
            # A checkpoint lies in host memory of its own, and stays what it is.
            live = [p for p in seeder.publications if p.manifest.layout not in (FILES, "checkpoint")]
            if not all(publication.draining for publication in live):
                logger.info("rfork: withdrawing the weights")
            for publication in live:
                publication.stop_admitting()
            for publication in live:
                publication.withdraw()
        self._withdrawn = True

    def withdraw_for_update(self) -> None:
        """As `withdraw`, before the weights change."""
        self.withdraw()
        for kept in self._models:
            kept.forget_copy()

    def forget_weights(self) -> None:
        """As `withdraw`, for good and with no complaint: a live update offers its version instead."""
        self.withdraw()
        for kept in self._models:
            kept.snapshot = CHANGED

    def offer_again(self) -> None:
        """Offer what is, digest for digest, as it was when it was published."""
        withdrawn, self._withdrawn = self._withdrawn, False
        for kept in self._models if withdrawn else ():
            try:
                if self.node and isinstance(kept.snapshot, Snapshot):
                    offer(kept.payload, self.node, kept.journal)
            except ForkError as error:
                kept.journal.not_seeding(error)

    def close(self, drain_seconds: float = 0) -> None:
        """Leave the swarm."""
        self._models, self.pending_publishes = [], []
        if self.node is not None:
            self.node.close(drain_seconds)
            self.node = None
