"""Putting a worker's weights back: after a sleep that has discarded them, and when the engine is asked to reload."""

from collections.abc import Callable
from functools import partial
from typing import Literal, cast

from rfork.checkpoint.content import Content
from rfork.engine.inputs import Inputs
from rfork.engine.interface import Reloader
from rfork.engine.loaded_model import LoadedModel
from rfork.engine.reload_sink import OTHER_WEIGHTS, ReloadSink
from rfork.errors import ForkError, Reason
from rfork.loading.load import Load, load
from rfork.report import Occasion
from rfork.report.journal import Journal
from rfork.swarm.node import SwarmNode
from rfork.weights import attributes
from rfork.weights.discarded import DiscardedModels, tensor_paths, weights_of
from rfork.weights.inspecting import attempt, inspecting, together_or_raise
from rfork.weights.layouts.state import memory_of, values_of, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.refill import Refill, bytes_of
from rfork.weights.snapshot import Snapshot
from rfork.weights.walk import Contents

_RELOAD_BY_HAND = (
    "Start a replica or `rfork-seed` with these weights, or bring their files back, and wake this one again. "
    "For other weights, call `reload_weights` first."
)
_NO_DIGESTS = ForkError(Reason.UNSUPPORTED_MODEL, "its live tensors are not those that seeds offer")


