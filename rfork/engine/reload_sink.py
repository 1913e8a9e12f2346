"""A model that is already serving as the sink of a load, and the sources that can fill it again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from rfork.discovery.peers import Survey
from rfork.engine.checkpoint_load import CheckpointFeed, FeedRefused
from rfork.engine.inputs import Inputs
from rfork.engine.interface import OpenTensors
from rfork.engine.kept_weights import KeptWeights
from rfork.errors import ForkError, Reason
from rfork.loading.load import Load, Sink, Source, SourceFailed
from rfork.loading.search import LoadRequest, Search
from rfork.loading.sources import CheckpointSeeds, LiveSeeds, Origin
from rfork.payload import Payload, Segments
from rfork.protocol.identity import Identity
from rfork.swarm.finder import Finder
from rfork.util.ranks import Ranks
from rfork.weights.inspecting import together_or_raise
from rfork.weights.manifest import TensorManifest
from rfork.weights.refill import Refill
from rfork.weights.snapshot import Snapshot


@dataclass
class ReloadSink(Sink[TensorManifest]):
    """This sink is one rank's loaded model, whose tensors stay where they are. All ranks call each method in step."""

    identity: Identity
    inputs: Inputs
    kept: KeptWeights
    ranks: Ranks
    refill: Refill | ForkError
    """What live seeds are to fill, or why they cannot."""
    feed: Callable[[OpenTensors], None]
    """Reloads the model from a checkpoint seed's tensors."""
    read_storage: Callable[[], None]
    """Reloads it from storage."""
    check: Callable[[], None] = lambda: None
    """Raises ForkError if a reload has not given the weights that were wanted."""
    kind = TensorManifest

    def sources(self) -> list[Source]:
        """Return the ways to fill the model, best first."""
        return [LiveSeeds(), CheckpointSeeds(self._from_checkpoint_seeds), Origin(self._from_storage)]

    def request(self) -> LoadRequest:
        inputs, own = self.inputs, self.refill if isinstance(self.refill, ForkError) else None
        obstacle = self.ranks.agree_on_failure("refill", own)
        return LoadRequest(
            self.identity, inputs.content, inputs.checkpoint, obstacle, not inputs.has_no_files
        )

    def allocate(self, manifest: TensorManifest) -> Segments:
        return cast(Refill, self.refill).place(manifest)

    def prefill(self, payload: Payload) -> None:
        held = cast(Refill, self.refill).held_among(cast(TensorManifest, payload.manifest))
        payload.accept(payload.manifest.chunks.of_storages(held))
        if isinstance(self.kept.snapshot, Snapshot):
            payload.retained_bytes = self.kept.snapshot.retained_bytes

    def commit(self, search: Search[TensorManifest]) -> None:
        together_or_raise(self.ranks, "filling equal tensors", cast(Refill, self.refill).finish)
        if search.payload and not search.payload.is_whole:
            search.release()

    def describe(self) -> Payload:
        return self.kept.payload()

    def _from_checkpoint_seeds(self, finder: Finder, survey: Survey) -> None:
        feed = CheckpointFeed(cast(Identity, self.inputs.checkpoint), finder, survey)
        try:
            with finder.journal.phase("checkpoint"):
                feed.load_together(self.feed, self.ranks)
        except FeedRefused as refusal:
            raise SourceFailed(refusal) from None
        together_or_raise(self.ranks, "checking the weights", self.check)

    def _from_storage(self, load: Load) -> None:
        self.read_storage()
        load.journal.took_from_storage(self.inputs.content.nbytes if self.inputs.content else 0)
        together_or_raise(self.ranks, "checking the weights", self.check)


OTHER_WEIGHTS = ForkError(Reason.NO_SEED, "no checkpoint seed offers these weights")
"""Stands in for a refill when the model is to get other weights, whose digests nobody here knows."""
