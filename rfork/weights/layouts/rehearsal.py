"""A seed tries the processed layout on a second build of its model, before any replica does.

That trial replica has no weights of its own. It borrows the seed's, so it costs a build and no transfer.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from rfork.errors import ForkError, Reason
from rfork.util.ranks import Ranks
from rfork.weights import plain
from rfork.weights.extent import Extent
from rfork.weights.inspecting import attempt, together
from rfork.weights.layouts.choice import DescribeAs
from rfork.weights.layouts.comparison import Baseline, Comparison
from rfork.weights.layouts.corrections import correct, corrections_for
from rfork.weights.layouts.installing import alias
from rfork.weights.layouts.processed import ProcessedLayout
from rfork.weights.layouts.state import NOT_THE_MODEL, walk_model, weight_names
from rfork.weights.manifest import TensorManifest
from rfork.weights.snapshot import CHANGED, Snapshot

_Described = tuple[TensorManifest, Sequence[Extent]]


class TrialBuild(Protocol):
    """`TrialBuild` is a model that has been built and set aside, with the engine's steps on it."""

    model: nn.Module
    device: torch.device

    def process_set_aside(self) -> None:
        """Post-process it as a replica would."""

    def discard(self) -> None:
        """Free it."""


class Rehearsal:
    """A rehearsal checks that a replica in the processed layout would equal the seed.

    It takes a model that has just been built and set aside, and frees its weights' memory.
    """

    def __init__(self, trial: TrialBuild, layout: ProcessedLayout, ranks: Ranks) -> None:
        self.as_loaded: Snapshot | ForkError = CHANGED
        """The seed in the loaded layout, with no host copy, or why that layout does not fit it."""
        self.may_have_changed_weights = False
        self._trial = trial
        self._layout = layout
        self._ranks = ranks
        self._baselines: list[Baseline] = []
        self._emptied: list[tuple[StorageWeakRef, int]] = []
        self._spare: dict[str, Extent] = {}
        self._failure = attempt("setting a trial replica aside", self._free_placeholders)

    def note_built(self, seed: nn.Module) -> None:
        """Call when the seed's own model has been built."""
        self._try(lambda: self._baselines.insert(0, _baseline_of(seed)))

    def note_loaded(self, layout: Callable[[], ProcessedLayout], describe: DescribeAs) -> None:
        """Call at the end of the seed's `load_weights`."""
        self._try(lambda: layout().note_loaded())
        self.as_loaded = attempt("preparing to seed", lambda: Snapshot(*describe("loaded"), CHANGED))

    def run(self, seed: nn.Module, describe: DescribeAs) -> _Described | ForkError:
        """Return the seed in the processed layout, with all that makes a replica equal to it, or why nothing can."""
        lent = together(self._ranks, "lending the tensors to a trial replica", lambda: self._lend(describe))
        outcome = lent
        if not isinstance(lent, ForkError):
            outcome = together(
                self._ranks, "the trial replica", lambda: (self._process(lent[0], seed), lent[1])
            )
            if isinstance(outcome, ForkError):
                intact = attempt("checking the weights", lambda: Snapshot(*lent, CHANGED).is_intact())
                self.may_have_changed_weights = intact is not True
        del self._layout
        self._spare.clear()
        self._trial.discard()
        return outcome

    def _try(self, step: Callable[[], None]) -> None:
        self._failure = self._failure or attempt("inspecting the model", step)

    def _free_placeholders(self) -> None:
        self._baselines.append(_baseline_of(self._trial.model))
        for tensor in self._trial.model.parameters():
            storage = tensor.untyped_storage()
            if not tensor.is_meta and (nbytes := storage.nbytes()):
                self._emptied.append((StorageWeakRef(storage), nbytes))
                alias(storage, 0, 0)

    def _lend(self, describe: DescribeAs) -> _Described:
        if self._failure:
            raise self._failure
        manifest, extents = describe("processed")
        # A view that still refers to a placeholder is refused later. Until then, reading it must not crash.
        largest = max((nbytes for _, nbytes in self._emptied), default=0)
        for reference, nbytes in self._emptied:
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                if (device := str(storage.device)) not in self._spare:
                    self._spare[device] = Extent.allocate(largest, device)
                alias(storage, self._spare[device].address, nbytes)
        self._layout.place(manifest, extents)
        self._layout.before_processing(manifest)
        return manifest, extents

    def _process(self, manifest: TensorManifest, seed: nn.Module) -> TensorManifest:
        self._trial.process_set_aside()
        if corrections := self._correct(seed):
            for left in Comparison(seed, self._trial.model, self._baselines, NOT_THE_MODEL).differences:
                raise ForkError(Reason.TENSOR_MISMATCH, f"a replica would not get {left.path}")
        self._layout.check_tensors(manifest)
        found = {"derived_attributes": corrections, "witnesses": self._layout.witnesses(manifest)}
        return TensorManifest.model_validate(dict(manifest) | found)

    def _correct(self, seed: nn.Module) -> dict[str, str]:
        comparison = Comparison(seed, self._trial.model, self._baselines, NOT_THE_MODEL)
        _check_may_be_corrected(comparison, seed, self._trial.model)
        contents = walk_model(self._trial.model)
        corrections = corrections_for(comparison, contents)
        correct(contents, corrections, self._trial.device)
        return corrections


def _baseline_of(model: nn.Module) -> Baseline:
    contents = walk_model(model)
    return Baseline(contents, weight_names(contents))


def _check_may_be_corrected(comparison: Comparison, seed: nn.Module, trial: nn.Module) -> None:
    seeds_own = {id(owner) for owner in walk_model(seed).owners.values()}
    layers = tuple(f"{path}." for path, module in trial.named_modules() if hasattr(module, "quant_method"))
    for difference in comparison.differences:
        # Outside the quant methods that have been run, a number or a shape may come from the batch size.
        wanted = difference.wanted
        sized = isinstance(wanted, torch.Tensor) or (plain.is_plain(wanted) and plain.holds(int, wanted))
        if (sized and not difference.path.startswith(layers)) or id(difference.owner) in seeds_own:
            raise ForkError(Reason.TENSOR_MISMATCH, f"a replica would not get {difference.path}")