class Restorer:
    """A restorer fills a worker's target model again, from live seeds, else a checkpoint seed, else storage.

    All ranks call each method together. The weights must not be on offer meanwhile.
    """

    def __init__(self, reloader: Reloader, target: LoadedModel | None, node: SwarmNode | None) -> None:
        """Call when the worker has just loaded its models. There is no `target` if rfork could not fork it."""
        self.is_changed = False
        """Whether the model has been given other weights than its checkpoint's."""
        self.failure: ForkError | None = None
        """Why the weights are not back, after a sleep or a reload. The model must not run while this is set."""
        self._reloader, self._target, self._node = reloader, target, node
        contents = list(map(walk_model, reloader.models()))
        self._paths = list(map(tensor_paths, contents))
        self._derived_at_load = self._derived(contents[0])
        self._discarded: DiscardedModels | None = None
        self._refill: Refill | ForkError = _NO_DIGESTS
        self._after_failure: TensorManifest | None = None

    @property
    def owes_weights(self) -> bool:
        """Return whether weights were discarded, and are rfork's to restore."""
        return self._discarded is not None

    def weights_replaced(self) -> None:
        """Take in that somebody is giving the model other weights."""
        self.is_changed, self._discarded, self.failure = True, None, None

    def before_discarding(self, *, has_version: bool) -> None:
        """Note the weights, unless they are somebody else's to restore. `has_version` says that an update gave them."""
        if self.owes_weights or self.failure or self._reloader.expects_new_weights():
            return
        snapshot = None if self.is_changed else self._snapshot
        # A worker extension can write to the model without any event.
        settled = attempt("checking the weights", snapshot.settle) if snapshot else []
        is_changed = self.is_changed or isinstance(settled, ForkError)
        self.is_changed = any(self._reloader.ranks.gather("changed", is_changed))
        if self.is_changed and not has_version:
            return
        offered = self._target.kept.manifest if self._target and not self.is_changed else None
        self._discarded = discarded = DiscardedModels(self._reloader.models(), self._paths, offered)
        held = {}
        if snapshot and not isinstance(settled, ForkError):
            held = dict(zip(bytes_of(snapshot.manifest), settled, strict=True))
        self._refill = discarded.obstacle or Refill(discarded.manifest, discarded.empty, held)

    def restore(self, load_version: Callable[[], None] | None) -> Load | None:
        """Fill the weights that were discarded, or set `failure`. Return the load to publish, if there was one.

        `load_version` loads the version of a replica that was updated.
        """
        if (discarded := self._discarded) is None:
            return None
        try:
            with inspecting("waking", Reason.STORAGE_FAILED):
                loaded = self._fill(discarded, load_version)
        except ForkError as error:
            detail = f"the weights that the sleep discarded could not be restored: {error.detail}"
            self._discarded, self.failure = discarded, error.reworded(detail).with_remedy(_RELOAD_BY_HAND)
            self._after_failure = discarded.present_state()
            return None
        self._discarded = self.failure = None
        self._refill = _NO_DIGESTS  # It holds the model's memory.
        return loaded

    def raise_failure(self) -> None:
        """Raise `failure` on the last rank.

        An engine stops reading answers at the first error, and would take the rest for answers to its next call.
        """
        ranks = self._reloader.ranks
        failures = ranks.gather("failure to wake", self.failure)
        if ranks.rank == len(failures) - 1:
            own = (failure for failure in failures if failure and failure.reason is not Reason.RANK_FAILED)
            raise cast(ForkError, next(own, self.failure)).with_remedy(_RELOAD_BY_HAND)

    def notice_unseen_writes(self) -> None:
        """Forget a failure if somebody has written to the weights since, as a trainer's worker extension does."""
        if self.failure and self._discarded:
            is_written = self._discarded.present_state() != self._after_failure
            if all(self._reloader.ranks.gather("written", is_written)):
                self.weights_replaced()

    def has_own_checkpoint(self) -> bool:
        """Return whether a reload would give the weights that the model was loaded with."""
        target = self._target
        is_own = (
            target is not None and not self.is_changed and self._stored_files(target) in ("same", "absent")
        )
        return all(
            self._reloader.ranks.gather("own checkpoint", is_own and bool(target and target.inputs.content))
        )

    def reload_own(self) -> Load | None:
        """Load those weights again, and return the load to publish. Raise ForkError if no source has them."""
        if self.owes_weights:
            loaded = self.restore(None)
            if self.failure:
                self.raise_failure()
            return loaded
        if not (self._target and self._node):
            return None
        self._refill = attempt("inspecting the model", self._refill_from_snapshot)
        try:
            loaded = self._load_own("reload", self._target, self._node, lambda: None)
        except ForkError as error:
            # A source that has failed may have written to the model, and its bytes must not be served.
            if not all(self._reloader.ranks.gather("intact", self._snapshot and self._snapshot.is_intact())):
                self.failure = error.reworded(f"a reload has left the weights incomplete: {error.detail}")
            raise
        finally:
            self._refill = _NO_DIGESTS
        self.failure = None
        return loaded

    def reload_other(self, path: str | None) -> None:
        """Load the checkpoint that is at `path`, or now in the model's own place, from a seed of it or from storage."""
        reloader, target, node = self._reloader, self._target, self._node
        inputs = (
            attempt("identifying the checkpoint", partial(self._identified, node, path)) if node else None
        )
        # Only the engine knows whether its reload covers a draft.
        can_feed = (
            isinstance(inputs, Inputs) and inputs.checkpoint is not None and len(reloader.models()) == 1
        )
        if not (
            all(reloader.ranks.gather("can feed", can_feed))
            and target
            and node
            and isinstance(inputs, Inputs)
        ):
            return reloader.run_own_reload(path)
        feed, read_storage = partial(reloader.load, path=path), partial(reloader.run_own_reload, path)
        sink = ReloadSink(
            target.identity, inputs, target.kept, reloader.ranks, OTHER_WEIGHTS, feed, read_storage
        )
        journal = Journal(path or target.kept.journal.model, target.kept.journal.rank, "reload")
        return load(sink, sink.sources(), node, journal, reloader.ranks).finish()

    @property
    def _snapshot(self) -> Snapshot | None:
        snapshot = self._target.kept.snapshot if self._target else None
        return snapshot if isinstance(snapshot, Snapshot) else None

    def _fill(self, discarded: DiscardedModels, load_version: Callable[[], None] | None) -> Load | None:
        is_retry = self.failure is not None
        self._together("restoring the tensors that were kept", discarded.put_back_copies)
        if not is_retry and all(self._reloader.ranks.gather("intact", discarded.is_intact())):
            return None
        if load_version or not (self._target and self._node):
            self._together("reloading", partial(self._reload, load_version or self._reloader.load))
            self._together("checking the weights", discarded.check_restored)
            return None
        loaded = self._load_own("wake", self._target, self._node, discarded.check_restored)
        if is_retry:  # The reload that failed may have left the model with other tensors.
            with loaded.ending_on_error():
                self._together("checking the weights", discarded.check_restored)
        return loaded

    def _load_own(
        self, occasion: Occasion, target: LoadedModel, node: SwarmNode, check: Callable[[], None]
    ) -> Load:
        reloader = self._reloader

        def check_files() -> None:
            if self._stored_files(target) == "other":
                raise ForkError(Reason.STORAGE_CHANGED, "storage now holds other weights")

        def read_storage() -> None:
            self._together("identifying the checkpoint", check_files)
            self._together("reading storage", partial(self._reload, reloader.load))

        sink = ReloadSink(
            target.identity,
            target.inputs,
            target.kept,
            reloader.ranks,
            self._refill,
            lambda tensors: self._reload(partial(reloader.load, tensors)),
            read_storage,
            check,
        )
        journal = Journal(target.kept.journal.model, target.kept.journal.rank, occasion)
        return load(sink, sink.sources(), node, journal, reloader.ranks)

    def _reload(self, step: Callable[[], None]) -> None:
        if self._discarded:
            self._discarded.prepare_reload()
        step()

    def _refill_from_snapshot(self) -> Refill:
        """Seeds supply only what they offer, so all else must be as the load left it."""
        model, snapshot = self._reloader.models()[0], self._snapshot
        if snapshot is None or self._derived(walk_model(model)) != self._derived_at_load:
            raise _NO_DIGESTS.detached()
        live = snapshot.live_extents()
        on_offer = {(extent.address, extent.nbytes) for extent in live.values()}
        if any((extent.address, extent.nbytes) not in on_offer for extent in weights_of(model).extents):
            raise _NO_DIGESTS.detached()
        keys = list(bytes_of(snapshot.manifest))
        return Refill(snapshot.manifest, live, {keys[index]: copy for index, copy in snapshot.copies.items()})

    def _derived(self, contents: Contents) -> dict[str, str]:
        """Return the values of what a load may have worked out from the weights."""
        weights = {memory_of(contents.tensors[name]) for name in weight_names(contents)}
        others = {
            path: tensor
            for path, tensor in contents.tensors.items()
            if path in self._paths[0] and memory_of(tensor) not in weights
        }
        digests = {key: values_of(tensor) for key, tensor in {id(t): t for t in others.values()}.items()}
        return attributes.floats(contents) | {path: digests[id(tensor)] for path, tensor in others.items()}

    def _inputs(self, node: SwarmNode, path: str | None) -> Inputs:
        # `weights_version` names only the weights of the start.
        settings = node.settings.model_copy(update={"weights_version": None})
        return Inputs(*self._reloader.checkpoint(path), settings)

    def _identified(self, node: SwarmNode, path: str | None) -> Inputs:
        (inputs := self._inputs(node, path)).identify(self._reloader.models()[0])
        return inputs

    def _stored_files(self, target: LoadedModel) -> Literal["same", "absent", "other", "unknown"]:
        """Return how the files that storage now holds compare with those of the start."""
        node, before = self._node, target.inputs
        if node is None or before.content is None:
            return "unknown"
        ours = before.content.names
        ours = ours.joined(target.kept.names.names) if target.kept.names else ours

        def compare() -> Literal["same", "absent", "other"]:
            now = self._inputs(node, None)
            try:
                now.identify(self._reloader.models()[0])
            except ForkError:
                if now.has_no_files:
                    return "absent"
                raise
            content = cast(Content, now.content)
            if not content.matches(ours) and content.might_match(ours):
                content.hash()
            # The model's own code may read other files as it loads.
            is_same = content.matches(ours) and (
                not now.own_files.reads_any_file or now.traits == before.traits
            )
            return "same" if is_same else "other"

        outcome = attempt("identifying the checkpoint", compare)
        return "unknown" if isinstance(outcome, ForkError) else outcome

    def _together(self, what: str, step: Callable[[], None]) -> None:
        together_or_raise(self._reloader.ranks, what, step, Reason.STORAGE_FAILED)
