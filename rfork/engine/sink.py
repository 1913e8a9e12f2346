"""An engine's model as the sink of a load, and the sources that can fill it."""

from collections.abc import Sequence
from typing import cast

from rfork.discovery.peers import Survey
from rfork.engine.built_model import BuiltModel, learn_from_seeds
from rfork.engine.checkpoint_load import CheckpointFeed, FeedRefused, load_checkpoint
from rfork.engine.kept_weights import KeptWeights
from rfork.errors import ForkError, Reason
from rfork.loading.load import Load, Sink, Source, SourceFailed
from rfork.loading.search import LoadRequest, Search
from rfork.loading.sources import CheckpointSeeds, LiveSeeds, Origin
from rfork.payload import Payload
from rfork.protocol.configs import SMALL_FILES
from rfork.protocol.identity import Identity
from rfork.swarm.finder import Finder
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting, together
from rfork.weights.layouts.loaded import LoadedLayout
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.manifest import TensorManifest
from rfork.weights.snapshot import CHANGED

# A swarm finishes together, so its first finishers stay a moment for the rest.
_RELAY_LINGER_SECONDS = 2


class ModelSink(Sink[TensorManifest]):
    """This sink is one rank's model. Every method is called on all ranks, in step."""

    kind = TensorManifest

    def __init__(self, built: BuiltModel, kept: KeptWeights) -> None:
        self._built = built
        self._kept = kept
        self._searches = 0
        self._forked = self._fed = self._is_half_fed = False

    def sources(self) -> list[Source]:
        """Return the ways to fill the model, best first."""
        return [
            LiveSeeds(self._adapt),
            CheckpointSeeds(self._feed),
            Origin(self._share_storage),
            Origin(lambda _: load_checkpoint(self._built, self._kept)),
        ]

    def request(self) -> LoadRequest:
        built = self._built
        if not built.is_built:
            built.build()
        self._searches += 1
        inputs = built.inputs
        return LoadRequest(
            built.identity,
            inputs.content,
            inputs.checkpoint,
            built.unsupported_reason,
            not inputs.has_no_files,
        )

    def allocate(self, manifest: TensorManifest) -> Sequence[Extent]:
        if (layouts := self._built.layouts) is None:
            return ()
        with inspecting("making room for the seed's tensors"):
            if layouts.placed is None and layouts[manifest.layout] is layouts.processed:
                self._built.builder.expect_processed_tensors()
            return layouts.place(manifest)

    def commit(self, search: Search[TensorManifest]) -> None:
        built, manifest, self._forked = self._built, search.manifest, True
        # Post-processing may use collectives, in one layout and not in the other.
        if len(set(built.ranks.gather("forked layout", manifest.layout))) > 1 or not built.layouts:
            raise ForkError(Reason.RANK_FAILED, "the ranks have forked different layouts")
        layout = built.layouts[manifest.layout]
        self._keep_forked(search, layout)
        forked = set(search.payload.ranges[:, 0].tolist() if search.payload else ())
        with built.journal.phase("relay"):
            search.release(_RELAY_LINGER_SECONDS)
        with built.journal.phase("process"):
            if isinstance(layout, ProcessedLayout):
                self._process_forked(layout, search, forked)
            else:
                built.builder.fill_and_process(lambda: None)
                self._kept.after_processing(built.builder.model)
        # The seed may have small files that this replica lacks, and its graphs are filed under those.
        built.traits = (built.traits or {}) | {SMALL_FILES: manifest.identity.traits[SMALL_FILES]}

    def reset(self) -> None:
        written = self._is_half_fed or bool(self._built.layouts and self._built.layouts.placed)
        if any(self._built.ranks.gather("rebuild", written)):
            self._rebuild()

    def describe(self) -> Payload:
        try:
            return self._kept.payload()
        except ForkError as error:
            self._kept.snapshot = error.detached()  # And so free its copies.
            raise

    def _adapt(self, search: Search[TensorManifest]) -> bool:
        """Build the model anew if a seed's headers, or the other layout, could make a second search succeed."""
        built = self._built
        if self._searches == 1 and not self._forked and learn_from_seeds(built, search):
            return True
        refused = self._forked or bool(built.layouts and built.layouts.refused)
        if search.found_checkpoint or built.loaded_only or not any(built.ranks.gather("retry", refused)):
            return False
        built.loaded_only = True
        self._rebuild()
        return True

    def _feed(self, finder: Finder, survey: Survey | None) -> None:
        """Run the model's `load_weights` on the tensors of peers. Without a survey, begin with storage."""
        built, self._fed, self._is_half_fed = self._built, True, True
        identity = cast(Identity, built.inputs.checkpoint)
        try:
            feed = CheckpointFeed(identity, finder, survey)
            load_checkpoint(built, self._kept, feed)
        except FeedRefused as refusal:
            raise SourceFailed(refusal) from None

    def _share_storage(self, load: Load) -> None:
        """Read storage in a way that other replicas can join, where that pays."""
        gather, inputs = load.ranks.gather, self._built.inputs
        can_share = not self._fed and all(gather("can share", inputs.can_share_reading()))
        if not (can_share and any(gather("share", inputs.gains_by_sharing(load.node.sees_no_other_load)))):
            raise SourceFailed
        try:
            self._feed(load.search.finder, None)
        except SourceFailed as failed:
            load.failures.add("shared reading", cast(ForkError, failed.error))
            raise

    def _rebuild(self) -> None:
        self._is_half_fed, self._kept.snapshot, self._kept.manifest = False, CHANGED, None
        self._kept.release_registration()
        self._built.rebuild()

    def _keep_forked(self, search: Search[TensorManifest], layout: LoadedLayout | ProcessedLayout) -> None:
        if payload := search.payload:
            self._kept.names, self._kept.manifest = payload.names, search.manifest
            if isinstance(layout, LoadedLayout):
                layout.finish()
                extents = cast(list[Extent], list(payload.segments.values()))
                # What a draft loses depends on its target.
                expected = None if self._built.is_draft else search.manifest.after_processing
                stays = expected is not None and not (expected.freed or expected.overwritten)
                self._kept.take(lambda: (search.manifest, extents), copy=not stays, expected=expected)
            else:
                stays = not self._built.is_draft
            if stays:
                self._kept.keep_registered(payload)

    def _process_forked(
        self, layout: ProcessedLayout, search: Search[TensorManifest], forked: set[int]
    ) -> None:
        built, manifest = self._built, search.manifest

        def process() -> list[Extent]:
            layout.before_processing(manifest)
            built.builder.process_preprocessed()
            return layout.after_processing(manifest)

        extents = together(built.ranks, "post-processing the seed's tensors", process)
        if isinstance(extents, ForkError):
            if extents.reason is not Reason.RANK_FAILED:
                search.finder.failures.add(", ".join(sorted(search.finder.proven)), extents)
            raise extents.detached()
        if {extent.address for extent in extents} != forked:
            self._kept.release_registration()
        # The engine deletes a draft's embedding and head when it can share the target's.
        self._kept.take(lambda: (manifest, extents), copy=built.is_draft)
