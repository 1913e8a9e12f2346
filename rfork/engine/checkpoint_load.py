"""Running the model's own `load_weights`, on storage or on a checkpoint seed, and keeping what it will offer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import cast

from rfork.discovery.peers import Survey
from rfork.engine.built_model import BuiltModel, checkpoint_dtypes
from rfork.engine.interface import OpenTensors
from rfork.engine.kept_weights import KeptWeights
from rfork.errors import ForkError, Reason, printable
from rfork.loading.checkpoint_reading import CheckpointReading, NamedTensors, stream_tensors
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Layout
from rfork.swarm.finder import Finder
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.weights.extent import Extent
from rfork.weights.layouts.choice import DescribeAs
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.layouts.rehearsal import Rehearsal
from rfork.weights.manifest import TensorManifest
from rfork.weights.snapshot import Snapshot

# For a replica that is a moment behind, until this one is a live seed.
_LINGER_SECONDS = 2
_CHECK_THE_CHECKPOINT = "Check that the checkpoint fits the model's configuration."


class FeedRefused(ForkError):
    """This error means that the feed failed, or the model's `load_weights` raised on it, on some rank.

    The model is half loaded.
    """


class CheckpointFeed:
    """A feed gives a model's own `load_weights` the tensors of a checkpoint seed, or of a shared reading."""

    def __init__(self, identity: Identity, finder: Finder, survey: Survey | None) -> None:
        """Without a `survey` that has found peers, it begins with storage."""
        self.reading: CheckpointReading | None = None
        self.begins_with_peers = survey is not None
        self._begin = partial(CheckpointReading, identity, finder, survey)
        self._has_storage = bool(
            finder.node.settings.fallback and finder.content and finder.content.has_files
        )
        self._streams = ExitStack()

    def load_together(self, load_weights: Callable[[OpenTensors], None], ranks: Ranks) -> None:
        """Call `load_weights`. It raises FeedRefused on every rank, or on none."""
        refusal, is_final = None, False
        try:
            with self._streams:
                load_weights(self._open)
        except ForkError as error:
            refusal, is_final = error.detached(), not self._has_storage
        except Exception as error:  # noqa: BLE001 - if the model is at fault, the engine's own loader raises it again
            detail = f"rank {ranks.rank} could not load the tensors: {error!r}"
            refusal = ForkError(Reason.TENSOR_MISMATCH, detail).with_remedy(_CHECK_THE_CHECKPOINT)
        outcomes = ranks.gather("fed", (refusal, is_final))
        # Without files there is nothing to go on with, and the engine's own error would hide the cause.
        if final := next((error for error, is_final in outcomes if is_final), None):
            raise final
        if first := next((error for error, _ in outcomes if error), None):
            refused = FeedRefused(first.reason, first.detail)
            refused.remedy = first.remedy
            raise refused

    def _open(self, needs: Callable[[str], bool]) -> NamedTensors:
        """If the seeds fail, storage supplies the rest, and no other rank notices."""
        self.reading = self._begin()
        return self._streams.enter_context(closing(stream_tensors(self.reading, needs, _LINGER_SECONDS)))


def load_checkpoint(built: BuiltModel, kept: KeptWeights, feed: CheckpointFeed | None = None) -> None:
    """Load and post-process a model that has just been built. Without a `feed`, through the engine's loader."""
    rehearses = kept.wanted and bool(built.layouts and built.layouts.processed)
    if all(built.ranks.gather("rehearse", rehearses)):
        if _load_and_rehearse(built, kept, feed):
            return
        built.loaded_only = True
        built.rebuild()
    if built.layouts and built.layouts.loaded:
        kept.prepare_copy(built.layouts.loaded.sizes)
    _load(built, kept, feed, lambda describe: kept.take(partial(describe, "loaded"), copy=True))


def _load_and_rehearse(built: BuiltModel, kept: KeptWeights, feed: CheckpointFeed | None) -> bool:
    """Keep the processed layout if a trial replica comes out equal. False asks for a second load."""

    def layout() -> ProcessedLayout:
        if built.layouts is None or built.layouts.processed is None:
            raise ForkError(Reason.UNSUPPORTED_MODEL, "two builds of the model differ")
        return built.layouts.processed

    with built.journal.phase("rehearse"):
        trial = built.builder.set_aside()
        rehearsal = Rehearsal(trial, layout(), built.ranks)
        trial.expect_processed_tensors()
    built.build()
    rehearsal.note_built(built.builder.model)
    describe = _load(built, kept, feed, partial(rehearsal.note_loaded, layout))
    with built.journal.phase("rehearse"):
        outcome = rehearsal.run(built.builder.model, describe)
    if not isinstance(outcome, ForkError):
        # The engine deletes a draft's embedding and head when it can share the target's.
        kept.take(lambda: outcome, copy=built.is_draft)
        return True
    logger.warning("rfork: the processed layout is not offered: %s", printable(outcome.detail))
    return _make_do_with_loaded_layout(built, kept, rehearsal)


def _make_do_with_loaded_layout(built: BuiltModel, kept: KeptWeights, rehearsal: Rehearsal) -> bool:
    """No host copy was made. So if post-processing changed a tensor, only a second load can offer it."""
    as_loaded = rehearsal.as_loaded
    if any(built.ranks.gather("damaged", rehearsal.may_have_changed_weights)):
        return False
    intact = not (isinstance(as_loaded, ForkError) or built.is_draft) and as_loaded.is_intact()
    if all(built.ranks.gather("intact", intact)):
        kept.snapshot, kept.manifest = as_loaded, cast(Snapshot, as_loaded).manifest
        return True
    own = as_loaded if isinstance(as_loaded, ForkError) else kept.why_no_copy(as_loaded.manifest.nbytes)
    if obstacle := built.ranks.agree_on_failure("second load", own):
        kept.snapshot = obstacle
    return obstacle is not None


def _load(
    built: BuiltModel,
    kept: KeptWeights,
    feed: CheckpointFeed | None,
    when_loaded: Callable[[DescribeAs], None],
) -> DescribeAs:
    """Calls `when_loaded` between loading and post-processing."""

    def describe(layout: Layout) -> tuple[TensorManifest, Sequence[Extent]]:
        if built.layouts is None:
            raise (
                built.unsupported_reason or ForkError(Reason.UNSUPPORTED_MODEL, "no layout fits")
            ).detached()
        content, kept.names = built.inputs.offered_as(feed)
        dtypes = checkpoint_dtypes(built)
        return built.layouts[layout].describe(built.identity.named(content), checkpoint_dtypes=dtypes)

    def fill() -> None:
        phase = "checkpoint" if feed and feed.begins_with_peers else "storage"
        with built.journal.phase(phase), built.inputs.own_files.watching_load():
            if feed:
                feed.load_together(partial(built.storage.load_weights_from, built.builder.model), built.ranks)
            else:
                built.storage.load_weights(built.builder.model)
                built.journal.took_from_storage(built.inputs.content.nbytes if built.inputs.content else 0)
        if feed and built.inputs.has_no_files:
            built.inputs.own_files.check_needs_no_weight_file()
        when_loaded(describe)
        if built.layouts and built.layouts.processed:  # Only then does a replica skip post-processing.
            processing.enter_context(built.inputs.own_files.watching_load())

    with built.journal.phase("process"), ExitStack() as processing:
        built.builder.fill_and_process(fill)
    return describe
