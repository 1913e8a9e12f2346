"""What an update needs of an inference engine's model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from rfork.checkpoint.locations import Location
from rfork.errors import ForkError
from rfork.updates.compatibility import Outline
from rfork.updates.version import NamedTensors


class UpdatableModel(ABC):
    """`UpdatableModel` is one rank's part of the model. Failures are ForkErrors."""

    ties_head = False
    """Whether its head and its embedding are one tensor."""
    takes_other_tensors = False
    """Whether `check_fills` can judge a version whose tensors are not named as the checkpoint's are."""

    @abstractmethod
    def load(self, tensors: NamedTensors) -> None:
        """Replace every weight."""

    def restore(self, tensors: NamedTensors) -> None:
        """Load the version before, after `load` has failed."""
        self.load(tensors)

    def complete(self, config: Any) -> Any:
        """Return a config.json with the defaults and the spelling that the engine gives it."""
        return config

    def describe_files(self, location: Location) -> dict[str, str]:
        """Return a digest of what each of a checkpoint's small files means to the engine, by a name for people."""
        return {}

    def rehearse(self, outline: Outline, real: Mapping[str, torch.Tensor]) -> None:  # noqa: B027
        """Raise unless a `load` leaves such a model as a fresh start does. It changes nothing.

        `real` has those tensors for which made-up values would not do.
        """

    def check_fills(self, ours: Outline, theirs: Outline) -> None:  # noqa: B027
        """Raise unless `load` accepts their tensors, and fills all with them that it fills with ours."""


class Broken(ForkError):
    """This error means that the model holds parts of two versions. The engine must never run it again."""
