"""What an inference engine implements so that rfork can load one of its models.

    model = load_model(EngineModel(configuration, builder, storage), settings, agent, ranks)

Methods report a failure as a ForkError, or as a CheckpointError where they read the model's files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from rfork.checkpoint.content import Selection
from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.util.ranks import Ranks

OpenTensors = Callable[[Callable[[str], bool]], Iterator[tuple[str, torch.Tensor]]]
"""Begins to stream a checkpoint's tensors, given a function that says by its name whether one is needed."""


class Configuration(ABC):
    """A configuration is all that the engine was told about one model, as far as it may shape the weights."""

    name: str
    """The path, Hub id or URI of the model's weights."""
    is_draft: bool
    """Whether this is the draft of speculative decoding, whose tensors the engine may share with the target's."""
    seed: int
    places: set[str]
    """The paths and names that the model goes by. None of them counts towards its identity."""
    runs_remote_code: bool
    side_file_endings: tuple[str, ...]
    """The ends of the names of further files that the quantization method reads."""

    @abstractmethod
    def traits(self) -> dict[str, str]:
        """Return the identity's fields for the model, its rank and its device. This is called before each build."""

    @abstractmethod
    def surrounding_traits(self) -> dict[str, str]:
        """Return the fields for the engine's options, variables and plugins. This is called before the first build."""

    @abstractmethod
    def processing_traits(self) -> dict[str, str]:
        """Return the further fields that count where a replica takes a seed's post-processed tensors."""

    @abstractmethod
    def tokenizer_digest(self, model: nn.Module) -> str:
        """Return a digest of the part of the vocabulary that the model's weights are built from."""

    @abstractmethod
    def named_files(self) -> list[str]:
        """Return a digest of each file that an option names by its path, such as a file of scales."""

    @abstractmethod
    def plugin_modules(self) -> list[str]:
        """Return the module of each plugin that the engine has loaded."""

    @abstractmethod
    def model_class(self) -> type:
        """Return the class that will be built."""

    @abstractmethod
    def knows_its_models(self) -> bool:
        """Return whether `reads_own_files` was checked against this release. If not, its models are watched."""

    @abstractmethod
    def reads_own_files(self, model: nn.Module) -> bool:
        """Return whether this is one of the engine's models that open weight files themselves."""

    @abstractmethod
    def check_weights_stay_put(self) -> None:
        """Raise if the engine moves the weights while it serves, or keeps them where a fork cannot put them."""

    @abstractmethod
    def allows_processed_layout(self, model: nn.Module, device: torch.device) -> bool:
        """Return whether a replica might take this model's tensors after their post-processing."""

    def stored_dtypes(self) -> dict[str, str]:
        """Return what the engine has learnt from the checkpoint's headers, for replicas that have no files."""
        return {}

    def depends_on_dtypes(self, dtypes: dict[str, str]) -> bool:
        """Return whether the engine would build another model if it had seen headers with these tensors."""
        return False

    def apply_dtypes(self, dtypes: dict[str, str]) -> None:  # noqa: B027
        """Change the configuration as reading such headers would have."""


class Builder(ABC):
    """A builder constructs one model at a time, and runs the engine's own steps on it."""

    model: nn.Module
    """It exists between `build` and `discard`."""
    device: torch.device

    @abstractmethod
    def build(self) -> None:
        """Construct `model`, with nothing loaded."""

    @abstractmethod
    def discard(self) -> None:
        """Free the model, and undo what constructing it has changed in the engine."""

    @abstractmethod
    def fill_and_process(self, fill: Callable[[], None]) -> None:
        """Run the engine's own load, with `fill` in place of reading the weights."""

    # Only an engine that allows the processed layout needs the rest.

    def expect_processed_tensors(self) -> None:
        """Prepare a model that has just been built to take tensors that are post-processed already."""
        raise NotImplementedError

    def process_preprocessed(self) -> None:
        """Finish a model whose tensors are in their kernels' format already."""
        raise NotImplementedError

    def set_aside(self) -> "Builder":
        """Hand the model to a builder of its own, so that this one can build another."""
        raise NotImplementedError

    def process_set_aside(self) -> None:
        """Do as `process_preprocessed` does, for a model that was set aside."""
        raise NotImplementedError


class StorageUnreachable(CheckpointError):
    """This error means that the Hub or an object store did not say what it holds."""


@dataclass(frozen=True)
class WeightFiles:
    """This class says which files the engine's loader would read for one model."""

    select: Callable[[], Selection]
    """Lists them as they are now. It holds no reference to the model, and may raise StorageUnreachable."""
    storage_format: str
    """The family of files that it picks, under the name that `rfork-seed --storage-format` has for it."""
    is_one_checkpoint: bool
    """Whether the loader gives the model exactly the tensors of one checkpoint, so that a peer could instead."""
    is_chosen_by_model: bool
    """Whether the model picks other files than the loader would."""
    traits: dict[str, str]
    """Fields of the identity for whatever else decides what the loader reads."""


class StorageLoader(ABC):
    """A storage loader is the engine's own way to read a model's weights."""

    @abstractmethod
    def location(self) -> Location:
        """Return where the engine finds the model's small files."""

    @abstractmethod
    def weight_files(self, model: nn.Module) -> WeightFiles:
        """Return the files that `load_weights` would read, without downloading them."""

    @abstractmethod
    def load_weights(self, model: nn.Module) -> None:
        """Fill the model from storage."""

    @abstractmethod
    def load_weights_from(self, model: nn.Module, open_tensors: OpenTensors) -> None:
        """Fill the model as `load_weights` does, with its filters and checks, but from these tensors."""

    @abstractmethod
    def is_tuned_by_user(self) -> bool:
        """Return whether the user has chosen how storage is read, so that rfork should not read it instead."""


class EngineModel(NamedTuple):
    """An engine model is the engine's side of one load."""

    configuration: Configuration
    builder: Builder
    storage: StorageLoader


class Reloader(ABC):
    """A reloader puts a checkpoint into a worker's target model, which has been loaded and may have been compiled."""

    @property
    @abstractmethod
    def ranks(self) -> Ranks:
        """Return the ranks that sleep, wake and reload together."""

    @abstractmethod
    def models(self) -> list[nn.Module]:
        """Return the worker's target model, and then its draft if it has one."""

    @abstractmethod
    def expects_new_weights(self) -> bool:
        """Return whether somebody else will fill the model after a sleep, such as a trainer."""

    @abstractmethod
    def checkpoint(self, path: str | None = None) -> tuple[Configuration, StorageLoader]:
        """Return what would be read now: the model's own checkpoint, or the one at `path`."""

    @abstractmethod
    def load(self, open_tensors: OpenTensors | None = None, path: str | None = None) -> None:
        """Replace every weight with these tensors, or else from storage, at the addresses that graphs expect.

        Afterwards, `path` is the model's checkpoint.
        """

    @abstractmethod
    def run_own_reload(self, path: str | None) -> None:
        """Reload from storage exactly as the engine does without rfork."""
