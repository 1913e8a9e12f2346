"""Loading one model from live seeds, a checkpoint seed or storage, with all ranks in step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.errors import ForkError, Reason, printable
from rfork.loading.retention import seeds_need_no_copy
from rfork.loading.search import Outcome, Search
from rfork.loading.seeding import LoadedModel, Seeding
from rfork.loading.snapshots import Snapshots
from rfork.log import logger
from rfork.protocol.messages import Layout
from rfork.vllm import headers, traits
from rfork.vllm.building import Builder
from rfork.vllm.built_model import BuiltModel
from rfork.vllm.checkpoint_feed import CheckpointFeed, FeedRefused
from rfork.vllm.inputs import Inputs
from rfork.vllm.ranks import Ranks
from rfork.weights.extent import Extent
from rfork.weights.inspecting import inspecting, together
from rfork.weights.layouts.choice import DescribeAs
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.layouts.rehearsal import Rehearsal
from rfork.weights.manifest import Manifest

# A swarm finishes together, so its first finishers stay a moment for the rest.
_RELAY_LINGER_SECONDS = 2


class Forking:
    """One call of `load_model` on one rank."""

    def __init__(
        self,
        storage: Any,
        seeding: Seeding,
        loaded: LoadedModel,
        vllm_config: Any,
        model_config: Any,
        prefix: str,
    ) -> None:
        self._storage = storage
        self._loaded = loaded
        self._settings = loaded.settings
        self._journal = loaded.journal
        self._vllm_config = vllm_config
        self._model_config = model_config
        self._draft = traits.is_draft(vllm_config, model_config)
        self._ranks = Ranks(self._draft)
        self._journal.report.rank = self._ranks.rank
        ranks_on_host = self._ranks.on_this_host()
        port_slot = self._ranks.port_slot(vllm_config.parallel_config)
        self._presence = seeding.presence(self._settings, port_slot, self._ranks.gather)
        self._snapshots = Snapshots(loaded, ranks_on_host, self._presence.cannot_listen)
        self._loaded_only = False
        self._builder = Builder(storage, vllm_config, model_config, prefix)
        self._inputs = Inputs(storage, vllm_config, model_config, self._settings)
        self._borrowed_dtypes: dict[str, str] | None = None
        self._subject: BuiltModel

    @staticmethod
    def can_drive(storage: Any) -> bool:
        """A loader with its own `load_model` cannot be stopped between loading and post-processing."""
        return bool(type(storage).load_model is BaseModelLoader.load_model)

    def run(self) -> nn.Module:
        """The model, loaded and post-processed. Its snapshot, if it can seed, is left in `loaded`."""
        self._build()
        search, outcome = self._search()
        if outcome is not Outcome.FORKED and self._learn_from_a_seeds_headers(search):
            search.end()
            search, outcome = self._search()
        failure = self._finish_fork(search, outcome)
        refused = outcome is Outcome.FORKED or bool(self._subject.layouts and self._subject.layouts.refused)
        if failure and outcome is not Outcome.CHECKPOINT_SEED and any(self._ranks.gather("retry", refused)):
            search.end()
            self._loaded_only = True
            self._rebuild()
            search, outcome = self._search()
            failure = self._finish_fork(search, outcome) and failure
        if failure is None:
            return self._builder.model
        if outcome is not Outcome.CHECKPOINT_SEED:
            self._loaded.fall_back(failure)
        if any(self._ranks.gather("rebuild", bool(self._subject.layouts and self._subject.layouts.placed))):
            self._rebuild()  # Loading would not restore what the constructor had set, such as default scales.
        try:
            self._load_checkpoint(search if outcome is Outcome.CHECKPOINT_SEED else None)
            return self._builder.model
        except FeedRefused as refusal:
            # Without its traceback, whose frames would keep the model's tensors alive.
            self._loaded.fall_back(ForkError(refusal.reason, refusal.detail))
        self._rebuild()
        self._load_checkpoint(None)
        return self._builder.model

    def _build(self) -> None:
        with self._journal.phase("build"):
            self._subject = BuiltModel(
                self._builder,
                self._inputs,
                self._ranks,
                self._settings,
                self._vllm_config,
                self._model_config,
            )
        if self._loaded_only and (layouts := self._subject.layouts) and layouts.loaded:
            layouts.processed = None
        self._journal.report.identity = self._subject.identity.as_dict()

    def _discard(self) -> None:
        del self._subject
        self._loaded.snapshot = None
        self._builder.discard()

    def _rebuild(self) -> None:
        self._discard()
        self._build()

    def _search(self) -> tuple[Search, Outcome]:
        subject = self._subject
        search = Search(
            subject.identity,
            self._place if subject.layouts else None,
            self._settings,
            self._presence.discovery,
            self._journal,
            self._presence.node,
            gather=self._ranks.gather,
            leads=self._ranks.leads,
            can_read_storage=not self._inputs.has_no_files,
            checkpoint=self._inputs.checkpoint,
            content=self._inputs.content,
        )
        self._loaded.when_published.callback(search.end)
        return search, search.run()

    def _place(self, manifest: Manifest) -> Sequence[Extent]:
        with inspecting("making room for the seed's tensors"):
            return self._subject.layouts.place(manifest) if self._subject.layouts else ()

    def _learn_from_a_seeds_headers(self, search: Search) -> bool:
        """Whether the model had to be built anew."""
        dtypes = {}
        if self._inputs.has_no_files and self._settings.weights_version is not None:
            dtypes = headers.borrow_dtypes(search, self._subject.identity, self._inputs.checkpoint)
        dtypes = max(self._ranks.gather("headers", dtypes), key=len)
        if not headers.would_change(dtypes, self._vllm_config, self._model_config):
            return False
        self._discard()
        headers.apply(dtypes, self._vllm_config, self._model_config)
        self._borrowed_dtypes = dtypes
        self._build()
        return True

    def _finish_fork(self, search: Search, outcome: Outcome) -> ForkError | None:
        """Turn verified bytes into a model, or say why there is none that equals the seed's."""
        layouts = self._subject.layouts
        if outcome is not Outcome.FORKED or layouts is None:
            return self._subject.obstacle or search.failure
        manifest, self._loaded.naming = search.manifest, search.naming
        # Post-processing may use collectives, in one layout and not in the other.
        if len(set(self._ranks.gather("forked layout", manifest.layout))) > 1:
            search.let_go()
            return ForkError(Reason.RANK_FAILED, "the ranks have forked different layouts")
        if manifest.layout == "loaded" and layouts.loaded:
            layouts.loaded.finish()
            stays = seeds_need_no_copy(search.survey.statuses.values(), manifest.fingerprint)
            self._snapshots.take(lambda: (manifest, search.extents), copy=not stays)
        with self._journal.phase("relay"):
            search.let_go(_RELAY_LINGER_SECONDS)
        with self._journal.phase("process"):
            if manifest.layout == "processed" and layouts.processed:
                return self._adopt_processed(layouts.processed, manifest)
            self._builder.fill_and_process(lambda: None)
        return None

    def _adopt_processed(self, layout: ProcessedLayout, manifest: Manifest) -> ForkError | None:
        def process() -> list[Extent]:
            layout.before_processing(manifest)
            self._builder.process_preprocessed()
            return layout.after_processing(manifest)

        extents = together(self._ranks, "post-processing the seed's tensors", process)
        if not isinstance(extents, ForkError):
            # vLLM deletes a draft's embedding and head when it can share the target's.
            self._snapshots.take(lambda: (manifest, extents), copy=self._draft)
            return None
        if extents.reason is not Reason.RANK_FAILED:
            self._journal.passed_over(", ".join(self._journal.report.seeds), extents)
        return extents

    def _load_checkpoint(self, from_seed: Search | None) -> None:
        rehearses = self._snapshots.wanted and bool(self._subject.layouts and self._subject.layouts.processed)
        if all(self._ranks.gather("rehearse", rehearses)):
            if self._load_and_rehearse(from_seed):
                return
            self._loaded_only = True
            self._rebuild()
        self._read(from_seed, lambda describe: self._snapshots.take(partial(describe, "loaded"), copy=True))

    def _processed_layout(self) -> ProcessedLayout:
        if self._subject.layouts is None or self._subject.layouts.processed is None:
            raise ForkError(Reason.UNSUPPORTED_MODEL, "two builds of the model differ")
        return self._subject.layouts.processed

    def _load_and_rehearse(self, from_seed: Search | None) -> bool:
        """Load, and keep the processed layout if a trial replica comes out equal. False asks for a second load."""
        with self._journal.phase("rehearse"):
            rehearsal = Rehearsal(self._builder.set_aside(), self._processed_layout(), self._ranks)
        self._build()
        rehearsal.note_built(self._builder.model)
        describe = self._read(from_seed, partial(rehearsal.note_loaded, self._processed_layout))
        with self._journal.phase("rehearse"):
            outcome = rehearsal.run(self._builder.model, describe)
        if not isinstance(outcome, ForkError):
            self._snapshots.take(lambda: outcome, copy=self._draft)
            return True
        logger.warning("rfork: the processed layout is not offered: %s", printable(outcome.detail))
        return self._fall_back_on_loaded_layout(rehearsal)

    def _fall_back_on_loaded_layout(self, rehearsal: Rehearsal) -> bool:
        """No host copy was made. So if post-processing changed a tensor, only a second load can offer it."""
        as_loaded, report = rehearsal.as_loaded, self._journal.report
        if any(self._ranks.gather("damaged", rehearsal.may_have_changed_weights)):
            return False
        obstacle: ForkError | None
        if isinstance(as_loaded, ForkError):
            obstacle, intact = as_loaded, False
        else:
            intact = as_loaded.is_intact()
            obstacle = None if intact else self._snapshots.why_no_copy(as_loaded.manifest.nbytes)
        states = self._ranks.gather("loaded layout", (intact, obstacle is None))
        if all(intact for intact, _ in states) and not isinstance(as_loaded, ForkError) and not self._draft:
            self._loaded.snapshot = as_loaded
            report.layout = "loaded" if report.source == "storage" else report.layout
        elif all(can_seed for _, can_seed in states):
            return False
        else:
            self._journal.not_seeding(obstacle or ForkError(Reason.RANK_FAILED, "another rank cannot seed"))
        return True

    def _read(self, from_seed: Search | None, when_loaded: Callable[[DescribeAs], None]) -> DescribeAs:
        """Load the checkpoint and post-process it, calling `when_loaded` in between."""
        subject, report, feed = self._subject, self._journal.report, None
        report.layout = subject.layout_name if subject.layouts else None
        if from_seed and self._inputs.checkpoint:
            feed = CheckpointFeed(self._storage, self._inputs.checkpoint, from_seed.finder, from_seed.survey)
            report.layout = "checkpoint"

        def describe(name: Layout) -> tuple[Manifest, Sequence[Extent]]:
            if subject.layouts is None:
                raise subject.obstacle or ForkError(Reason.UNSUPPORTED_MODEL, "no layout fits")
            content, self._loaded.naming = self._inputs.offered_as(feed, report.source == "storage")
            manifest, extents = subject.layouts[name].describe(
                subject.identity.named(content), checkpoint_dtypes=self._checkpoint_dtypes()
            )
            if report.source == "storage":
                report.layout, report.bytes = name, manifest.nbytes
            return manifest, extents

        def fill() -> None:
            with self._journal.phase("checkpoint" if from_seed else "storage"):
                if feed:
                    feed.load_together(self._builder.model, self._model_config, self._ranks)
                else:
                    self._storage.load_weights(self._builder.model, self._model_config)
            when_loaded(describe)

        with self._journal.phase("process"):
            self._builder.fill_and_process(fill)
        return describe

    def _checkpoint_dtypes(self) -> dict[str, str]:
        if self._settings.weights_version is None:
            return {}  # Then every replica has files.
        return self._borrowed_dtypes or headers.own_dtypes(self._vllm_config, self._model_config)
