"""The agent that sees every event of one worker's life, and keeps the worker's offers true to its weights."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI
from torch import nn

from rfork.engine.interface import Reloader
from rfork.engine.loaded_model import LoadedModel
from rfork.engine.ranks import InstanceRanks
from rfork.engine.restorer import Restorer
from rfork.engine.timeline import StartTimeline
from rfork.engine.unrestored import UnrestoredWeights
from rfork.errors import ForkError
from rfork.loading.load import Load, offer
from rfork.protocol.messages import FILES
from rfork.report import CacheOutcome
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.seeder import Seeder
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.weights.inspecting import together
from rfork.weights.snapshot import CHANGED, Snapshot

if TYPE_CHECKING:
    from rfork.engine.built_model import BuiltModel

_WEIGHTS_TAG = "weights"
_SLEEP_TAGS = frozenset({_WEIGHTS_TAG, "kv_cache"})
_DISCARDING_LEVEL = 2

Instead = Callable[[], None] | None
"""What a context around a worker's method may give: a function to call in that method's place."""


class CompileCaches:
    """This is the engine's part in forking compile caches. The base class forks none."""

    def start(self, node: SwarmNode, ranks: Ranks) -> None:
        """Begin to fetch the caches. All ranks call this before the first model is built."""

    def before_compiling(self) -> None:
        """Put a peer's caches in place, just before the model first runs."""

    def after_warm_up(self) -> CacheOutcome | None:
        """Offer the caches, and return where they came from."""
        return None


class LiveUpdates:
    """This is the engine's part in live updates. The base class is that of a worker which takes none."""

    is_enabled = False

    def add_routes(self, app: FastAPI, seeder: Seeder) -> None:
        """Add the routes through which orders arrive."""

    def loading(self) -> AbstractContextManager[None]:
        """Return a context around the loading of all the worker's models."""
        return nullcontext()

    def load_target(self, built: "BuiltModel") -> bool:
        """Load the group's target version in place of the checkpoint. Return False if there is none."""
        return False

    def after_warm_up(self) -> None:
        """Begin what would have slowed the start."""

    def reloading(self, tensors: object, path: str | None) -> AbstractContextManager[Instead]:
        """Return a context around the engine's own reload, from these tensors, this path or the last checkpoint."""
        return nullcontext()

    @property
    def load_version(self) -> Callable[[], None] | None:
        """Return a function that loads the last update's version again, if the model has had an update."""
        return None

    def before_transfer(self) -> None:
        """Take in that a trainer is about to send weights."""

    def weights_replaced(self) -> None:
        """Take in that the weights change to something that nobody can name."""

    def weights_blanked(self) -> None:
        """Take in that the weights are wiped or discarded."""

    def stop(self) -> None:
        """Take no more orders."""


