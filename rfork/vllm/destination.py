"""A vLLM model as the destination of a load: forked in either layout, or fed by a checkpoint seed."""

from collections.abc import Sequence
from typing import cast

from rfork.discovery.crawler import Survey
from rfork.errors import ForkError, Reason
from rfork.loading.destination import Destination
from rfork.loading.kept_weights import KeptWeights
from rfork.loading.retention import seeds_need_no_copy
from rfork.loading.search import Search, Wanted
from rfork.payload import Payload
from rfork.protocol.configs import SMALL_FILES
from rfork.protocol.identity import Identity
from rfork.vllm import direct_reload, headers
from rfork.vllm.built_model import BuiltModel
from rfork.vllm.checkpoint_feed import CheckpointFeed, FeedRefused
from rfork.vllm.checkpoint_load import load_checkpoint
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting, together
from rfork.weights.layouts.loaded import LoadedLayout
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.manifest import TensorManifest
from rfork.weights.snapshot import CHANGED

# A swarm finishes together, so its first finishers stay a moment for the rest.
_RELAY_LINGER_SECONDS = 2


class ModelDestination(Destination[TensorManifest]):
    """One rank's model. Every method is called on all ranks, in step."""

    kind = TensorManifest

    def __init__(self, built: BuiltModel, kept: KeptWeights) -> None:
        self._built = built
        self._kept = kept
        self._searches = 0
        self._forked = self._fed = False

    def wanted(self) -> Wanted:
        built = self._built
        if not built.is_built:
            built.build()
        self._searches += 1
        inputs = built.inputs
        return Wanted(
            built.identity, inputs.content, inputs.checkpoint, built.obstacle, not inputs.has_no_files
        )

    def place(self, manifest: TensorManifest) -> Sequence[Extent]:
        if (layouts := self._built.layouts) is None:
            return ()
        with inspecting("making room for the seed's tensors"):
            if layouts.placed is None and layouts[manifest.layout] is layouts.processed:
                direct_reload.record_layouts(self._built.builder.model)
            return layouts.place(manifest)

    def adopt(self, search: Search[TensorManifest]) -> None:
        built, manifest, self._forked = self._built, search.manifest, True
        # Post-processing may use collectives, in one layout and not in the other.
        if len(set(built.ranks.gather("forked layout", manifest.layout))) > 1 or not built.layouts:
            raise ForkError(Reason.RANK_FAILED, "the ranks have forked different layouts")
        layout = built.layouts[manifest.layout]
        self._keep_forked(search, layout)
        forked = search.payload.ranges if search.payload else []
        with built.journal.phase("relay"):
            search.release(_RELAY_LINGER_SECONDS)
        with built.journal.phase("process"):
            if isinstance(layout, ProcessedLayout):
                self._process_forked(layout, manifest, {address for address, _, _ in forked})
            else:
                built.builder.fill_and_process(lambda: None)
        # The seed may have small files that this replica lacks, and its graphs are filed under those.
        built.traits_of[built.builder.model][SMALL_FILES] = manifest.identity.traits[SMALL_FILES]

    def search_again(self, search: Search[TensorManifest]) -> bool:
        built = self._built
        if self._searches == 1 and not self._forked and headers.learn_from_seeds(built, search):
            return True
        refused = self._forked or bool(built.layouts and built.layouts.refused)
        if search.found_checkpoint or built.loaded_only or not any(built.ranks.gather("retry", refused)):
            return False
        built.loaded_only = True
        self._rebuild()
        return True

    def fill_otherwise(self, search: Search[TensorManifest], failure: ForkError) -> ForkError | None:
        self._finder = search.finder
        if not search.found_checkpoint:
            return failure
        self.reset()
        return self._feed(search.survey)

    def read_storage(self) -> None:
        """The origin: a reading that others can join where that pays, and otherwise vLLM's own loader."""
        built, inputs = self._built, self._built.inputs
        can_share = not self._fed and all(built.ranks.gather("can share", inputs.can_share_reading()))
        if can_share and any(built.ranks.gather("share", inputs.gains_by_sharing())):
            if (failure := self._feed(None)) is None:
                return
            built.journal.passed_over("shared reading", failure)
            self.reset()
        load_checkpoint(built, self._kept)

    def reset(self) -> None:
        written = self._fed or bool(self._built.layouts and self._built.layouts.placed)
        if any(self._built.ranks.gather("rebuild", written)):
            self._rebuild()

    def describe(self) -> Payload:
        try:
            return self._kept.payload()
        except ForkError as error:
            self._kept.snapshot = error.detached()  # And so free its copies.
            raise

    def _feed(self, survey: Survey | None) -> ForkError | None:
        """Gives the failure, if any."""
        built, self._fed = self._built, True
        identity = cast(Identity, built.inputs.checkpoint)
        try:
            feed = CheckpointFeed(built.storage, built.vllm_config, identity, self._finder, survey)
            load_checkpoint(built, self._kept, feed)
        except FeedRefused as refusal:
            return refusal.detached()
        return None

    def _rebuild(self) -> None:
        self._kept.snapshot = CHANGED
        self._kept.release_registration()
        self._built.rebuild()

    def _keep_forked(self, search: Search[TensorManifest], layout: LoadedLayout | ProcessedLayout) -> None:
        if payload := search.payload:
            self._kept.names = payload.names
            if isinstance(layout, LoadedLayout):
                layout.finish()
                extents = cast(list[Extent], list(payload.segments.values()))
                stays = seeds_need_no_copy(search.survey.statuses.values(), search.manifest.fingerprint)
                self._kept.take(lambda: (search.manifest, extents), copy=not stays)
            else:
                stays = not self._built.is_draft
            if stays:
                self._kept.keep_registered(payload)

    def _process_forked(self, layout: ProcessedLayout, manifest: TensorManifest, forked: set[int]) -> None:
        built = self._built

        def process() -> list[Extent]:
            layout.before_processing(manifest)
            built.builder.process_preprocessed()
            return layout.after_processing(manifest)

        extents = together(built.ranks, "post-processing the seed's tensors", process)
        if isinstance(extents, ForkError):
            if extents.reason is not Reason.RANK_FAILED:
                built.journal.refused(extents)
            raise extents.detached()
        if {extent.address for extent in extents} != forked:
            self._kept.release_registration()
        # vLLM deletes a draft's embedding and head when it can share the target's.
        self._kept.take(lambda: (manifest, extents), copy=built.is_draft)
