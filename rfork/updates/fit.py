"""Deciding whether a replica can take a version, before anything changes."""

import json
from collections.abc import Callable
from contextlib import closing

import torch

from rfork.errors import ForkError, Reason, RforkError
from rfork.loading.checkpoint_reading import stream_tensors
from rfork.protocol.identity import digest_of
from rfork.swarm.node import SwarmNode
from rfork.updates import compatibility
from rfork.updates.compatibility import SMALL_FILES, Outline, outline_of
from rfork.updates.model import UpdatableModel
from rfork.updates.source import ByteCounter, VersionSource, as_fork_error, on_all_ranks
from rfork.util.ranks import Ranks
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPES

_MOST_VERDICTS = 64


class NeedsTrial(RforkError):
    """This exception means that only `Fit.run_trials` can tell, which must run on the engine's thread."""


class Fit:
    """`Fit` checks, for one rank, whether a version fits the model.

    Those that build a model run on all ranks together, and are remembered.
    """

    def __init__(self, node: SwarmNode, ranks: Ranks, model: UpdatableModel, start: VersionSource) -> None:
        self.outline: Outline | None = None
        """Of a checkpoint that the model has been loaded from."""
        self.is_rehearsed = False
        self.failed_rehearsal: ForkError | None = None
        self._node = node
        self._ranks = ranks
        self._model = model
        self._start = start
        self._awaited: dict[str, Outline] = {}
        self._verdicts: dict[str, ForkError | None] = {}

    def describe_files(self, source: VersionSource) -> None:
        """Add the meaning of its small files to the source's pin, if they are at hand and it lacks that."""
        if source.location and SMALL_FILES not in source.pin.configuration:
            described = {SMALL_FILES: json.dumps(self._model.describe_files(source.location))}
            source.pin = source.pin.model_copy(update={"configuration": source.pin.configuration | described})

    def check_files(self, source: VersionSource, *, weights_only: bool) -> None:
        """Raise ForkError if a fresh start on the source would differ in more than its weights."""
        if self.failed_rehearsal:
            raise self.failed_rehearsal.detached()
        compatibility.check_configuration(
            self._start.pin.configuration, source.pin.configuration, self._model.complete
        )
        self.describe_files(source)
        if SMALL_FILES in source.pin.configuration:
            self.describe_files(self._start)
        compatibility.check_small_files(
            self._start.pin.configuration, source.pin.configuration, weights_only=weights_only
        )

    def check_tensors(self, manifest: TensorManifest) -> None:
        """Raise ForkError if the tensors do not fit the model, or NeedsTrial."""
        ours, theirs = self.reference(), outline_of(manifest)
        if self._model.ties_head:
            compatibility.check_head_is_a_copy(manifest)
        if misshapen := compatibility.misshapen(ours, theirs):
            raise ForkError(Reason.VERSION_MISMATCH, misshapen)
        if odd := compatibility.missing_and_extra(ours, theirs, ties_head=self._model.ties_head):
            if not self._model.takes_other_tensors:
                raise ForkError(Reason.VERSION_MISMATCH, odd)
            if (key := digest_of(theirs)) not in self._verdicts:
                self._awaited[key] = theirs
                raise NeedsTrial
            if refusal := self._verdicts[key]:
                raise ForkError(Reason.VERSION_MISMATCH, f"{odd}; {refusal.detail}")
        if not self.is_rehearsed:
            raise NeedsTrial
        if self.failed_rehearsal:
            raise self.failed_rehearsal.detached()

    def reference(self) -> Outline:
        """Return `outline`, and read it now if it is not known. It raises ForkError."""
        if self.outline is None:
            try:
                with as_fork_error(Reason.CANNOT_UPDATE):
                    self.outline = outline_of(
                        self._start.reading(self._node, ByteCounter(), asks=False).manifest
                    )
            except ForkError as error:
                what = f"the tensors of {self._start.name}, which a version must match"
                raise ForkError(Reason.CANNOT_UPDATE, f"{what}, cannot be listed: {error.detail}") from None
        return self.outline

    def run_trials(self, real_tensors: Callable[[set[str]], dict[str, torch.Tensor]]) -> None:
        """Call on all ranks. Answers what `NeedsTrial` was raised for. It raises ForkError if it cannot begin."""
        told: list[tuple[Outline, dict[str, torch.Tensor]]] = []

        def prepare() -> None:
            ours = self.reference()
            needed = set() if self.is_rehearsed else {name for name in ours if is_structure(*ours[name])}
            told.append((ours, real_tensors(needed) if needed else {}))

        if failure := on_all_ranks(
            self._ranks, "listing", Reason.CANNOT_UPDATE, prepare if self._ranks.leads else None
        ):
            raise failure
        ours, real = self._ranks.gather("reference", told)[0][0]
        self.outline = ours
        if not self.is_rehearsed:
            self.failed_rehearsal = on_all_ranks(
                self._ranks, "rehearsing", Reason.CANNOT_UPDATE, lambda: self._model.rehearse(ours, real)
            )
            self.is_rehearsed = True
        awaited, self._awaited = self._awaited, {}
        for told_by_rank in self._ranks.gather("awaited", dict(awaited)):
            for key, theirs in told_by_rank.items():
                if key not in self._verdicts:
                    self._judge(key, ours, theirs)

    def read_tensors(self, source: VersionSource, names: set[str]) -> dict[str, torch.Tensor]:
        """Read a few of the source's tensors. It raises RforkError."""
        with closing(
            stream_tensors(source.reading(self._node, ByteCounter()), names.__contains__, 0)
        ) as tensors:
            return dict(tensors)

    def _judge(self, key: str, ours: Outline, theirs: Outline) -> None:
        verdict = on_all_ranks(
            self._ranks,
            "trying names",
            Reason.VERSION_MISMATCH,
            lambda: self._model.check_fills(ours, theirs),
        )
        self._verdicts = dict([*self._verdicts.items(), (key, verdict)][-_MOST_VERDICTS:])


def is_structure(dtype: str, shape: tuple[int, ...]) -> bool:
    """Return whether it may hold indexes or sizes, such as GPTQ's `g_idx`."""
    return not DTYPES[dtype].is_floating_point and (len(shape) < 2 or dtype == "int64")
