"""A worker's life as a seed: publishing once all its models are loaded, and withdrawing before they change."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.log import logger
from rfork.payload.names import OfferedNames
from rfork.report import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.vllm import hooks, versions
from rfork.weights.snapshot import Snapshot

_loading: ContextVar["Seeding | None"] = ContextVar("rfork_seeding", default=None)


@dataclass
class LoadedModel:
    journal: Journal
    settings: Settings
    snapshot: Snapshot | None = None
    naming: OfferedNames | None = None
    load_seconds: float = 0
    when_published: ExitStack = field(default_factory=ExitStack)

    def fall_back(self, why: ForkError) -> None:
        if not self.settings.fallback:
            raise why
        self.journal.read_storage(why)


class Seeding:
    _by_model: ClassVar[weakref.WeakKeyDictionary[nn.Module, "Seeding"]] = weakref.WeakKeyDictionary()

    def __init__(self, unguarded: str | None = None) -> None:
        """`unguarded` says why a change of the weights could go unnoticed. Then nothing is ever offered."""
        self._unguarded = unguarded
        self._presence: SwarmNode | None = None
        self._models: list[LoadedModel] = []
        self._unpublished: list[LoadedModel] = []
        self._withdrawn = False
        self._wait_for_ranks: Callable[[], object] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "Seeding | None":
        return cls._by_model.get(model)

    @classmethod
    @contextmanager
    def current(cls) -> Iterator["Seeding"]:
        """The worker's. Where there is no worker, one that publishes as soon as this model is loaded."""
        if seeding := _loading.get():
            yield seeding
            return
        seeding = cls(hooks.unwrapped_worker())
        with seeding.loading():
            yield seeding
        for model in [model for model, owner in cls._by_model.items() if owner is seeding]:
            weakref.finalize(model, seeding.close)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Publish at the end: until then vLLM may still delete or share a draft's tensors."""
        self.withdraw_for_update()
        self._models.clear()
        token = _loading.set(self)
        try:
            yield
            self._publish()
        except BaseException:
            self.close()
            raise
        finally:
            _loading.reset(token)

    def presence(
        self, settings: Settings, port_slot: int, gather: Callable[[str, str | None], list[str | None]]
    ) -> SwarmNode:
        """The first model to load is the target, which all ranks have."""
        if self._presence is None:
            listen = settings.serve and self._unguarded is None
            self._presence = SwarmNode(settings, listen=listen, port_slot=port_slot)
            if self._unguarded:
                self._presence.cannot_listen = ForkError(
                    Reason.UNSUPPORTED_VLLM,
                    f"changed weights could stay on offer in vLLM {versions.vllm_version()}: {self._unguarded}",
                )
            node = self._presence.node
            siblings = gather("url", node.url if node else None)
            if node:
                node.siblings = siblings
            self._wait_for_ranks = lambda: gather("published", None)
        return self._presence

    def begin(self, loaded: LoadedModel) -> None:
        self._unpublished.append(loaded)

    def own(self, model: nn.Module) -> None:
        self._by_model[model] = self

    def withdraw(self) -> None:
        """Afterwards nothing reads the weights, and their memory may be unmapped."""
        if self._presence and self._presence.node and self._presence.node.offered():
            logger.info("rfork: withdrawing the weights")
        if self._presence and self._presence.node:
            self._presence.node.withdraw_all()
        self._withdrawn = True

    def withdraw_for_update(self) -> None:
        self.withdraw()
        for loaded in self._models:
            # A host copy would stay as it is, and go on vouching for weights that this replica no longer has.
            if loaded.snapshot and loaded.snapshot.retained_bytes:
                loaded.snapshot = None
                loaded.journal.not_seeding(
                    ForkError(Reason.WEIGHTS_CHANGED, "the weights are being replaced")
                )

    def offer_again(self) -> None:
        """Offer what is, digest for digest, as it was when it was published."""
        if self._withdrawn:
            self._withdrawn = False
            for loaded in self._models:
                self._offer(loaded, again=True)

    def close(self, drain_seconds: float = 0) -> None:
        for loaded in self._unpublished:
            loaded.when_published.close()
        self._models, self._unpublished = [], []
        if self._presence is not None:
            self._presence.close(drain_seconds)
            self._presence = None

    def _publish(self) -> None:
        self._withdrawn = False
        for loaded in self._unpublished:
            started = time.monotonic()
            with loaded.journal.phase("publish"):
                self._offer(loaded)
            loaded.load_seconds += time.monotonic() - started
        if self._unpublished and self._wait_for_ranks:
            self._wait_for_ranks()  # Replicas that wait for this instance need all of its ranks.
        self._models, self._unpublished = self._unpublished, []
        for loaded in self._models:
            loaded.when_published.close()
            report = loaded.journal.finish(loaded.settings.report_dir, loaded.load_seconds)
            if self._presence and self._presence.node:
                self._presence.node.record(report)

    def _offer(self, loaded: LoadedModel, again: bool = False) -> None:
        node, snapshot, report = (
            self._presence and self._presence.node,
            loaded.snapshot,
            loaded.journal.report,
        )
        if not node or snapshot is None:
            return
        try:
            extents = snapshot.settle()
            report.retained_bytes = snapshot.retained_bytes
            node.publish(
                snapshot.manifest,
                extents,
                model=report.model,
                rank=report.rank,
                retained_bytes=report.retained_bytes,
                naming=loaded.naming,
            )
            report.not_seeding = None
        except ForkError as error:
            loaded.journal.not_seeding(error)
            if not again:
                loaded.snapshot, report.retained_bytes = None, 0
