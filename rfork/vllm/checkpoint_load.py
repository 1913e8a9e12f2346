"""Running the model's own `load_weights`, on storage or on a checkpoint seed, and keeping what it will offer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from rfork.errors import ForkError, Reason, printable
from rfork.loading.kept_weights import KeptWeights
from rfork.protocol.messages import Layout
from rfork.util.log import logger
from rfork.vllm import direct_reload, headers
from rfork.vllm.built_model import BuiltModel
from rfork.vllm.checkpoint_feed import CheckpointFeed
from rfork.weights.extent import Extent
from rfork.weights.layouts.choice import DescribeAs
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.layouts.rehearsal import Rehearsal
from rfork.weights.manifest import TensorManifest


def load_checkpoint(built: BuiltModel, kept: KeptWeights, feed: CheckpointFeed | None = None) -> None:
    """Load and post-process a model that has just been built. Without a `feed`, through vLLM's loader."""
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
        direct_reload.record_layouts(trial.model)
    built.build()
    rehearsal.note_built(built.builder.model)
    describe = _load(built, kept, feed, partial(rehearsal.note_loaded, layout))
    with built.journal.phase("rehearse"):
        outcome = rehearsal.run(built.builder.model, describe)
    if not isinstance(outcome, ForkError):
        # vLLM deletes a draft's embedding and head when it can share the target's.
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
        kept.snapshot = as_loaded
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
            raise (built.obstacle or ForkError(Reason.UNSUPPORTED_MODEL, "no layout fits")).detached()
        content, kept.names = built.inputs.offered_as(feed)
        dtypes = headers.checkpoint_dtypes(built)
        return built.layouts[layout].describe(built.identity.named(content), checkpoint_dtypes=dtypes)

    def fill() -> None:
        phase = "checkpoint" if feed and feed.begins_with_peers else "storage"
        with built.journal.phase(phase), built.inputs.own_files.watching_load():
            if feed:
                feed.load_together(built.builder.model, built.config, built.ranks)
            else:
                built.storage.load_weights(built.builder.model, built.config)
                built.journal.took_from_storage(built.inputs.content.nbytes if built.inputs.content else 0)
        when_loaded(describe)
        if built.layouts and built.layouts.processed:  # Only then does a replica skip post-processing.
            processing.enter_context(built.inputs.own_files.watching_load())

    with built.journal.phase("process"), ExitStack() as processing:
        built.builder.fill_and_process(fill)
    return describe