class WorkerAgent:
    """A worker agent owns one worker's node in the swarm, and offers the worker's models while they are unchanged.

    The engine's plugin runs each context manager here around the worker's method for that event, and passes it the
    method's arguments. If the method raises, weights that were withdrawn stay so.
    """

    def __init__(self, unguarded: ForkError | None = None, drain_seconds: float = 0) -> None:
        """`unguarded` says why a change of the weights could go unnoticed. Then nothing is ever offered."""
        self.timeline: StartTimeline | None = None
        self.caches = CompileCaches()
        self.updates = LiveUpdates()
        self.reloader: Reloader | ForkError | None = None
        """An error says why there is none, and makes a wake fail. With None, waking is left to the engine."""
        self.node: SwarmNode | None = None
        self.models: list[LoadedModel] = []
        """In the order of loading."""
        self.is_loading = False
        self._unguarded = unguarded
        self._drain_seconds = drain_seconds
        self._unpublished: list[Load] = []
        self._restorer: Restorer | None = None
        self._unrestored: UnrestoredWeights | None = None
        self._asleep: frozenset[str] = frozenset()
        self._is_withdrawn = self._is_frozen = False

    # The start.

    @contextmanager
    def load(self, *_: object, **__: object) -> Iterator[None]:
        """Offer the models once all are loaded. Until then, the engine may delete or share a draft's tensors."""
        with self.updates.loading(), self.timeline.loading() if self.timeline else nullcontext():
            self.withdraw_for_update()
            self.models, self.is_loading = [], True
            try:
                yield
                self._publish()
            except BaseException:
                self.close()
                raise
            finally:
                self.is_loading = False
            self.restore_with(self.reloader)

    def restore_with(self, reloader: Reloader | ForkError | None) -> None:
        """From now on, wake and reload the models through this reloader. Call it when they have just been loaded."""
        made: Restorer | ForkError | None
        if isinstance(reloader, Reloader):
            made = together(
                reloader.ranks,
                "preparing to wake",
                lambda: Restorer(reloader, self.find(reloader.models()[0]), self.node),
            )
        else:
            made = reloader
        self._restorer = made if isinstance(made, Restorer) else None
        self._unrestored = UnrestoredWeights(made, self._live_models) if isinstance(made, ForkError) else None

    @contextmanager
    def profile(self, *_: object, **__: object) -> Iterator[None]:
        """Have the compile caches in place for the model's first run."""
        with self._timing("caches"):
            self.caches.before_compiling()
        with self._timing("warm_up"):
            yield

    @contextmanager
    def warm_up(self, *_: object, **__: object) -> Iterator[None]:
        """Offer the compile caches after the last step of the start. A model with no KV cache first runs here."""
        with self.profile():
            yield
        with self._timing("caches"):
            outcome = self.caches.after_warm_up()
        if outcome and self.models:
            self.models[0].kept.journal.report.caches["compiled"] = outcome
        if self.timeline:
            self.timeline.warmed_up()
        self.updates.after_warm_up()

    def serving(self) -> None:
        """Take in that the front end is about to answer requests."""
        if self.timeline:
            self.timeline.serving()

    # Events that unmap the weights.

    @contextmanager
    def sleep(self, level: int = 1, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights before their memory is unmapped."""
        self.before_sleep(level)
        yield

    def before_sleep(self, level: int, tags: Collection[str] = _SLEEP_TAGS) -> None:
        """Do as `sleep` does, for an engine that announces a sleep."""
        if _WEIGHTS_TAG in tags:
            self.withdraw()
            if level == _DISCARDING_LEVEL:
                if self._restorer and _WEIGHTS_TAG not in self._asleep:
                    self._restorer.before_discarding(has_version=self.updates.load_version is not None)
                if self._unrestored:
                    self._unrestored.discarded()
                if not (self._restorer and self._restorer.owes_weights):
                    self.updates.weights_blanked()
        self._asleep |= set(tags)

    @contextmanager
    def discard(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights if they are among what is dropped."""
        self.before_sleep(_DISCARDING_LEVEL, _SLEEP_TAGS if tags is None else tags)
        yield

    @contextmanager
    def wake(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Restore the weights once their memory is back, and offer them again."""
        yield
        self.after_waking(tags)

    def after_waking(self, tags: Collection[str] | None) -> None:
        """Do as `wake` does, for an engine that announces the end of a sleep.

        Raises:
            ForkError: The engine would now answer, and its weights could not be restored.
        """
        woken, restorer = _SLEEP_TAGS if tags is None else frozenset(tags), self._restorer
        self._asleep -= woken
        if self._unrestored and _WEIGHTS_TAG not in self._asleep:
            self._unrestored.after_waking(is_awake=not self._asleep)
        if _WEIGHTS_TAG in woken:
            self._offer_again(restorer.restore(self.updates.load_version) if restorer else None)
        elif restorer and not self._asleep:
            restorer.notice_unseen_writes()
        if restorer and restorer.failure:
            if self._asleep:  # The caller may yet bring weights of its own.
                logger.warning("rfork: %s", restorer.failure)
            else:
                restorer.raise_failure()

    @contextmanager
    def run(self, *_: object, **__: object) -> Iterator[None]:
        """Refuse to run a model whose weights could not be restored."""
        if (guard := self._restorer or self._unrestored) and guard.failure:
            raise guard.failure.detached()
        yield

    @contextmanager
    def freeze(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights, since a checkpoint of the process takes its device memory away."""
        self._is_frozen = True
        self.withdraw()
        yield

    @contextmanager
    def thaw(self, *_: object, **__: object) -> Iterator[None]:
        """Offer the weights again once the process is restored."""
        yield
        self._is_frozen = False
        self._offer_again()

    # Events that change the weights.

    @contextmanager
    def change(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights before a step of an update."""
        self.withdraw_for_update()
        yield

    @contextmanager
    def begin_transfer(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights before a trainer sends others."""
        self.updates.before_transfer()
        self.withdraw_for_update()
        yield

    @contextmanager
    def finish_transfer(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights, and afterwards offer what has not changed."""
        self.withdraw_for_update()
        yield
        self._offer_again()

    @contextmanager
    def reload(
        self, weights_iterator: object = None, weights_path: str | None = None, *_: object, **__: object
    ) -> Iterator[Instead]:
        """Do the same around a reload. Unless it is given tensors, it takes them from peers where it can."""
        restorer = self._restorer if weights_iterator is None else None
        if restorer and weights_path is None and restorer.has_own_checkpoint():
            self.withdraw()
            yield lambda: self._offer_again(restorer.reload_own())
            return
        with self.updates.reloading(weights_iterator, weights_path) as instead, self.finish_transfer():
            yield instead or (partial(restorer.reload_other, weights_path) if restorer else None)

    @contextmanager
    def reset(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights before they are wiped."""
        self.updates.weights_blanked()
        self.withdraw_for_update()
        yield

    @contextmanager
    def rearrange(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw the weights before they move between ranks."""
        self.updates.weights_replaced()
        self.withdraw_for_update()
        yield

    # The end.

    def leave(self) -> None:
        """Withdraw everything ahead of `stop`, for a worker that may be killed without that."""
        if self.node and self.node.seeder:
            self.node.seeder.drain(self._drain_seconds)
            self.node.seeder.flush_announcements()

    @contextmanager
    def stop(self, *_: object, **__: object) -> Iterator[None]:
        """Let readers finish, and leave the swarm."""
        self.updates.stop()
        self.close(self._drain_seconds)
        yield

    def close(self, drain_seconds: float = 0) -> None:
        """Leave the swarm."""
        self.models, self._unpublished, self._restorer = [], [], None
        if self.node is not None:
            self.node.close(drain_seconds)
            self.node = None

    # What a load or an update calls.

    def join(self, settings: Settings, ranks: InstanceRanks) -> SwarmNode:
        """Return the worker's node. The first call opens it, and is for the target model, which all ranks have."""
        if self.node is None:
            listen = settings.serve and not self._unguarded
            self.node = node = SwarmNode(
                settings, listen=listen, port_slot=ranks.port_slot, more_routes=self.updates.add_routes
            )
            if self._unguarded and settings.serve:
                node.cannot_seed = self._unguarded
            siblings = ranks.gather("url", node.seeder.url if node.seeder else None)
            if node.seeder:
                node.seeder.siblings = siblings
            self.caches.start(node, ranks)
        return self.node

    def new_journal(self, name: str, rank: int = 0) -> Journal:
        """Return a journal for one load. While the worker starts, its report has the timeline of that start."""
        journal = Journal(name, rank)
        if self.timeline:
            self.timeline.follow(journal)
        return journal

    def add_model(self, model: LoadedModel, unpublished: Load | None) -> None:
        """From now on, withdraw and offer this model's weights as the worker changes them."""
        self.models.append(model)
        self._unpublished += filter(None, [unpublished])

    def find(self, model: nn.Module) -> LoadedModel | None:
        """Return what is known of a model, if this worker has loaded it through rfork."""
        return next((each for each in self.models if each.model() is model), None)

    def withdraw(self) -> None:
        """Stop offering the weights. Afterwards nothing reads them, and their memory may be unmapped."""
        if seeder := self.node and self.node.seeder:
            # A checkpoint lies in host memory of its own, and stays what it is.
            live = [p for p in seeder.publications if p.manifest.layout not in (FILES, "checkpoint")]
            if not all(publication.draining for publication in live):
                logger.info("rfork: withdrawing the weights")
            for publication in live:
                publication.stop_admitting()
            for publication in live:
                publication.withdraw()
        self._is_withdrawn = True

    def withdraw_for_update(self) -> None:
        """Stop offering the weights, and drop their host copy, because they are about to change."""
        self.withdraw()
        for each in self.models:
            each.kept.forget_copy()
        self._weights_replaced()

    def forget_weights(self) -> None:
        """Stop offering the weights for good, and without a warning: a live update offers its version instead."""
        self.withdraw()
        for each in self.models:
            each.kept.snapshot = CHANGED
        self._weights_replaced()

    def _weights_replaced(self) -> None:
        if self._restorer:
            self._restorer.weights_replaced()
        if self._unrestored:
            self._unrestored.failure = None

    def _live_models(self) -> list[nn.Module]:
        return [model for each in self.models if (model := each.model()) is not None]

    def _publish(self) -> None:
        self._is_withdrawn = False
        while self._unpublished:
            self._unpublished.pop(0).publish()
        for each in self.models:
            each.kept.release_registration()

    def _offer_again(self, restored: Load | None = None) -> None:
        """Offer what is, digest for digest, as it was when it was published. A load that `restored` it ends here."""
        others = [each.kept for each in self.models]
        if restored:
            others.pop(0).journal = restored.journal
            restored.publish()
        # Checking the digests reads every weight, and reading unmapped device memory would kill the worker.
        if _WEIGHTS_TAG in self._asleep or self._is_frozen or not self._is_withdrawn:
            return
        if self._restorer and self._restorer.failure:
            return
        self._is_withdrawn = False
        for kept in others:
            try:
                if self.node and isinstance(kept.snapshot, Snapshot):
                    offer(kept.payload, self.node, kept.journal)
            except ForkError as error:
                kept.journal.not_seeding(error)

    def _timing(self, stage: str) -> AbstractContextManager[None]:
        return self.timeline.timing(stage) if self.timeline else nullcontext()
