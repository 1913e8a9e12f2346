"""Loading one model from live seeds, a checkpoint seed or storage, with all ranks in step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.errors import ForkError, Reason
from rfork.identity import Identity
from rfork.replica.acquisition import Acquisition, Outcome
from rfork.vllm import headers, traits
from rfork.vllm.building import Builder
from rfork.vllm.checkpoint_feed import CheckpointFeed
from rfork.vllm.loaded_layout import LoadedLayout
from rfork.vllm.processed_layout import ProcessedLayout
from rfork.vllm.ranks import Ranks
from rfork.vllm.retention import room_for_copy, seeds_need_no_copy
from rfork.vllm.seeding import LoadedModel, Seeding
from rfork.vllm.subject import Subject, inspecting
from rfork.weights.extent import Extent
from rfork.weights.manifest import Manifest
from rfork.weights.snapshot import Snapshot

# A swarm finishes together, so its first finishers stay a moment for the rest.
_RELAY_LINGER_SECONDS = 2


class Forking:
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
        self._ranks_on_host = self._ranks.on_this_host()
        port_slot = self._ranks.port_slot(vllm_config.parallel_config)
        self._presence = seeding.presence(self._settings, port_slot, self._ranks.gather)
        self._builder = Builder(storage, vllm_config, model_config, prefix)
        self._borrowed_dtypes: dict[str, str] | None = None
        self._subject: Subject

    @staticmethod
    def can_drive(storage: Any) -> bool:
        """A loader with its own `load_model` cannot be stopped between loading and post-processing."""
        return bool(type(storage).load_model is BaseModelLoader.load_model)

    def run(self) -> nn.Module:
        self._build()
        acquisition, outcome = self._search()
        if outcome is not Outcome.FORKED and self._learn_from_a_seeds_headers(acquisition):
            acquisition.end()
            acquisition, outcome = self._search()
        failure = self._subject.obstacle or acquisition.failure
        if outcome is Outcome.FORKED:
            if (refusal := self._adopt(acquisition)) is None:
                return self._builder.model
            failure = refusal
        if outcome is not Outcome.CHECKPOINT_SEED:
            self._loaded.fall_back(failure)
        if any(
            self._ranks.gather("rebuild", self._subject.layout is not None and self._subject.layout.spoilt)
        ):
            # Loading would not restore what the constructor had set, such as padding and default scales.
            self._discard()
            self._build()
        self._load_checkpoint(acquisition if outcome is Outcome.CHECKPOINT_SEED else None)
        return self._builder.model

    def _build(self) -> None:
        with self._journal.phase("build"):
            self._subject = Subject(
                self._builder, self._ranks, self._settings, self._vllm_config, self._model_config
            )
        self._journal.report.identity = self._subject.identity.as_dict()

    def _discard(self) -> None:
        del self._subject
        self._loaded.snapshot = None
        self._builder.discard()

    def _search(self) -> tuple[Acquisition, Outcome]:
        subject = self._subject
        acquisition = Acquisition(
            subject.identity,
            self._place if subject.layout else None,
            self._settings,
            self._presence.discovery,
            self._journal,
            self._presence.node,
            gather=self._ranks.gather,
            leads=self._ranks.leads,
            can_read_storage=not subject.has_no_files,
            checkpoint=subject.checkpoint,
        )
        self._loaded.when_published.callback(acquisition.end)
        return acquisition, acquisition.run()

    def _place(self, manifest: Manifest) -> Sequence[Extent]:
        with inspecting("making room for the seed's tensors"):
            return self._subject.layout.place(manifest) if self._subject.layout else ()

    def _learn_from_a_seeds_headers(self, acquisition: Acquisition) -> bool:
        """Whether the model had to be built anew."""
        subject, dtypes = self._subject, {}
        if subject.has_no_files and self._settings.weights_version is not None:
            dtypes = headers.borrow_dtypes(acquisition, subject.identity, subject.checkpoint)
        del subject
        dtypes = max(self._ranks.gather("headers", dtypes), key=len)
        if not headers.would_change(dtypes, self._vllm_config, self._model_config):
            return False
        self._discard()
        headers.apply(dtypes, self._vllm_config, self._model_config)
        self._borrowed_dtypes = dtypes
        self._build()
        return True

    def _adopt(self, acquisition: Acquisition) -> ForkError | None:
        """Turn verified bytes into a model, or say why that cannot be shown to equal the seed's."""
        layout, manifest = self._subject.layout, acquisition.manifest
        if isinstance(layout, LoadedLayout):
            layout.finish()
            stays = seeds_need_no_copy(acquisition.survey.statuses.values(), manifest.fingerprint)
            self._keep(lambda: (manifest, acquisition.extents), stays)
        with self._journal.phase("relay"):
            acquisition.let_go(_RELAY_LINGER_SECONDS)
        if not isinstance(layout, ProcessedLayout):
            with self._journal.phase("process"):
                self._builder.fill_and_process(lambda: None)
            return None
        refusal = None
        try:
            with self._journal.phase("process"), inspecting("post-processing the seed's tensors"):
                layout.before_processing(manifest)
                self._builder.process_preprocessed()
                extents = layout.after_processing(manifest)
            self._keep(lambda: (manifest, extents))
        except ForkError as error:
            refusal = ForkError(error.reason, error.detail)
            self._journal.passed_over(", ".join(self._journal.report.seeds), refusal)
        others = self._ranks.gather(
            "refusal", refusal and f"rank {self._ranks.rank} got {refusal.reason}: {refusal.detail}"
        )
        blamed = next(filter(None, others), None)
        return refusal or (ForkError(Reason.RANK_FAILED, blamed) if blamed else None)

    def _load_checkpoint(self, from_seed: Acquisition | None) -> None:
        subject, report, loader = self._subject, self._journal.report, self._storage
        report.layout = subject.layout_name if subject.layout else None
        if from_seed and subject.checkpoint:
            loader = CheckpointFeed(self._storage, subject.checkpoint, from_seed.finder, from_seed.survey)
            report.layout = "checkpoint"

        def describe() -> tuple[Manifest, Sequence[Extent]]:
            if subject.layout is None:
                raise subject.obstacle or ForkError(Reason.UNSUPPORTED_MODEL, "no layout fits")
            identity = subject.identity
            if report.source == "storage":
                subject.check_files_unchanged()
            elif loader.seeds_identity:  # Pass the content on, though this replica may have no files.
                identity = Identity.of(loader.seeds_identity.content, identity.traits, self._settings)
            manifest, extents = subject.layout.describe(identity, checkpoint_dtypes=self._checkpoint_dtypes())
            report.bytes = manifest.nbytes if report.source == "storage" else report.bytes
            return manifest, extents

        def fill() -> None:
            with self._journal.phase("checkpoint" if from_seed else "storage"):
                loader.load_weights(self._builder.model, self._model_config)
            if isinstance(subject.layout, ProcessedLayout):
                with self._seeding_optional():
                    subject.layout.note_loaded()
            else:
                self._keep(describe)

        with self._journal.phase("process"):
            self._builder.fill_and_process(fill)
        if isinstance(subject.layout, ProcessedLayout) and report.not_seeding is None:
            self._keep(describe)

    def _checkpoint_dtypes(self) -> dict[str, str]:
        if self._settings.weights_version is None:
            return {}  # Then every replica has files.
        return self._borrowed_dtypes or headers.own_dtypes(self._vllm_config, self._model_config)

    def _keep(self, describe: Callable[[], tuple[Manifest, Sequence[Extent]]], stays: bool = False) -> None:
        """Take the snapshot that is published once the worker has loaded all its models.

        If it `stays`, vLLM is not expected to change a tensor, so no copy is made.
        """
        if not self._settings.serve:
            return
        with self._seeding_optional(), self._journal.phase("publish"):
            if self._presence.cannot_listen:
                raise self._presence.cannot_listen
            manifest, extents = describe()
            # vLLM deletes a draft's embedding and head when it can share the target's.
            if not stays and (manifest.layout == "loaded" or self._draft):
                with room_for_copy(manifest.nbytes, self._ranks_on_host, self._settings) as no_copy:
                    self._loaded.snapshot = Snapshot(manifest, extents, no_copy)
            else:
                no_copy = ForkError(Reason.WEIGHTS_CHANGED, "vLLM did so after loading")
                self._loaded.snapshot = Snapshot(manifest, extents, no_copy)

    @contextmanager
    def _seeding_optional(self) -> Iterator[None]:
        try:
            with inspecting("preparing to seed"):
                yield
        except ForkError as error:
            self._journal.not_seeding(error)
